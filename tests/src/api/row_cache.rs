//! A table's cache: which rows it keeps, and that it never gives a wrong or an old one.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use fastrand::Rng;
use nvm_gpu::{
    Drive, OpenOptions, Table, TableOptions,
    internals::cuda::{Device, DeviceMemory},
    raw::{Gpu, Indices, Input, Output, Stream},
};
use nvm_gpu_sim::{Simulator, simulator::Replay, sys::NVM_ACCESS_FENCE};

use super::tables::Batch;
use crate::{
    interleavings::seeds,
    races::{self, Without},
    rig,
};

on_simulator_and_gpu![
    skewed_ids_hit_nearly_as_often_as_in_the_best_fixed_rows,
    a_scan_leaves_hot_rows_cached_and_new_hot_rows_replace_them,
    a_failed_gather_admits_no_row_and_the_next_one_does,
    a_row_that_was_read_before_a_scatter_is_not_admitted_after_it,
    streams_that_gather_beside_scatters_get_whole_and_current_rows,
    a_scatter_from_the_cpu_beside_gathers_leaves_no_old_row,
    a_scatter_from_the_cpu_keeps_the_other_rows_cached,
    a_row_of_several_mebibytes_is_cached_whole,
];

fn list(memory: &DeviceMemory) -> Indices {
    let (address, count) = (memory.address(), memory.length().0 / 8);
    Indices { address, count, stride: 8, bytes: 8, signed: false, padding: None }
}

fn gather(device: &Arc<dyn Device>, table: &Table, stream: Stream, ids: &[u64]) -> Vec<u64> {
    let words = ids.len() * table.row_size() as usize / 8;
    let [ids, rows] = [ids, &vec![0; words]].map(|it| DeviceMemory::with(device, it).unwrap());
    let out = Output::device(Gpu::from_device(device.clone()), stream, rows.address());
    // SAFETY: both are the device's memory, and the call waits.
    unsafe { table.gather_raw(list(&ids), out, true) }.unwrap();
    rows.to_vec(0, words).unwrap()
}

/// Gathers rows of the test pattern, checks them, and returns the share that were hits.
fn hit_ratio(device: &Arc<dyn Device>, table: &Table, ids: &[u64]) -> f64 {
    let (before, size) = (table.cache_counts().unwrap(), table.row_size());
    let wanted = ids.iter().flat_map(|id| (id * size + 1..).step_by(8).take(size as usize / 8));
    assert!(gather(device, table, Stream(0), ids).into_iter().eq(wanted));
    let after = table.cache_counts().unwrap();
    assert_eq!(after.hits + after.misses - before.hits - before.misses, ids.len() as u64);
    (after.hits - before.hits) as f64 / ids.len() as f64
}

fn table(drive: &Drive, row_size: u64, cached_rows: u64) -> Table {
    TableOptions::new(row_size).cache(cached_rows * row_size).open(drive).unwrap()
}

fn skewed_ids_hit_nearly_as_often_as_in_the_best_fixed_rows(device: &Arc<dyn Device>) {
    let table = table(&Drive::open("emu:size=512K").unwrap(), 128, 1024);
    let (mut random, mut rows) = (Rng::with_seed(1), Vec::from_iter(0..4096));
    random.shuffle(&mut rows);
    let add = |sum: &mut f64, rank| {
        *sum += f64::from(rank).powf(-0.9);
        Some(*sum)
    };
    let sums: Vec<f64> = (1..=4096).scan(0.0, add).collect();
    let mut batch = || {
        let mut rank = || {
            let drawn = random.f64() * sums[4095];
            sums.partition_point(|&sum| sum < drawn)
        };
        hit_ratio(device, &table, &Vec::from_iter((0..2000).map(|_| rows[rank()])))
    };
    let ratios: Vec<f64> = (0..16).map(|_| batch()).collect();
    let (warm, best) = (ratios[12..].iter().sum::<f64>() / 4.0, sums[1023] / sums[4095]);
    assert!(warm >= 0.9 * best, "{warm} against {best}");
}

