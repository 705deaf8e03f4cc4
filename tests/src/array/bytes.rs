//! `nvm::pread` and an array's misses, by commands and in place.

use std::{fs, sync::Arc, time::Duration};

use nvm_gpu::{
    ArrayOptions, Drive, OpenOptions, TableOptions,
    internals::{
        cuda::Device,
        engine::ArrayShape,
        queue::{Path, QueueConfig, sys::*},
        wait::Backoff,
    },
    raw::Gpu,
};
use zerocopy::IntoBytes;

use super::{Player, Scripts, sys::*};
use crate::rig;

on_simulator_and_gpu![
    pread_reads_any_range_on_every_path,
    a_range_past_the_end_or_on_a_bad_block_fails_its_thread_and_its_launch,
    what_kernels_read_comes_to_be_read_in_place,
    a_full_cache_is_bypassed_until_pinned_bytes_are_read_again,
];

const BYTES: usize = 5_000_001;

/// Reads random ranges from diverged lanes, and compares them. Returns the launch's commands.
fn read_ranges(player: &mut Player, content: &[u8], seed: u64) -> u64 {
    let (mut scripts, mut random) = (Scripts::new(96), fastrand::Rng::with_seed(seed));
    for thread in (0..96).filter(|thread| thread % 7 != 3).chain(0..40) {
        let items = [1, 2, 130, 1100, 20_000][random.usize(..5)];
        let last = (content.len() - (4 * items - 3)) as u64;
        let offset = [random.u64(..=last), last, (2 << 20) - 9][random.usize(..3)];
        scripts.push(thread, ARRAY_PREAD, offset, &vec![!0; items]);
    }
    let commands = player.play(&mut scripts).unwrap().commands;
    for step in scripts.all() {
        let wanted = &content[step.first as usize..][..4 * step.count as usize - 3];
        let framed = [&[0xff], wanted, &[0xff; 2]].concat();
        assert!(step.status == NVM_OK && scripts.items(step).as_bytes() == framed, "{step:?}");
    }
    commands
}

fn pread_reads_any_range_on_every_path(device: &Arc<dyn Device>) {
    let shape = ArrayShape { cache_bytes: 1 << 20, ..ArrayShape::default() };
    let content = rig::pattern_bytes(0, 6 << 20);
    for (names, path) in [
        (&["emu:size=6M,reorder=1"][..], Path::Staged),
        (&["emu:size=6M,block=64K"], Path::Staged),
        (&["emu-gpu:size=6M"], Path::Direct),
        (&["emu-gpu:size=3M,block=4K"; 2], Path::Direct),
    ] {
        let volume = match names {
            [one] => rig::open_for(device, one),
            _ => rig::stripe_for(device, names, 8192),
        };
        let config = QueueConfig {
            path: Some(path),
            threads: 96,
            has_pread: true,
            ..QueueConfig::default()
        };
        read_ranges(&mut Player::new(device, &volume, &config, &shape), &content, 1);
    }
}

fn player(device: &Arc<dyn Device>, drive: &Drive) -> Player {
    Player::on(device, rig::queues(drive, device), &ArrayOptions::new(1 << 16))
}

fn a_range_past_the_end_or_on_a_bad_block_fails_its_thread_and_its_launch(
    device: &Arc<dyn Device>,
) {
    let file = rig::file_with(&[1; 1001]);
    for (name, offset, code, words) in [
        (file.path(), 997, NVM_BAD_RANGE, "was refused"),
        (file.path(), u64::MAX - 1, NVM_BAD_RANGE, "was refused"),
        ("emu:error-lba=9".as_ref(), 9 * 512, NVM_DRIVE_ERROR, "read at block 9 of emu failed"),
    ] {
        let (mut player, mut scripts) =
            (player(device, &Drive::open(name).unwrap()), Scripts::new(2));
        scripts.push(0, ARRAY_PREAD, offset, &[0; 2]);
        scripts.push(1, ARRAY_PREAD, 996, &[0; 2]);
        rig::assert_fails(player.play(&mut scripts), words);
        assert_eq!(Vec::from_iter(scripts.all().map(|step| step.status & 0xff)), [code, NVM_OK]);
    }
}

