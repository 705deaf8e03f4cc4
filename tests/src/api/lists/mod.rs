//! Rows of files, served by list.

mod faults;
mod protocol;

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use fastrand::Rng;
use nvm_gpu::{
    Drive, OpenOptions, Result, Table, TableOptions,
    internals::{
        cuda::{CudaDevice, Device, DeviceInfo, DeviceMemory},
        file::Action,
    },
    raw::{Gpu, Indices, Input, Output, Runs, Stream},
};
use nvm_gpu_sim::Simulator;

use crate::{files::evict, rig};

on_simulator_and_gpu![
    gathers_and_scatters_agree_with_a_model,
    a_lesser_gpu_agrees_too_and_says_why_nothing_is_pinned,
    a_gpu_that_registers_no_memory_loads_and_reads_a_range,
    rows_that_share_pages_share_their_reads,
    a_divided_batch_gives_the_same_rows,
    a_scatter_to_uncached_pages_takes_no_read_call,
];

/// Indices, and a row for each, in a device's memory.
struct Rows {
    gpu: Gpu,
    indices: DeviceMemory,
    data: DeviceMemory,
    count: u64,
    bytes: usize,
}

impl Rows {
    fn with(device: &Arc<dyn Device>, indices: &[u64], data: &[u8]) -> Self {
        Self {
            gpu: Gpu::from_device(device.clone()),
            indices: DeviceMemory::with(device, indices).unwrap(),
            data: DeviceMemory::with(device, data).unwrap(),
            count: indices.len() as u64,
            bytes: data.len(),
        }
    }

    /// Room for these rows of `table`.
    fn of(device: &Arc<dyn Device>, table: &Table, indices: &[u64]) -> Self {
        Self::with(device, indices, &vec![0xee; indices.len() * table.row_size() as usize])
    }

    fn list(&self) -> Indices {
        let (address, count) = (self.indices.address(), self.count);
        Indices { address, count, stride: 8, bytes: 8, signed: false, padding: None }
    }

    fn output(&self, stream: Stream) -> Output {
        Output::device(self.gpu.clone(), stream, self.data.address())
    }

    /// Without `check`, the test must wait for the gather before it drops the rows.
    fn gather(&self, table: &Table, stream: Stream, check: bool) -> Result<()> {
        // SAFETY: both are the device's memory, and outlive the gather.
        unsafe { table.gather_raw(self.list(), self.output(stream), check) }
    }

    fn scatter(&self, table: &Table) -> Result<()> {
        let rows = Input::device(self.gpu.clone(), Stream(0), self.data.address());
        // SAFETY: both are the device's memory, and the call waits.
        unsafe { table.scatter_raw(self.list(), rows, true) }
    }

    fn to_vec(&self) -> Vec<u8> {
        self.data.to_vec(0, self.bytes).unwrap()
    }
}

fn gather(device: &Arc<dyn Device>, table: &Table, indices: &[u64]) -> Result<Vec<u8>> {
    let rows = Rows::of(device, table, indices);
    rows.gather(table, Stream(0), true).map(|()| rows.to_vec())
}

fn rows_in(model: &[u8], row_size: usize, indices: &[u64]) -> Vec<u8> {
    indices
        .iter()
        .flat_map(|&index| &model[index as usize * row_size..][..row_size])
        .copied()
        .collect()
}

/// Drops the file from the page cache from `offset` on. No drive may have it mapped.
fn evict_from(path: &Path, offset: usize) {
    evict(&File::open(path).unwrap(), offset as i64);
}

fn intercept(drive: &Drive, call: impl Fn(Action) -> io::Result<()> + Send + Sync + 'static) {
    drive.file_sets()[0].intercept(Box::new(move |action| call(action).map(|()| usize::MAX)));
}

/// Counts the drive's read calls from now on.
fn count_reads(drive: &Drive) -> Arc<AtomicU32> {
    let reads = Arc::new(AtomicU32::new(0));
    let count = reads.clone();
    intercept(drive, move |action| {
        count.fetch_add((action == Action::Read).into(), Relaxed);
        Ok(())
    });
    reads
}

/// A device of the same kind, which is what `change` makes of it.
fn lesser(device: &Arc<dyn Device>, change: fn(&mut DeviceInfo)) -> Arc<dyn Device> {
    let Some(index) = device.info().index else { return Simulator::lesser(change) };
    let mut gpu = CudaDevice::open(index).unwrap();
    change(&mut gpu.info);
    Arc::new(gpu)
}

/// Up to `most` indices below `rows`: single ones, repeats, and runs of neighbours.
fn random_indices(random: &mut Rng, rows: u64, most: usize) -> Vec<u64> {
    let (mut indices, count) = (vec![random.u64(..rows)], random.usize(most / 2..=most));
    while indices.len() < count {
        let first = random.u64(..rows);
        match random.u8(..16) {
            0 => indices.extend(first..rows.min(first + random.u64(..70))),
            1 => indices.push(indices[random.usize(..indices.len())]),
            _ => indices.push(first),
        }
    }
    indices.truncate(most);
    indices
}

/// Random gathers and scatters on a file of which a random part is cached.
struct Mix {
    seed: u64,
    row_size: usize,
    /// The most rows in a batch.
    most: usize,
    pin: u64,
}

