//! Kernels that read a file through a table of extents. The guests have real file systems, and leases.

use std::sync::Arc;

use nvm_gpu::{
    Command, Queues,
    internals::{
        cuda::Device,
        queue::{GpuQueues, Ordering, Path, QueueConfig, sys},
        volume::{Blocks, Extents, Volume, VolumeOptions},
    },
};
use nvm_gpu_sim::behind_extents;

use crate::{
    rig::{self, assert_fails},
    script::{Player, Scope, Script, checksum, command::send, step, sys::*, wait},
};

on_simulator_and_gpu![any_fragmentation_reads_as_the_file, what_is_no_part_of_the_file_is_refused];

const BLOCKS: u64 = 16384;

fn drive(device: &Arc<dyn Device>) -> Volume {
    rig::open(
        "emu-gpu:size=8M",
        &VolumeOptions { writable: false, ..nvm_gpu_sim::volume_options(Some(device)) },
    )
}

/// Extents of up to `longest` blocks from anywhere on the drive, and the bytes of their file.
fn scatter(random: &mut fastrand::Rng, longest: u64) -> (Extents, Vec<u8>) {
    let (mut extents, mut bytes, mut first) = (Extents::new(), Vec::new(), 0);
    while first < BLOCKS {
        let blocks = random.u64(1..=longest).min(BLOCKS - first);
        let (lba, kind) = (random.u64(..=BLOCKS - blocks), random.u8(..6));
        let what = [None, Some(Blocks::Unwritten(lba))].get(usize::from(kind)).copied();
        extents.extend(what.unwrap_or(Some(Blocks::At(lba))).map(|it| (first..first + blocks, it)));
        bytes.extend(match what {
            None => rig::pattern_bytes(512 * lba, 512 * blocks as usize),
            Some(_) => vec![0; 512 * blocks as usize],
        });
        first += blocks;
    }
    (extents, bytes)
}

fn any_fragmentation_reads_as_the_file(device: &Arc<dyn Device>) {
    const ROOM: u64 = 48 * 512;
    for (seed, longest, ordering, scope) in [
        (1, 1, Ordering::Native, Scope::Device),
        (2, 20, Ordering::Read, Scope::Device),
        (3, 3000, Ordering::Native, Scope::Device),
        (4, 5, Ordering::Native, Scope::Block(64)),
    ] {
        let mut random = fastrand::Rng::with_seed(seed);
        let (extents, file) = scatter(&mut random, longest);
        let (ordering, depth) = (Some(ordering), Some(7));
        let config = QueueConfig { ordering, depth, queues: Some(2), ..QueueConfig::default() };
        let mut player = Player::new(device, &behind_extents(&drive(device), extents), &config);
        assert_eq!(player.at(scope).queues.path(), Path::Direct);
        let script = |thread: u64| -> Script {
            let mut read = |action, place: u64| {
                let blocks = random.u32(1..=48);
                step(
                    action,
                    random.u64(..=BLOCKS - u64::from(blocks)),
                    blocks,
                    (2 * thread + place) * ROOM,
                )
            };
            vec![
                read(SCRIPT_SUBMIT_READ, 0),
                read(SCRIPT_READ, 1),
                wait(SCRIPT_WAIT, 0),
                step(SCRIPT_FLUSH, 0, 0, 0),
            ]
        };
        let mut scripts: Vec<_> = (0..100).map(script).collect();
        let buffer = player.queues.buffer(200 * ROOM as usize).unwrap();
        buffer.with_memory(|memory| memory.fill(0, 200 * ROOM, 0xee)).unwrap();
        player.play(&buffer, &mut scripts, None).unwrap();
        let mut expected = vec![0xee; 200 * ROOM as usize];
        for read in scripts.iter().flat_map(|script| &script[..2]) {
            let bytes = &file[512 * read.block as usize..][..512 * read.blocks as usize];
            assert_eq!(
                (read.code, read.checksum),
                (sys::NVM_OK, checksum(bytes)),
                "{seed}: {read:?}"
            );
            expected[read.offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        assert!(buffer.with_memory(|it| it.to_vec::<u8>(0, expected.len())).unwrap() == expected);
    }
}

fn what_is_no_part_of_the_file_is_refused(device: &Arc<dyn Device>) {
    let file =
        behind_extents(&drive(device), vec![(0..8, Blocks::At(80)), (8..BLOCKS, Blocks::Gone)]);
    let mut player = Player::new(device, &file, &QueueConfig::default());
    assert_fails(
        player.play_alone(&mut [vec![step(SCRIPT_READ, 4, 5, 0)]]),
        "the end that the file has now",
    );
    player.play_alone(&mut [vec![step(SCRIPT_READ, 4, 4, 0)]]).unwrap();

    let queues = Queues::open(device, &file, &QueueConfig::default()).unwrap();
    let raw_read = Command { opcode: 0x02, ..Command::default() };
    assert_fails(send(&queues, &mut [(raw_read, vec![0; 512])]).1, "a file on one");
    // The last release's kernels compare these whole.
    let buffer = queues.buffer(512).unwrap();
    assert_ne!(queues.inspect(GpuQueues::descriptor).owner, buffer.descriptor().owner);
}
