//! The driver and the device header against a controller that we did not write.

mod transport;

use std::{fs, os::unix::fs::FileExt, path::Path, sync::Arc};

use nvm_gpu::{
    Queues, Result,
    internals::{
        cuda::Device,
        queue::{DoorbellKind, GpuQueues, QueueConfig},
        volume::{Volume, VolumeOptions},
    },
};

use self::transport::Qemu;
use crate::{
    commands::command,
    rig::{self, assert_fails},
    script::{Player, Stress, checksum, command::send, step, sys::*},
};

on_simulator_and_gpu![
    kernels_read_and_write_the_right_bytes,
    a_warp_rings_one_doorbell,
    block_numbers_past_32_bits,
    kernels_compare_zero_and_deallocate
];

/// A namespace over `image`, with more properties.
fn namespace(image: &Path, id: u32, properties: &str) -> Vec<String> {
    let drive = format!("file={},format=raw,if=none,discard=unmap,id=d{id}", image.display());
    vec![
        "-drive".into(),
        drive,
        "-device".into(),
        format!("nvme-ns,drive=d{id},nsid={id}{properties}"),
    ]
}

fn open(qemu: &Arc<Qemu>, namespace: u32) -> Result<Volume> {
    rig::on_transport("QEMU", qemu.clone(), &VolumeOptions { namespace, ..rig::writable() })
}

#[track_caller]
fn assert_well_behaved(qemu: &Qemu) {
    assert_eq!(qemu.undefined_behaviour(), [] as [&str; 0]);
}

const BIG_BLOCKS: &str = ",logical_block_size=4096,physical_block_size=4096";

#[test]
fn the_cpu_queue_reads_and_writes_the_right_bytes() {
    for (seed, (controller, format)) in
        (0..).zip([("", ""), (",mdts=1,max_ioqpairs=1", ""), (",mdts=10", BIG_BLOCKS)])
    {
        let mut model = rig::random_bytes(seed, 3 << 20);
        let image = rig::file_with(&model);
        let qemu = Qemu::start(controller, &namespace(image.path(), 1, format));
        // The second round finds the controller shut down.
        for depth in [1, 100] {
            let drive = open(&qemu, 1).unwrap();
            assert_eq!(drive.members()[0].namespace.controller().data().serial, "rig");
            assert_eq!(drive.bytes(), 3 << 20);
            rig::exercise_cpu_queue(&drive, &mut model, seed + u64::from(depth), depth);
        }
        assert!(fs::read(&image).unwrap() == model);
        assert_well_behaved(&qemu);
    }
}

#[test]
fn a_controller_that_was_left_running_is_reset() {
    let image = rig::file_with(&[7; 4096]);
    let qemu = Qemu::start("", &namespace(image.path(), 1, ""));
    let abandoned = open(&qemu, 1).unwrap();
    let _queue = rig::queue(&abandoned);
    assert_eq!(rig::read(&open(&qemu, 1).unwrap(), 0, 8).unwrap(), [7; 4096]);
    assert_well_behaved(&qemu);
    abandoned.members()[0].namespace.controller().halt().unwrap();
}

#[test]
fn namespaces_may_be_sparse_and_metadata_is_refused() {
    let images = [2, 5, 7].map(|byte| rig::file_with(&[byte; 1 << 20]));
    let formats = [(2, ""), (5, ",ms=8,mset=1"), (7, ",ms=8")];
    let arguments = images
        .iter()
        .zip(formats)
        .flat_map(|(image, (id, format))| namespace(image.path(), id, format));
    let qemu = Qemu::start("", &arguments.collect::<Vec<_>>());
    assert_eq!(rig::read(&open(&qemu, 2).unwrap(), 0, 1).unwrap(), [2; 512]);
    assert_fails(open(&qemu, 1), "no active namespace 1\nhelp: the active namespaces are: 2, 5, 7");
    assert_fails(open(&qemu, 5), "(512+8), which has inline metadata");
    assert_fails(open(&qemu, 7), "(512+8), which has separate metadata");
    assert_well_behaved(&qemu);
}

#[test]
fn the_trace_does_show_undefined_behaviour() {
    let image = rig::file_with(&[0; 4096]);
    let qemu = Qemu::start("", &namespace(image.path(), 1, ""));
    let drive = open(&qemu, 1).unwrap();
    rig::write_register(
        &*qemu,
        drive.members()[0].namespace.controller().capabilities().sq_doorbell(9),
        1,
    );
    assert_eq!(qemu.undefined_behaviour().len(), 1);
}