impl Mix {
    /// Returns how the drive says that it was served.
    fn play(&self, device: &Arc<dyn Device>) -> String {
        let &Self { seed, row_size, most, pin } = self;
        let (mut random, mut model) = (Rng::with_seed(seed), rig::random_bytes(seed, 5 << 20));
        let (file, offset) = (rig::closed_file_with(&model), [0, 128, 13][seed as usize % 3]);
        evict_from(&file, [6 << 20, 0, 2 << 20][random.usize(..3)]);
        let drive = OpenOptions::new().write(true).pin(pin).open(&file).unwrap();
        let table = TableOptions::new(row_size as u64).offset(offset as u64).open(&drive).unwrap();
        for step in 0..4 {
            let indices = random_indices(&mut random, table.rows(), most);
            if step % 2 == 1 {
                let rows = rig::random_bytes(random.u64(..), indices.len() * row_size);
                Rows::with(device, &indices, &rows).scatter(&table).unwrap();
                for (&index, row) in indices.iter().zip(rows.chunks(row_size)) {
                    model[offset + index as usize * row_size..][..row_size].copy_from_slice(row);
                }
            }
            let wanted = rows_in(&model[offset..], row_size, &indices);
            assert!(gather(device, &table, &indices).unwrap() == wanted, "seed {seed}, {step}");
        }
        assert!(fs::read(&file).unwrap() == model, "seed {seed}");
        table.info().unwrap().reason
    }
}

fn gathers_and_scatters_agree_with_a_model(device: &Arc<dyn Device>) {
    // A GPU gets batches that go round its ring several times.
    let scale = if device.info().is_simulator() { 1 } else { 40 };
    let shapes = [(1, 5000), (2, 20), (7, 900), (160, 4000), (512, 1), (9000, 80), (70_001, 12)];
    for (seed, (row_size, most)) in (0..).zip(shapes.repeat(2)) {
        let pin = if seed % 2 == 0 { 0 } else { 3 << 20 };
        Mix { seed, row_size, most: most * scale, pin }.play(device);
    }
}

fn a_lesser_gpu_agrees_too_and_says_why_nothing_is_pinned(device: &Arc<dyn Device>) {
    let play = |seed, change| {
        Mix { seed, row_size: 160, most: 4000, pin: 1 << 30 }.play(&lesser(device, change))
    };
    let reason = play(0, |gpu| gpu.registers_read_only = false);
    assert!(reason.contains("by list") && reason.contains("read-only memory"), "{reason}");
    let reason = play(1, |gpu| gpu.registers_host_memory = false);
    assert!(reason.contains("by list") && reason.contains("register host memory"), "{reason}");
    play(2, |gpu| gpu.watchdog = true);
}

fn a_gpu_that_registers_no_memory_loads_and_reads_a_range(device: &Arc<dyn Device>) {
    let device = lesser(device, |gpu| gpu.registers_host_memory = false);
    let model = rig::random_bytes(1, 5 << 20);
    let (file, length) = (rig::closed_file_with(&model), model.len() as u64);
    let drive = Drive::open(&file).unwrap();
    let [loaded, read] = [(); 2].map(|()| Rows::with(&device, &[0], &vec![0; model.len()]));
    let runs = [Runs { offsets: &[0], length, place: 0 }];
    // SAFETY: each output has room for the file, and the calls wait.
    unsafe {
        drive.load_raw(&runs, loaded.output(Stream(0)), |_, _| Ok(())).unwrap();
        drive.read_raw(read.output(Stream(0)), length, 0).unwrap();
    }
    assert!(loaded.to_vec() == model && read.to_vec() == model);
}

fn rows_that_share_pages_share_their_reads(device: &Arc<dyn Device>) {
    let model = rig::random_bytes(1, 8 << 20);
    let windows = Vec::from_iter([100_001, 3_000_000].into_iter().flat_map(|at| at..at + 2048));
    let mut shuffled = windows.clone();
    Rng::with_seed(1).shuffle(&mut shuffled);
    // Shuffled rows are sorted by page into 24 lists, each of which reads its own pages.
    for (indices, most_reads) in [(windows, 4), (shuffled, 32)] {
        let file = rig::closed_file_with(&model);
        evict_from(&file, 0);
        let drive = OpenOptions::new().page_cache(nvm_gpu::PageCache::Bypass).open(&file).unwrap();
        let (reads, table) = (count_reads(&drive), TableOptions::new(2).open(&drive).unwrap());
        assert!(gather(device, &table, &indices).unwrap() == rows_in(&model, 2, &indices));
        assert!((1..=most_reads).contains(&reads.load(Relaxed)), "{reads:?} reads");
    }
}

/// The first batches of a pinned table take each way, in order to time it.
fn a_divided_batch_gives_the_same_rows(device: &Arc<dyn Device>) {
    let (model, mut random) = (rig::random_bytes(1, 4 << 20), Rng::with_seed(1));
    let file = rig::closed_file_with(&model);
    let drive = OpenOptions::new().pin(1 << 30).open(&file).unwrap();
    let table = TableOptions::new(24).open(&drive).unwrap();
    table.warm(Some(&Gpu::from_device(device.clone()))).unwrap();
    for reason in ["has needed no CPU thread", "by list", "by list", "by list"] {
        let indices = Vec::from_iter((0..16384).map(|_| random.u64(..table.rows())));
        assert!(gather(device, &table, &indices).unwrap() == rows_in(&model, 24, &indices));
        assert!(table.info().unwrap().reason.contains(reason));
    }
}

fn a_scatter_to_uncached_pages_takes_no_read_call(device: &Arc<dyn Device>) {
    let (mut model, indices) = (vec![1; 1 << 20], [3, 4, 900, 2000]);
    let file = rig::closed_file_with(&model);
    evict_from(&file, 0);
    let drive = OpenOptions::new().write(true).open(&file).unwrap();
    let (reads, table) = (count_reads(&drive), TableOptions::new(100).open(&drive).unwrap());
    Rows::with(device, &indices, &[2; 400]).scatter(&table).unwrap();
    indices.iter().for_each(|&index| model[index as usize * 100..][..100].fill(2));
    assert!(fs::read(&file).unwrap() == model);
    assert_eq!(reads.load(Relaxed), 0);
}
