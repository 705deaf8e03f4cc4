//! Commands of a program's own, against `emu`. `qemu/` has those that only a full controller knows.

use std::sync::Arc;

use nvm_gpu::{
    ArrayOptions, Command, Completion, Drive, OpenOptions, Queues, Result,
    internals::{
        cuda::Device,
        queue::{Path, QueueConfig},
    },
};
use nvm_gpu_sim::Simulator;

use crate::{
    rig::{self, assert_fails},
    script::command::send,
};

on_simulator_and_gpu![a_kernel_reads_and_writes, a_kernel_is_refused_with_the_reason];

/// With dwords 10 to 12.
pub fn command(opcode: u8, [cdw10, cdw11, cdw12]: [u32; 3]) -> Command {
    Command { opcode, cdw10, cdw11, cdw12, ..Command::default() }
}

fn admin(drive: &Drive, command: Command, data: &mut [u8]) -> Result<Completion> {
    // SAFETY: the software controller checks every address that it is given.
    unsafe { drive.admin(&command, data) }
}

fn io(drive: &Drive, command: Command, data: &mut [u8]) -> Result<Completion> {
    // SAFETY: as in `admin`.
    unsafe { drive.command(&command, data) }
}

#[test]
fn data_moves_both_ways_and_a_status_is_no_error() {
    let drive = OpenOptions::new().write(true).open("emu").unwrap();
    let (mut data, mut found) = (rig::random_bytes(1, 20 << 10), vec![0; 20 << 10]);
    assert_eq!(io(&drive, command(0x01, [7, 0, 39]), &mut data).unwrap().status, 0);
    assert_eq!(io(&drive, command(0x02, [7, 0, 39]), &mut found).unwrap().status, 0);
    assert!(found == data);
    let past_the_end = io(&drive, command(0x02, [0, 9, 39]), &mut found).unwrap();
    assert!((past_the_end.status, past_the_end.do_not_retry) == (0x80, true) && found == data);
    assert_eq!(admin(&drive, command(0xc0, [0; 3]), &mut []).unwrap().status, 0x1);
    drive.read_at(&mut found, 7 * 512).unwrap();
    assert!(found == data);
}

#[test]
fn what_would_break_the_queues_or_the_data_is_refused_with_the_reason() {
    let (reading, writing) =
        (Drive::open("emu").unwrap(), OpenOptions::new().write(true).open("emu").unwrap());
    for (opcode, cdw10, why) in [
        (0x00, 1, "owns the queues"),
        (0x05, 9, "owns the queues"),
        (0x09, 7, "owns the queues"),
        (0x08, 0, "owns the CIDs"),
        (0x09, 0x0d, "go on using its memory"),
        (0x0c, 0, "only when an event comes"),
        (0x80, 0, "change a namespace"),
    ] {
        assert_fails(admin(&writing, command(opcode, [cdw10, 0, 0]), &mut []), why);
    }
    for opcode in [0x84, 0xc0] {
        assert_fails(admin(&reading, command(opcode, [0; 3]), &mut []), "for reading only");
    }
    for opcode in [0x04, 0x08, 0x80] {
        assert_fails(io(&reading, command(opcode, [0; 3]), &mut []), "for reading only");
    }
    let short = &mut [0; 512];
    assert_fails(admin(&reading, command(0x06, [1, 0, 0]), short), "moves 4096 bytes");
    assert_fails(io(&reading, command(0x02, [0, 0, 1]), short), "moves 1024 bytes");
    assert_fails(
        io(&reading, command(0x02, [0, 0, 65535]), &mut vec![0; 32 << 20]),
        "one transfer",
    );
    assert_fails(io(&reading, Command { nsid: 2, ..Command::default() }, &mut []), "not for 2");
    let stripe = OpenOptions::new().open_stripe(&["emu", "emu"]).unwrap();
    assert_fails(io(&stripe, Command::default(), &mut []), "this is a stripe");

    let queues = rig::queues(&writing, &Simulator::open());
    let _array = queues.array(&ArrayOptions::new(1 << 20)).unwrap();
    assert_fails(io(&writing, command(0x01, [0; 3]), short), "array");
}

fn a_kernel_reads_and_writes(device: &Arc<dyn Device>) {
    for (name, path) in [("emu", Path::Staged), ("emu-gpu", Path::Direct)] {
        let config =
            QueueConfig { path: Some(path), request_bytes: 16 << 10, ..Default::default() };
        let queues = Queues::open(device, &rig::open_for(device, name), &config).unwrap();
        let batch = |opcode, fill: fn(u32, usize) -> Vec<u8>| {
            let one = |at: u32| {
                (command(opcode, [32 * at, 0, at % 32]), fill(at, 512 * (at as usize % 32 + 1)))
            };
            Vec::from_iter((0..70).map(one))
        };
        let mut writes = batch(0x01, |at, bytes| rig::random_bytes(at.into(), bytes));
        let mut reads = batch(0x02, |_, bytes| vec![0; bytes]);
        send(&queues, &mut writes).1.unwrap();
        send(&queues, &mut reads).1.unwrap();
        assert!(reads.iter().zip(&writes).all(|(read, written)| read.1 == written.1));
    }
}

fn a_kernel_is_refused_with_the_reason(device: &Arc<dyn Device>) {
    let queues = rig::queues(&Drive::open("emu").unwrap(), device);
    for (command, bytes, why) in [
        (
            command(0x08, [0; 3]),
            0,
            "command 0x08 to emu was refused: the drive was opened for reading",
        ),
        (command(0x02, [0, 0, 1]), 512, "not those that it moves"),
        (command(0x02, [0, 0, 15]), 8192, "the request size of 4 KiB"),
        (command(0x0e, [0; 3]), 4, "not a multiple of 16"),
        (command(0x0c, [0; 3]), 0, "command 0x0c to emu failed: invalid opcode"),
    ] {
        assert_fails(send(&queues, &mut [(command, vec![0; bytes])]).1, why);
    }
    let stripe = OpenOptions::new().open_stripe(&["emu", "emu"]).unwrap();
    let flush = &mut [(Command::default(), vec![])];
    assert_fails(send(&rig::queues(&stripe, device), flush).1, "this is a stripe");
}
