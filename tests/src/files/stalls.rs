//! File I/O that does not return. It keeps its buffer, and no later write gets ahead of it.

use std::{
    any::Any,
    fs,
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::internals::{
    dma::DmaMemory,
    file::{self, Engine},
    spec::registers::{CSTS, csts},
    volume::{CpuQueue, Volume},
};
use parking_lot::Mutex;

use super::{
    ENGINES, eventually, intercept, open,
    sandbox::{Mount, Needs, isolated},
    try_open,
};
use crate::rig::{self, assert_fails};

/// Stalls a drive's next call until the result is dropped.
type Stall<'a> = &'a dyn Fn(&Volume) -> Box<dyn Any>;

/// It holds a pool thread, or under io_uring the worker itself, as a page fault would.
fn hold_next_call(drive: &Volume) -> Box<dyn Any> {
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(Some(released));
    intercept(drive, move |_| {
        let first = released.lock().take();
        first.iter().for_each(|released| released.recv().unwrap_or(()));
        Ok(usize::MAX)
    });
    Box::new(release)
}

fn page_of(drive: &Volume, byte: u8) -> DmaMemory {
    let buffer = rig::region(drive, 4096);
    buffer.memory.fill(0, 4096, byte);
    buffer
}

/// Returns once the write has timed out, and the reset has too.
fn get_stuck(drive: &Volume, buffer: &DmaMemory, stall: Stall<'_>) -> Box<dyn Any> {
    let mut queue = CpuQueue::new(drive, 4, Duration::from_secs(1)).unwrap();
    let stalled = stall(drive);
    assert_fails(
        queue.write(0, 8, &buffer.mappings, 0),
        "a call to the file system has not returned",
    );
    assert_eq!(
        drive.members()[0].transport().read32(CSTS),
        csts::RDY,
        "the reset must not complete"
    );
    stalled
}

fn outlives_a_reset(path: &Path, engine: Engine, stall: Stall<'_>) {
    let drive = open(path, engine, true);
    let (old, new, mut queue) = (page_of(&drive, 1), page_of(&drive, 2), rig::queue(&drive));
    let stalled = get_stuck(&drive, &old, stall);
    thread::scope(|scope| {
        let later = scope.spawn(|| eventually(|| queue.write(0, 8, &new.mappings, 0).ok()));
        thread::sleep(Duration::from_millis(300));
        let overtook = later.is_finished();
        drop(stalled);
        assert!(!overtook, "{engine}");
    });
    queue.flush().unwrap();
    assert_eq!(rig::read(&drive, 0, 8).unwrap(), [2; 4096], "{engine}");
    drop((queue, old, new, drive));
    assert_eq!(fs::read(path).unwrap(), [2; 4096], "{engine}");
}

fn outlives_its_drive(path: &Path, engine: Engine, stall: Stall<'_>) {
    let drive = open(path, engine, true);
    let buffer = page_of(&drive, 1);
    let (memory, stalled) = (Arc::downgrade(&buffer.memory), get_stuck(&drive, &buffer, stall));
    drop((buffer, drive));
    assert_fails(try_open(path, engine, true), "another writer has locked it");
    assert!(memory.strong_count() > 0, "{engine}: the buffer was freed under the write");
    drop(stalled);
    let drive = eventually(|| try_open(path, engine, true).ok());
    let landed = fs::read(path).unwrap();
    assert!(landed == [1; 4096] || landed == [0; 4096], "{engine}");
    rig::write(&drive, 0, &[2; 4096]).unwrap();
    eventually(|| (memory.strong_count() == 0).then_some(()));
    assert_eq!(fs::read(path).unwrap(), [2; 4096], "{engine}");
}

type Case = fn(&Path, Engine, Stall<'_>);

/// Each case waits out a reset, so they run side by side.
fn each_case(run: fn(Engine, Case)) {
    thread::scope(|scope| {
        for engine in ENGINES {
            for case in [outlives_a_reset, outlives_its_drive] {
                scope.spawn(move || run(engine, case));
            }
        }
    });
}

#[test]
fn a_held_write_never_lands_on_a_later_one() {
    each_case(|engine, case| case(rig::file_with(&[0; 4096]).path(), engine, &hold_next_call));
}

#[test]
#[ignore = "needs loop devices; scripts/test.sh runs it where it can"]
fn with_loop_devices_a_write_to_a_frozen_file_system_never_lands_on_a_later_one() {
    isolated(Needs::LoopDevices, || {
        each_case(|engine, case| {
            let mount = Mount::ext4();
            case(&mount.sparse_file(4096), engine, &|_| Box::new(mount.freeze()));
        });
    });
}

#[test]
fn a_thread_that_is_stuck_in_one_file_holds_up_no_other() {
    let file = rig::file_with(&[0; 8192]);
    let stuck = open(&file, Engine::IoUring, true);
    let other = rig::open("emu", &rig::writable());
    let (buffer, mut queue, held) =
        (page_of(&stuck, 1), rig::queue(&stuck), hold_next_call(&stuck));
    let mut pipeline = queue.pipeline(&buffer.mappings).unwrap();
    pipeline.submit(nvm_gpu::internals::spec::io::WRITE, 0, 8, 0).unwrap();
    pipeline.ring().unwrap();
    for _ in 0..20 {
        assert_eq!(rig::read(&other, 0, 1).unwrap(), rig::pattern_bytes(0, 512));
    }
    drop(held);
    pipeline.wait().unwrap();
}

#[test]
fn a_stuck_sync_does_not_hang_a_shutdown() {
    let file = rig::file_with(&[0; 4096]);
    let drive = open(&file, Engine::Auto, true);
    let (files, stalled, start) =
        (drive.file_sets().next().unwrap(), hold_next_call(&drive), Instant::now());
    assert_fails(file::flush(files, Duration::from_millis(50)), "cannot flush");
    assert!(start.elapsed() < rig::TIMEOUT);
    drop(stalled);
    file::flush(files, rig::TIMEOUT).unwrap();
}
