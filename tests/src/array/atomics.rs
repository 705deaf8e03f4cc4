//! `atomic_add`: no addition is lost or made twice, however often its line is evicted.

use std::{collections::BTreeMap, sync::Arc};

use nvm_gpu::internals::{
    cuda::Device,
    engine::ArrayShape,
    queue::{QueueConfig, sys::*},
    volume::Volume,
};

use super::{Player, Scripts, sys::*};
use crate::{
    interleavings::{seeded, seeds},
    races::{self, Without},
    rig,
};

on_simulator_and_gpu![every_thread_gets_another_count, a_failed_addition_changes_nothing];

/// The items of a line.
const LINE: u64 = 128;
/// Three times what the cache holds.
const LINES: u64 = 24;

fn player(device: &Arc<dyn Device>, drive: &Volume, writable: bool) -> Player {
    let shape =
        ArrayShape { cache_bytes: 4096, line_bytes: Some(512), writable, ..Default::default() };
    let options = QueueConfig { timeout: 10 * rig::TIMEOUT, ..QueueConfig::default() };
    Player::new(device, drive, &options, &shape)
}

/// Each line starts with a double and then an integer, to which threads add 1 at random.
fn count(mut player: Player, threads: usize, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut zeros = Scripts::new(LINES as usize);
    (0..LINES).for_each(|line| _ = zeros.push(line as usize, ARRAY_WRITE, line * LINE, &[0; 3]));
    player.play(&mut zeros).unwrap();

    let mut additions = Scripts::new(threads);
    for thread in (0..threads).cycle().take(3 * threads) {
        let start = random.u64(..LINES) * LINE;
        let (call, first) =
            [(ARRAY_ADD_DOUBLE, start / 2), (ARRAY_ADD, start + 2)][random.usize(..2)];
        additions.push(thread, call, first, &[1]);
    }
    player.play(&mut additions).unwrap();
    assert!(player.counts().write_backs > LINES);
    let mut seen = BTreeMap::<_, Vec<_>>::new();
    for step in additions.all() {
        seen.entry((step.call, step.first)).or_default().push(additions.items(step)[0]);
    }
    for (counter, olds) in &mut seen {
        olds.sort_unstable();
        assert!(
            olds.iter().copied().eq(0..olds.len() as u32),
            "seed {seed}, {counter:?}: {olds:?}"
        );
    }

    let mut totals = Scripts::new(LINES as usize);
    (0..LINES).for_each(|line| _ = totals.push(line as usize, ARRAY_READ, line * LINE, &[0; 3]));
    player.play(&mut totals).unwrap();
    player.close().unwrap();
    for step in totals.all() {
        let added = |counter| seen.get(&counter).map_or(0, Vec::len) as u32;
        let double = f64::from(added((ARRAY_ADD_DOUBLE, step.first / 2))).to_bits();
        let wanted = [double as u32, (double >> 32) as u32, added((ARRAY_ADD, step.first + 2))];
        assert_eq!(totals.items(step), wanted, "seed {seed}");
    }
}

fn every_thread_gets_another_count(device: &Arc<dyn Device>) {
    let threads = if device.info().is_simulator() { 256 } else { 8192 };
    for name in ["emu", "emu-gpu"] {
        count(player(device, &rig::open_for(device, name), true), threads, 1);
        if !device.info().is_simulator() {
            count(player(device, &rig::open_for(device, name), true).spilling(), threads, 2);
        }
    }
}

#[test]
fn so_it_does_in_any_interleaving() {
    for seed in seeds(4) {
        let (device, drive) = seeded(seed, "reorder=1");
        count(player(&device, &drive, true), 64, seed);
    }
}

#[test]
fn additions_do_not_race_with_write_backs() {
    let play = |device| count(player(&device, &rig::open_for(&device, "emu-gpu"), true), 96, 1);
    assert_eq!(races::watch(1, Without::Nothing, play), None);
}

fn a_failed_addition_changes_nothing(device: &Arc<dyn Device>) {
    for (writable, first, code) in [
        (false, 0, NVM_READ_ONLY),
        (true, 1 << 18, NVM_BAD_RANGE),
        (true, 9 * LINE, NVM_DRIVE_ERROR),
    ] {
        let drive = rig::open_for(device, "emu:size=1M,error-lba=9");
        let (mut player, mut scripts) = (player(device, &drive, writable), Scripts::new(1));
        let step = scripts.push(0, ARRAY_ADD, first, &[7]);
        assert!(player.play(&mut scripts).is_err());
        assert_eq!((scripts.steps[0][0].status & 0xff, scripts.items(&step)), (code, &[7][..]));
        player.flush().unwrap();
        assert_eq!(player.counts().write_backs, 0);
    }
}
