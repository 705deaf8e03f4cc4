//! The software controller over files, with each engine.

pub mod call_faults;
mod durability;
mod faults;
mod file_systems;
pub mod sandbox;
mod stalls;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nvm_gpu::{
    Result,
    internals::{
        file::{Action, Engine, Mapped, OpenFile},
        volume::{Target, Volume, VolumeOptions},
    },
};

use crate::rig;

const ENGINES: [Engine; 4] = [Engine::Auto, Engine::Mmap, Engine::IoUring, Engine::Pread];

fn try_open(path: impl AsRef<Path>, engine: Engine, writable: bool) -> Result<Volume> {
    let options = VolumeOptions { engine, writable, ..VolumeOptions::default() };
    Volume::open(&Target::Path(path.as_ref().into()), &options)
}

fn open(path: impl AsRef<Path>, engine: Engine, writable: bool) -> Volume {
    try_open(path, engine, writable).unwrap()
}

fn intercept(drive: &Volume, call: impl Fn(Action) -> io::Result<usize> + Send + Sync + 'static) {
    drive.file_sets().next().unwrap().intercept(Box::new(call));
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < rig::TIMEOUT, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Drops a file from the page cache, from `offset` on.
pub fn evict(file: &File, offset: i64) {
    file.sync_all().unwrap();
    posix_fadvise(file, offset, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
}

/// The engine that reads this range, which must come out right.
fn engine_of(drive: &Volume, data: &[u8], offset: usize, length: usize) -> String {
    drive.file_sets().next().unwrap().usage().forget();
    assert!(
        rig::read(drive, offset as u64 / 512, length as u64 / 512).unwrap()
            == data[offset..][..length]
    );
    drive.members()[0].transport().engine().unwrap()
}

#[test]
fn every_engine_agrees_with_a_model_cached_or_not() {
    for (seed, engine) in (0..).zip(ENGINES) {
        let mut model = rig::random_bytes(seed, 6 << 20);
        let file = rig::file_with(&model);
        for evicted_from in [0, 2 << 20, 6 << 20] {
            evict(file.as_file(), evicted_from);
            rig::exercise_cpu_queue(
                &open(&file, engine, true),
                &mut model,
                seed + evicted_from as u64,
                16,
            );
            assert!(fs::read(&file).unwrap() == model, "{engine}");
        }
    }
}

#[test]
fn a_partial_last_block_reads_as_zeros_and_the_file_never_grows() {
    for engine in ENGINES {
        for length in [1, 511, 513, 4096, 12289] {
            let mut data = rig::random_bytes(1, length);
            let file = rig::file_with(&data);
            evict(file.as_file(), 0);
            let (drive, padded) = (open(&file, engine, true), length.next_multiple_of(512));
            data.resize(padded, 0);
            assert_eq!(rig::read(&drive, 0, padded as u64 / 512).unwrap(), data, "{engine}");

            let mut data = rig::random_bytes(2, padded);
            rig::write(&drive, 0, &data).unwrap();
            assert_eq!(fs::read(&file).unwrap(), data[..length], "{engine}");
            data[length..].fill(0);
            assert_eq!(rig::read(&drive, 0, padded as u64 / 512).unwrap(), data, "{engine}");
        }
    }
}

#[test]
fn each_part_of_a_partly_cached_file_gets_its_own_engine() {
    let data = rig::random_bytes(1, 16 << 20);
    let file = rig::file_with(&data);
    evict(file.as_file(), 8 << 20);
    let drive = open(&file, Engine::Auto, false);
    assert_eq!(engine_of(&drive, &data, 0, 8 << 20), "mmap");
    assert_eq!(engine_of(&drive, &data, 8 << 20, 8 << 20), "io_uring");
    assert_eq!(engine_of(&drive, &data, 8 << 20, 8 << 20), "io_uring", "O_DIRECT caches nothing");
    assert_eq!(engine_of(&drive, &data, 7 << 20, 2 << 20), "mmap+io_uring");
    file.as_file().read_exact_at(&mut vec![0; 8 << 20], 8 << 20).unwrap();
    assert_eq!(engine_of(&drive, &data, 0, 16 << 20), "mmap", "what others have cached since");
}

#[test]
fn the_mapped_engine_never_writes() {
    let file = rig::file_with(&[0; 8192]);
    let drive = open(&file, Engine::Mmap, true);
    rig::write(&drive, 0, &[7; 4096]).unwrap();
    assert_eq!(drive.members()[0].transport().engine().unwrap(), "pread");
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let own: Vec<_> =
        maps.lines().filter(|line| line.ends_with(file.path().to_str().unwrap())).collect();
    assert!(!own.is_empty() && own.iter().all(|line| line.contains(" r--s ")), "{own:?}");
}

#[test]
fn a_file_that_shrinks_gives_read_errors_and_no_signal() {
    for engine in ENGINES {
        let data = rig::random_bytes(1, 4 << 20);
        let file = rig::file_with(&data);
        let drive = open(&file, engine, false);
        assert!(rig::read(&drive, 0, 8192).unwrap() == data);
        file.as_file().set_len(1 << 20).unwrap();
        rig::assert_fails(rig::read(&drive, 4096, 8), "read at block 4096");
        rig::assert_fails(rig::read(&drive, 2040, 16), "unrecovered read error");
        assert!(
            rig::read(&drive, 0, 2048).unwrap() == data[..1 << 20],
            "{engine}: what is left still reads"
        );
    }
}

#[test]
fn one_broken_mapping_leaves_the_others_alone() {
    let files = [rig::file_with(&[1; 8192]), rig::file_with(&[2; 8192])];
    let maps =
        files.each_ref().map(|file| Mapped::new(&OpenFile::open(file.path()).unwrap()).unwrap());
    files[0].as_file().set_len(0).unwrap();
    let mut data = [0; 16];
    rig::assert_fails(maps[0].read(4096, &mut data), "the file has shrunk");
    maps[1].read(4096, &mut data).unwrap();
    assert_eq!(data, [2; 16]);
}

#[test]
fn offsets_past_32_bits_reach_the_right_bytes() {
    let (file, data) = (rig::file_with(&[]), rig::random_bytes(1, 8192));
    let offsets = [(4 << 30) - 4096, (1 << 41) + 512];
    offsets.iter().for_each(|&offset| file.as_file().write_all_at(&data, offset).unwrap());
    for engine in ENGINES {
        let drive = open(&file, engine, false);
        for offset in offsets {
            assert_eq!(rig::read(&drive, offset / 512, 16).unwrap(), data, "{engine}");
        }
    }
}