fn what_kernels_read_comes_to_be_read_in_place(device: &Arc<dyn Device>) {
    let content = rig::random_bytes(1, BYTES);
    let file = rig::closed_file_with(&content);
    let mut unpinned = player(device, &Drive::open(&file).unwrap());
    assert!((0..2).all(|seed| read_ranges(&mut unpinned, &content, seed) > 0));

    let mut player = player(device, &OpenOptions::new().pin(1 << 30).open(&file).unwrap());
    assert!(read_ranges(&mut player, &content, 0) > 0);
    assert!(Backoff::SLEEP.until(Duration::from_secs(20), || read_ranges(
        &mut player,
        &content,
        1
    ) == 0));
    let mut scripts = Scripts::new(64);
    for thread in 0..64 {
        let item = (BYTES as u64 / 4 - 1) * thread as u64 / 63;
        scripts.push(thread, ARRAY_PREFETCH, item / 2, &[0]);
        scripts.push(thread, ARRAY_GET, item, &[0]);
    }
    assert_eq!(player.play(&mut scripts).unwrap().commands, 0);
    for step in scripts.all().filter(|step| step.call == ARRAY_GET) {
        assert_eq!(scripts.items(step).as_bytes(), &content[4 * step.first as usize..][..4]);
    }

    let content = rig::random_bytes(2, BYTES);
    fs::write(&file, &content).unwrap();
    player.close().unwrap();
    player.array = player.queues.array(&ArrayOptions::new(1 << 16)).unwrap();
    assert!(read_ranges(&mut player, &content, 2) > 0);
}

/// One warp prefetches each of these ranges of items and takes it with `for_each`, and then they are
/// compared. Returns the hits and the evictions that this adds.
fn take_ranges(player: &mut Player, content: &[u8], ranges: &[(u64, usize)]) -> (u64, u64) {
    let (before, mut scripts) = (player.counts(), Scripts::new(32));
    for &(first, count) in ranges {
        let items = vec![0; count];
        scripts.push(0, ARRAY_PREFETCH, first, &items);
        scripts.steps[1..].iter_mut().for_each(|steps| steps.push(Default::default()));
        let step = scripts.push(0, ARRAY_FOR_EACH, first, &items);
        scripts.steps[1..].iter_mut().for_each(|steps| steps.push(step));
    }
    assert_eq!(player.play(&mut scripts).unwrap().commands, 0);
    for step in scripts.steps[0].iter().filter(|step| step.call == ARRAY_FOR_EACH) {
        let wanted = &content[4 * step.first as usize..][..4 * step.count as usize];
        assert!(step.status == NVM_OK && scripts.items(step).as_bytes() == wanted, "{step:?}");
    }
    let after = player.counts();
    (after.hits - before.hits, after.evictions - before.evictions)
}

fn a_full_cache_is_bypassed_until_pinned_bytes_are_read_again(device: &Arc<dyn Device>) {
    let content = rig::random_bytes(1, 400_012);
    let file = rig::closed_file_with(&content);
    let drive = OpenOptions::new().pin(1 << 30).open(&file).unwrap();
    let whole = TableOptions::new(1).open(&drive).unwrap();
    whole.warm(Some(&Gpu::from_device(device.clone()))).unwrap();
    let options = ArrayOptions::new(1 << 16).offset(5004).clone();
    let (mut player, content) =
        (Player::on(device, rig::queues(&drive, device), &options), &content[5004..]);
    // The first ranges fill the cache. The others follow each other to the end of the file.
    let items = content.len() as u64 / 4;
    let ranges = (0..items).step_by(777).map(|first| (first, 777.min(items - first) as usize));
    assert_eq!(take_ranges(&mut player, content, &Vec::from_iter(ranges)).1, 0);
    let hot = [(50_001, 3000)];
    assert!((0..20).any(|_| take_ranges(&mut player, content, &hot) == (3, 0)));
    assert!(player.counts().evictions >= 3);
}