fn a_scan_leaves_hot_rows_cached_and_new_hot_rows_replace_them(device: &Arc<dyn Device>) {
    let table = table(&Drive::open("emu:size=1M").unwrap(), 128, 128);
    let ratio = |rows: Range<u64>| hit_ratio(device, &table, &Vec::from_iter(rows));
    assert_eq!(Vec::from_iter((0..10).map(|_| ratio(0..96)))[..2], [0.0, 1.0]);
    ratio(1000..1512);
    assert_eq!(ratio(0..96), 1.0);
    assert!((0..60).any(|_| ratio(4096..4192) == 1.0));
}

fn a_failed_gather_admits_no_row_and_the_next_one_does(device: &Arc<dyn Device>) {
    let table = table(&Drive::open("emu:size=1M,error-lba=9").unwrap(), 512, 256);
    let good = Vec::from_iter(10..200);
    let batch = Batch::new(device, &Vec::from_iter(9..200));
    for _ in 0..2 {
        assert!(batch.gather(&table, Stream(0), true).is_err());
    }
    assert_eq!([(); 2].map(|()| hit_ratio(device, &table, &good)), [0.0, 1.0]);
}

/// Sets every word of these rows to its row's id, with `version` above that.
fn scatter(device: &Arc<dyn Device>, table: &Table, stream: Stream, ids: &[u64], version: u64) {
    let row = |id: &u64| vec![version << 32 | id; table.row_size() as usize / 8];
    let rows: Vec<u64> = ids.iter().flat_map(row).collect();
    let [ids, rows] = [ids, &rows].map(|it| DeviceMemory::with(device, it).unwrap());
    let from = Input::device(Gpu::from_device(device.clone()), stream, rows.address());
    // SAFETY: both are the device's memory, and the call waits.
    unsafe { table.scatter_raw(list(&ids), from, true) }.unwrap();
}

fn a_row_that_was_read_before_a_scatter_is_not_admitted_after_it(device: &Arc<dyn Device>) {
    let table = table(&OpenOptions::new().write(true).open("emu:late=6@2s").unwrap(), 512, 64);
    let [(slow, _one), (quick, _other)] = [(); 2].map(|()| device.lease_stream().unwrap());
    let batch = Batch::new(device, &[7, 9]);
    let new = [7, 9].map(|id| [1 << 32 | id; 64]).concat();
    let [ids, rows] = [&[7, 9], &new[..]].map(|it| DeviceMemory::with(device, it).unwrap());
    // Each of these makes queues, and so has two commands. The gather after them has the late one.
    scatter(device, &table, quick, &[100], 0);
    gather(device, &table, quick, &[100]);
    batch.gather(&table, slow, false).unwrap();
    thread::sleep(Duration::from_millis(300));
    let from = Input::device(Gpu::from_device(device.clone()), quick, rows.address());
    // SAFETY: both are the device's memory, and the call waits.
    unsafe { table.scatter_raw(list(&ids), from, true) }.unwrap();
    table.check().unwrap();
    assert_eq!(gather(device, &table, quick, &[7, 9]), new);
}

fn streams_that_gather_beside_scatters_get_whole_and_current_rows(device: &Arc<dyn Device>) {
    const VERSIONS: u64 = 40;
    let table = table(&OpenOptions::new().write(true).open("emu:size=24K").unwrap(), 512, 16);
    let (all, written) = (Vec::from_iter(0..48), AtomicU64::new(0));
    scatter(device, &table, Stream(0), &all, 0);
    thread::scope(|scope| {
        for seed in 0..3 {
            let (table, written) = (&table, &written);
            scope.spawn(move || {
                let ((stream, _lease), mut random) =
                    (device.lease_stream().unwrap(), Rng::with_seed(seed));
                while let least @ ..VERSIONS = written.load(SeqCst) {
                    let ids: Vec<u64> = (0..64).map(|_| random.u64(..48)).collect();
                    for (id, row) in ids.iter().zip(gather(device, table, stream, &ids).chunks(64))
                    {
                        let is_right =
                            |word: &u64| word & 0xffff_ffff == *id && word >> 32 >= least;
                        assert!(row.iter().all(is_right), "row {id} after {least}: {row:x?}");
                    }
                }
            });
        }
        let (stream, _lease) = device.lease_stream().unwrap();
        for version in 1..=VERSIONS {
            scatter(device, &table, stream, &all, version);
            written.store(version, SeqCst);
            // A few gathers in peace fill the cache, and take slots from each other.
            (0..2).for_each(|_| drop(gather(device, &table, stream, &all)));
        }
    });
    let counts = table.cache_counts().unwrap();
    assert!(counts.hits > 0 && counts.evictions > 0, "{counts:?}");
}

