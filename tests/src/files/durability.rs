//! What a flush or FUA has acknowledged is on stable storage, and what is not is never acknowledged.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::{fd::AsRawFd, unix::process::ExitStatusExt},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nix::{errno::Errno, libc};
use nvm_gpu::{
    ErrorKind, FilePart, OpenOptions, Result,
    internals::{
        file::Action,
        pattern,
        spec::{Command, Prps, io},
        volume::Volume,
    },
};

use super::{
    ENGINES, intercept, open,
    sandbox::{self, LoopDevice, Mount, Needs, isolated},
    try_open,
};
use crate::rig::{self, assert_fails};

/// One write of up to a page, and no flush.
fn write(drive: &Volume, block: u64, data: &[u8], force_unit_access: bool) -> Result<()> {
    let buffer = rig::region(drive, 4096);
    buffer.memory.write(0, data);
    let prps = Prps { first: buffer.mappings[0].bus(0).0, second: 0 };
    let mut command = Command::transfer(io::WRITE, 1, block, data.len() as u32 / 512, prps);
    command.cdw12 |= if force_unit_access { io::FORCE_UNIT_ACCESS } else { 0 };
    // SAFETY: it names only the buffer, which outlives it.
    unsafe { rig::run_raw(&mut rig::queue(drive), &buffer, command) }
}

type Write = fn(&Volume, &[u8]) -> Result<()>;

/// Every way to make a write of one block durable. Such a write always goes through the page cache.
const DURABLE_WRITES: [Write; 3] = [
    |drive, data| write(drive, 1, data, true),
    |drive, data| write(drive, 1, data, false).and_then(|()| rig::queue(drive).flush()),
    |drive, data| {
        write(drive, 1, data, false)
            .and_then(|()| drive.members()[0].namespace.controller().shut_down())
    },
];

/// The file's pages that are dirty or being written back, by `cachestat` of Linux 6.5.
fn unsynced_pages(file: &File) -> Option<u64> {
    const CACHESTAT: libc::c_long = 451;
    let (whole, mut counts) = ([0u64; 2], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
    let result = unsafe { libc::syscall(CACHESTAT, file.as_raw_fd(), &whole, &mut counts, 0) };
    (result == 0).then_some(counts[1] + counts[2])
}

/// Something else may sync the disk at any moment, but not every time.
fn dirty(drive: &Volume, file: &File) {
    let dirties = |_| {
        write(drive, 1, &[1; 512], false).unwrap();
        unsynced_pages(file) > Some(0)
    };
    assert!((0..10).any(dirties), "the kernel shows no dirty pages");
}

#[test]
#[ignore = "tells scripts/test.sh what can run here"]
fn has_dirty_pages() {
    let file = rig::file_with(&[0; 8192]);
    dirty(&open(&file, ENGINES[0], true), file.as_file());
}

#[test]
#[ignore = "needs cachestat; scripts/test.sh runs it where it can"]
fn with_dirty_pages_flush_fua_and_shutdown_leave_none() {
    for engine in ENGINES {
        for durable_write in DURABLE_WRITES {
            let file = rig::file_with(&[0; 8192]);
            let drive = open(&file, engine, true);
            dirty(&drive, file.as_file());
            durable_write(&drive, &[2; 512]).unwrap();
            assert_eq!(unsynced_pages(file.as_file()), Some(0), "{engine}");
        }
    }
}

/// A loop device's image has only what has left the device's page cache: what a power cut would leave.
#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_flush_fua_and_shutdown_reach_the_disk() {
    isolated(Needs::LoopDevices, || {
        let image = rig::file_with(&[0; 1 << 20]);
        let (device, mut value) = (LoopDevice::over(image.path()), 0);
        for engine in ENGINES {
            for durable_write in DURABLE_WRITES {
                let drive = open(&device.path, engine, true);
                let mut stays_cached = |_| {
                    value += 1;
                    write(&drive, 1, &[value; 512], false).unwrap();
                    fs::read(&image).unwrap()[512] != value
                };
                assert!((0..10).any(&mut stays_cached), "a plain write needs no sync");
                value += 1;
                durable_write(&drive, &[value; 512]).unwrap();
                assert_eq!(fs::read(&image).unwrap()[512..1024], [value; 512], "{engine}");
            }
        }
    });
}

fn assert_nothing_is_durable_again(drive: &Volume) {
    const LOST: &str = "writes since the last good flush may be lost";
    assert_fails(rig::queue(drive).flush(), LOST);
    drive.members()[0].namespace.controller().halt().unwrap();
    assert_fails(rig::queue(drive).flush(), LOST);
    assert_fails(write(drive, 8, &[2; 4096], true), LOST);
    let closed = drive.members()[0].namespace.controller().shut_down();
    assert_fails(closed.map_err(|error| drive.members()[0].transport().explain(error)), LOST);
}

#[test]
fn after_one_failed_sync_none_succeeds() {
    for engine in ENGINES {
        for durable_write in &DURABLE_WRITES[..2] {
            let file = rig::file_with(&[0; 8192]);
            let (drive, first) = (open(&file, engine, true), AtomicBool::new(true));
            intercept(&drive, move |action| match action {
                Action::Flush if first.swap(false, Relaxed) => Err(Errno::EIO.into()),
                _ => Ok(usize::MAX),
            });
            assert_fails(durable_write(&drive, &[1; 512]), "fdatasync failed: Input/output error");
            assert_nothing_is_durable_again(&drive);
            drop(drive);
            durable_write(&open(&file, engine, true), &[1; 512]).unwrap();
        }
    }
}