fn kernels_read_and_write_the_right_bytes(device: &Arc<dyn Device>) {
    let threads = if device.info().is_simulator() { 130 } else { 500 };
    let shapes = [
        ("", "", 20, 2, 255),
        (",mdts=1,max_ioqpairs=2", "", 40, 2, 3),
        (",mdts=3", BIG_BLOCKS, 11, 1, 64),
    ];
    for (seed, (controller, format, most_blocks, queues, depth)) in (0..).zip(shapes) {
        let mut model = rig::random_bytes(seed, 64 << 20);
        let image = rig::file_with(&model);
        let qemu = Qemu::start(controller, &namespace(image.path(), 1, format));
        let (queues, depth, request_bytes) = (Some(queues), Some(depth), 64 << 10);
        let options = QueueConfig {
            queues,
            depth,
            request_bytes,
            timeout: rig::TIMEOUT,
            ..QueueConfig::default()
        };
        let mut player = Player::new(device, &open(&qemu, 1).unwrap(), &options);
        assert_eq!(player.queues.inspect(GpuQueues::doorbell), DoorbellKind::Relayed);
        for in_step in [true, false] {
            Stress {
                seed,
                threads,
                bursts: 3,
                longest_burst: 2,
                most_blocks,
                in_step,
                first_block: 0,
            }
            .play_at_both_scopes(&mut player, &mut model);
        }
        drop(player);
        assert!(fs::read(&image).unwrap() == model);
        assert_well_behaved(&qemu);
    }
}

fn a_warp_rings_one_doorbell(device: &Arc<dyn Device>) {
    let image = rig::file_with(&[1; 32 * 512]);
    let qemu = Qemu::start("", &namespace(image.path(), 1, ""));
    let mut player = Player::new(device, &open(&qemu, 1).unwrap(), &QueueConfig::default());
    let mut scripts: Vec<_> =
        (0..32).map(|lane| vec![step(SCRIPT_READ, lane, 1, lane * 512)]).collect();
    let before = qemu.submissions();
    assert_eq!(player.play_alone(&mut scripts).unwrap().commands, 32);
    assert_eq!(qemu.submissions() - before, 1);
}

fn block_numbers_past_32_bits(device: &Arc<dyn Device>) {
    let (image, data, block) = (rig::file_with(&[]), rig::random_bytes(1, 4096), (1 << 32) + 8);
    image.as_file().write_all_at(&data, block * 512).unwrap();
    let qemu = Qemu::start("", &namespace(image.path(), 1, ""));
    let mut scripts = vec![vec![step(SCRIPT_READ, block, 8, 0)]];
    Player::new(device, &open(&qemu, 1).unwrap(), &QueueConfig::default())
        .play_alone(&mut scripts)
        .unwrap();
    assert_eq!(scripts[0][0].checksum, checksum(&data));
}

fn kernels_compare_zero_and_deallocate(device: &Arc<dyn Device>) {
    const PART: usize = 64 << 10;
    let mut model = rig::random_bytes(1, 120 * PART);
    let image = rig::file_with(&model);
    let qemu = Qemu::start("", &namespace(image.path(), 1, ""));
    let options = QueueConfig { request_bytes: PART as u64, ..QueueConfig::default() };
    let queues = Queues::open(device, &open(&qemu, 1).unwrap(), &options).unwrap();
    let one = |(index, part): (u32, &mut [u8])| {
        let (lba, blocks) = (index * 128, 128u32);
        let sent = match index % 4 {
            0 | 1 => (command(0x05, [lba, 0, blocks - 1]), part.to_vec()),
            2 => (command(0x08, [lba, 0, blocks - 1]), vec![]),
            _ => (command(0x09, [0, 4, 0]), [0, blocks, lba, 0].map(u32::to_le_bytes).concat()),
        };
        part.iter_mut().filter(|_| index % 4 >= 2).for_each(|byte| *byte = 0);
        sent
    };
    let mut commands: Vec<_> = (0..).zip(model.chunks_mut(PART)).map(one).collect();
    commands[41].1[PART - 1] ^= 1;
    let (statuses, result) = send(&queues, &mut commands);
    assert_fails(result, "compare failure");
    assert_eq!(statuses, Vec::from_iter((0..120).map(|index| if index == 41 { 0x285 } else { 0 })));
    drop(queues);
    assert!(fs::read(&image).unwrap() == model);
    assert_well_behaved(&qemu);
}
