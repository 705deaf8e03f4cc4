//! The CPU queue pair.

use std::time::Duration;

use nvm_gpu::internals::volume::{CpuQueue, VolumeOptions};

use crate::rig::{self, assert_fails};

#[test]
fn any_offset_and_length_on_any_controller() {
    let shapes = [
        "mdts=0",
        "mdts=8K,mqes=2",
        "block=4K,dstrd=0,mqes=3",
        "block=64K,reorder=1",
        "dstrd=10,queues=1",
    ];
    for (seed, keys) in (0..).zip(shapes) {
        let drive = rig::open(format!("emu:{keys}"), &rig::writable());
        rig::exercise_cpu_queue(&drive, &mut rig::pattern_bytes(0, 6 << 20), seed, 17);
    }
}

#[test]
fn the_largest_ring_works() {
    let drive = rig::open("emu:mdts=8K", &rig::writable());
    let mut queue = CpuQueue::new(&drive, u32::MAX, rig::TIMEOUT).unwrap();
    assert_eq!(queue.depth(), 65535);
    queue.flush().unwrap();
}

#[test]
fn block_numbers_past_32_bits_do_not_alias() {
    let (drive, data) = (rig::open("emu:size=1P", &rig::writable()), rig::random_bytes(1, 4096));
    rig::write(&drive, 5 << 32, &data).unwrap();
    assert_eq!(rig::read(&drive, 5 << 32, 8).unwrap(), data);
    assert_eq!(rig::read(&drive, 0, 8).unwrap(), rig::pattern_bytes(0, 4096));
    assert_eq!(
        rig::read(&drive, (1 << 41) - 1, 1).unwrap(),
        rig::pattern_bytes((1 << 50) - 512, 512)
    );
}

#[test]
fn bad_requests_are_refused_before_submission() {
    let drive = rig::open("emu:size=1M,fatal=1", &VolumeOptions::default());
    let (data, mut queue) = (rig::region(&drive, 4096).mappings, rig::queue(&drive));
    assert_fails(queue.read(2047, 2, &data, 0), "past the end of emu, which has 2048 blocks");
    assert_fails(queue.read(u64::MAX, 2, &data, 0), "past the end");
    assert_fails(queue.read(0, 8, &data, 4), "do not fit");
    assert_fails(queue.read(0, 1, &data, 2), "not a multiple of 4");
    assert_fails(queue.write(0, 1, &data, 0), "opened for reading only");
    drive.members()[0].namespace.controller().check_health().unwrap();
}

#[test]
fn a_late_command_never_lands_in_memory_that_was_given_back() {
    let drive = rig::open("emu:late=1@600ms", &VolumeOptions::default());
    let (buffer, mut found) = (rig::region(&drive, 4096), [1; 512]);
    let mut queue = CpuQueue::new(&drive, 4, Duration::from_millis(50)).unwrap();
    assert_fails(queue.read(0, 1, &buffer.mappings, 0), "no completion");
    std::thread::sleep(Duration::from_secs(1));
    buffer.memory.read(0, &mut found);
    assert_eq!(found, [0; 512]);
}

#[test]
fn queue_ids_run_out_and_come_back() {
    let drive = rig::open("emu:queues=2", &VolumeOptions::default());
    let (first, _second) = (rig::queue(&drive), rig::queue(&drive));
    assert_fails(CpuQueue::new(&drive, 1, rig::TIMEOUT), "emu has 2, 2 in use");
    drop(first);
    rig::queue(&drive).flush().unwrap();
}