fn a_scatter_from_the_cpu_beside_gathers_leaves_no_old_row(device: &Arc<dyn Device>) {
    let file = rig::closed_file_with(&[0; 48 * 512]);
    let table = table(&OpenOptions::new().write(true).open(&file).unwrap(), 512, 64);
    let all = Vec::from_iter(0..48);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for version in 1..40 {
                let rows = vec![version; 48 * 64];
                table.scatter_host(&all, &rows).unwrap();
                assert!(gather(device, &table, Stream(0), &all) == rows, "version {version}");
            }
        });
        let (stream, _lease) = device.lease_stream().unwrap();
        while !writer.is_finished() {
            gather(device, &table, stream, &all);
        }
    });
}

fn a_scatter_from_the_cpu_keeps_the_other_rows_cached(device: &Arc<dyn Device>) {
    let table = table(&OpenOptions::new().write(true).open("emu:size=1M").unwrap(), 512, 256);
    let ids = Vec::from_iter(0..32);
    hit_ratio(device, &table, &ids);
    table.scatter_host(&[31], &[7u64; 64]).unwrap();
    assert_eq!(hit_ratio(device, &table, &ids[..31]), 1.0);
    assert_eq!(gather(device, &table, Stream(0), &[31]), [7; 64]);
}

/// Such a row is copied in steps.
fn a_row_of_several_mebibytes_is_cached_whole(device: &Arc<dyn Device>) {
    let table = table(&Drive::open("emu:size=8M").unwrap(), (2 << 20) + 24, 16);
    assert_eq!([(); 2].map(|()| hit_ratio(device, &table, &[1])), [0.0, 1.0]);
}

/// A cache of one set, for which all lanes contend. Its file is pinned, so no queue takes part.
fn with_one_set(device: &Arc<dyn Device>, work: impl FnOnce(&Table)) {
    let file = rig::closed_file_with(&rig::pattern_bytes(0, 1 << 20));
    let table = table(&OpenOptions::new().pin(1 << 30).open(&file).unwrap(), 512, 8);
    table.warm(Some(&Gpu::from_device(device.clone()))).unwrap();
    work(&table);
    assert!(table.cache_counts().unwrap().evictions > 0);
}

#[test]
fn interleavings_admit_whole_rows() {
    for seed in seeds(8) {
        let (device, mut random) =
            (Simulator::seeded(Replay::new(seed, |_| {})), Rng::with_seed(seed));
        with_one_set(&device, |table| {
            let mut ids = || Vec::from_iter((0..100).map(|_| random.u64(..16)));
            assert!((0..8).map(|_| hit_ratio(&device, table, &ids())).sum::<f64>() > 0.0);
        });
    }
}

#[test]
fn admission_has_no_race_and_needs_its_fences() {
    let admit = |device: Arc<dyn Device>| {
        with_one_set(&device, |table| {
            for ids in Vec::from_iter(0..1280).chunks(128) {
                hit_ratio(&device, table, ids);
            }
        })
    };
    assert_eq!(races::watch(1, Without::Nothing, admit), None);
    assert!(races::watch(1, Without::Access(NVM_ACCESS_FENCE), admit).is_some());
}