/// The disk is thin and its pool is full, so a write fails only on its way out of the page cache.
#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_no_flush_succeeds_over_a_failed_writeback() {
    isolated(Needs::LoopDevices, || {
        for engine in ENGINES {
            let pool = Mount::tmpfs(1 << 20);
            let device = LoopDevice::over(&pool.sparse_file(1 << 20));
            let (drive, ballast) = (open(&device.path, engine, true), pool.fill());
            write(&drive, 1, &[1; 512], false).unwrap();
            // Linux would give the error to just one of these.
            thread::scope(|scope| {
                for mut queue in [(); 8].map(|()| rig::queue(&drive)) {
                    scope.spawn(move || {
                        assert!(matches!(queue.flush().unwrap_err().kind(), ErrorKind::Command(_)))
                    });
                }
            });
            fs::remove_file(ballast).unwrap();
            assert_nothing_is_durable_again(&drive);
        }
    });
}

/// Linux hides a failed writeback from a new descriptor, once another has reported it.
#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_joined_files_learn_of_a_failed_writeback_that_another_program_met() {
    isolated(Needs::LoopDevices, || {
        for count in [3, 40] {
            let pool = Mount::tmpfs(8 << 20);
            let mount = Mount::ext4_in(&pool.sparse_file(32 << 20));
            let paths: Vec<_> = (0..count).map(|it| mount.path().join(it.to_string())).collect();
            for path in &paths {
                let file = File::create(path).unwrap();
                file.set_len(65536).and_then(|()| file.sync_all()).unwrap();
            }
            let parts: Vec<_> = paths.iter().map(|path| FilePart::new(path, 0..65536)).collect();
            let (drive, _) = OpenOptions::new().write(true).join(&parts).unwrap();
            let ballast = pool.fill();
            drive.write_at(&[1; 65536], 0).unwrap();
            File::open(&paths[0]).unwrap().sync_data().unwrap_err();
            fs::remove_file(ballast).unwrap();
            assert_fails(drive.flush(), "may be lost");
            assert_fails(drive.close(), "may be lost");
        }
    });
}

const RECORD: usize = 64 << 10;
const RECORDS: usize = 64;

/// Overwrites the file for ever, lap after lap in a new generation, and prints how many records are
/// flushed. A second queue keeps writes in flight on the last record, which is not checked.
fn write_until_killed(drive: &Volume) {
    let write_from = |first: usize, count: usize, flush: bool| {
        let (buffer, mut queue, mut data) =
            (rig::region(drive, RECORD as u64), rig::queue(drive), vec![0; RECORD]);
        for number in 0.. {
            let offset = ((first + number % count) * RECORD) as u64;
            pattern::fill(&mut data, offset, (number / count + 1) as u16);
            buffer.memory.write(0, &data);
            queue.write(offset / 512, RECORD as u64 / 512, &buffer.mappings, 0).unwrap();
            if flush && number % 4 == 3 {
                queue.flush().unwrap();
                println!("\nflushed {}", number + 1);
            }
        }
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || write_from(RECORDS, 1, false)).unwrap();
        // Printing fails once the test has gone, and then the other thread must end too.
        let _ = scope.spawn(|| write_from(0, RECORDS, true)).join();
        std::process::exit(1);
    });
}

#[test]
fn every_flushed_write_survives_sigkill() {
    if let Some(argument) = sandbox::argument() {
        let (engine, path) = argument.split_once(' ').unwrap();
        return write_until_killed(&open(path, engine.parse().unwrap(), true));
    }
    let mut random = fastrand::Rng::with_seed(1);
    for engine in ENGINES {
        let file = rig::file_with(&vec![0; (RECORDS + 1) * RECORD]);
        let argument = format!("{engine} {}", file.path().display());
        let mut command = sandbox::rerun(&[], sandbox::test_of(&|| ()), &argument);
        let mut writer = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(writer.stdout.take().unwrap()).lines();
        let mut counts =
            lines.filter_map(|line| line.unwrap().strip_prefix("flushed ")?.parse::<usize>().ok());
        let seen = counts.nth(random.usize(4..30)).expect("the writer has failed");
        assert_fails(try_open(&file, engine, true), "another writer has locked it");
        thread::sleep(Duration::from_micros(random.u64(..2000)));
        writer.kill().unwrap();
        assert_eq!(writer.wait().unwrap().signal(), Some(libc::SIGKILL));
        let flushed = counts.last().unwrap_or(seen);

        let drive = super::eventually(|| try_open(&file, engine, true).ok());
        let found = rig::read(&drive, 0, (RECORDS * RECORD / 512) as u64).unwrap();
        for (offset, block) in (0..).step_by(512).zip(found.chunks(512)) {
            let record = offset / RECORD;
            let laps = |written: usize| (written + RECORDS - 1 - record) / RECORDS;
            // Up to four more records were written, or were being written.
            let allowed = laps(flushed)..=laps(flushed + 4);
            let generation = pattern::generation_of(block, offset as u64).map(usize::from);
            let generation = generation.or((block == [0; 512]).then_some(0));
            assert!(
                generation.is_some_and(|generation| allowed.contains(&generation)),
                "{engine}: byte {offset} has generation {generation:?} after {flushed} records"
            );
        }
    }
}
