//! The software controller and emu-gpu refuse what a drive may refuse.

use std::{sync::Arc, thread, time::Duration};

use nvm_gpu::{
    ErrorKind,
    internals::{
        cuda::Device,
        driver::QueueSet,
        spec::{Command, Prps, Status, io},
        volume::VolumeOptions,
    },
};
use zerocopy::IntoBytes;

use crate::rig;

on_simulator_and_gpu![bad_commands_get_their_statuses, emu_gpu_walks_any_prps];

fn bad_commands_get_their_statuses(device: &Arc<dyn Device>) {
    for name in ["emu", "emu-gpu"] {
        let options = nvm_gpu_sim::volume_options(Some(device));
        let drive = rig::open(format!("{name}:size=1M,mdts=16K"), &options);
        let (data, lists) = (rig::region(&drive, 32 << 10), rig::region(&drive, 8192));
        let unmapped = rig::region(&drive, 4096).mappings[0].bus(0).0;
        let (page, list) =
            (|n: u64| data.mappings[0].bus(n * 4096).0, |at| lists.mappings[0].bus(at).0);
        for (at, entries) in [
            (0, vec![page(1), page(2)]),
            (64, vec![page(1), page(2) + 512]),
            (128, vec![page(1), unmapped]),
            (4088, vec![list(4096), page(1), page(2)]),
        ] {
            lists.memory.write(at, entries.as_bytes());
        }
        let read = |block, blocks, first, second| {
            Command::transfer(io::READ, 1, block, blocks, Prps { first, second })
        };
        let good = read(0, 1, page(0), 0);
        let cases = [
            (read(0, 24, page(0), list(0)), Status::SUCCESS),
            (read(0, 24, page(0), list(4088)), Status::SUCCESS),
            (read(0, 8, page(0) + 4, page(5)), Status::SUCCESS),
            (read(0, 1, page(0) + 2, 0), Status::PRP_OFFSET_INVALID),
            (read(0, 16, page(0), page(1) + 16), Status::PRP_OFFSET_INVALID),
            (read(0, 24, page(0), list(4)), Status::PRP_OFFSET_INVALID),
            (read(0, 24, page(0), list(64)), Status::PRP_OFFSET_INVALID),
            (read(0, 24, page(0), list(128)), Status::TRANSFER_ERROR),
            (read(0, 16, page(1), page(1) + 4096), Status::TRANSFER_ERROR),
            (read(0, 8, page(0) + 4, 0), Status::TRANSFER_ERROR),
            (read(0, 1, data.memory.address(), 0), Status::TRANSFER_ERROR),
            (read(0, 1, unmapped, 0), Status::TRANSFER_ERROR),
            (read(0, 33, page(0), list(0)), Status::INVALID_FIELD),
            (read(2047, 2, page(0), 0), Status::OUT_OF_RANGE),
            (read(u64::MAX, 2, page(0), 0), Status::OUT_OF_RANGE),
            (Command { nsid: 2, ..good }, Status::INVALID_NAMESPACE),
            (Command { flags: 0x40, ..good }, Status::INVALID_FIELD),
            (Command { opcode: 0x7f, ..good }, Status::INVALID_OPCODE),
            (Command { opcode: io::WRITE, ..good }, Status::WRITE_PROTECTED),
        ];
        let mut queue = rig::queue(&drive);
        for (command, expected) in cases {
            // SAFETY: the controller reaches only the two regions above.
            let status = match unsafe { rig::run_raw(&mut queue, &data, command) }
                .map_err(|error| error.kind())
            {
                Ok(()) => Status::SUCCESS,
                Err(ErrorKind::Command(status)) => status,
                Err(other) => panic!("{name}: {other:?}"),
            };
            assert_eq!(status, expected, "{name}: {command:x?}");
        }
    }
}

fn emu_gpu_walks_any_prps(device: &Arc<dyn Device>) {
    let drive = rig::open_for(device, "emu-gpu:size=64M,mdts=0");
    let whole = rig::read(&drive, 3, 8192).unwrap();
    assert!(whole == rig::pattern_bytes(3 * 512, 4 << 20), "a chained list, before any write");
    rig::exercise_cpu_queue(&drive, &mut rig::pattern_bytes(0, 256 << 10), 1, 8);
}

#[test]
fn a_ring_must_be_contiguous() {
    let drive = rig::open("emu:mqes=128", &VolumeOptions::default());
    let (sq, cq) = (rig::region(&drive, 16384), rig::region(&drive, 4096));
    let mut set = QueueSet::reserve(drive.members()[0].namespace.controller(), 1).unwrap();
    let rings = |_| (sq.mappings[0].bus(0), cq.mappings[0].bus(0));
    // SAFETY: the controller checks the rings, and none of the queues is ever rung.
    let mut create = |sq_entries, cq_entries| unsafe { set.create(sq_entries, cq_entries, rings) };
    rig::assert_fails(create(128, 128), "invalid field");
    rig::assert_fails(create(64, 129), "invalid queue size");
    create(64, 128).unwrap();
}

#[test]
fn a_doorbell_value_outside_its_ring_is_fatal() {
    let drive = rig::open("emu:mqes=8", &VolumeOptions::default());
    let (_queue, controller) = (rig::queue(&drive), drive.members()[0].namespace.controller());
    rig::write_register(&**controller.transport(), controller.capabilities().sq_doorbell(1), 8);
    let fails = |_| {
        thread::sleep(Duration::from_millis(10));
        controller.check_health().is_err()
    };
    assert!((0..3000).any(fails));
}
