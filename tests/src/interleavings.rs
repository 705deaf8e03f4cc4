//! The device header under a seeded scheduler, which can stop any lane before any access to shared
//! memory. The controller runs on the same clock, so a failure replays from its seed:
//! `NVM_TEST_SEEDS=17..18 cargo test -p nvm-gpu-tests interleavings`.

use std::{env, ops::Range, sync::Arc, time::Duration};

use nvm_gpu::internals::{
    cuda::Device,
    queue::{
        Ordering, Path, QueueConfig,
        sys::{NVM_OK, NVM_TIMEOUT},
    },
    soft::{EmuConfig, Workers},
    transport::{DriveKind, SoftTransport},
    volume::{Striping, Volume},
};
use nvm_gpu_sim::{Simulator, simulator::Replay};

use crate::{
    rig,
    script::{Player, Scope, Stress, step, sys::*, wait},
};

pub fn seeds(count: u64) -> Range<u64> {
    let Ok(range) = env::var("NVM_TEST_SEEDS") else { return 0..count };
    let (start, end) = range.split_once("..").expect("NVM_TEST_SEEDS is START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

pub fn seeded(seed: u64, keys: &str) -> (Arc<dyn Device>, Volume) {
    seeded_stripe(seed, keys, Striping { members: 1, unit: 4096 })
}

/// With one member it is that drive alone.
pub fn seeded_stripe(seed: u64, keys: &str, striping: Striping) -> (Arc<dyn Device>, Volume) {
    let member = |number: u64| {
        let mut config = EmuConfig::parse(&format!("seed={},{keys}", seed + number)).unwrap();
        (config.shape.writable, config.origin) = (true, striping.origin(number as usize));
        let shape = config.shape.clone();
        let (workers, stepper) = Workers::stepped(config).unwrap();
        let transport = SoftTransport::new(DriveKind::Emu, shape, Box::new(workers));
        (rig::on_transport("emu", transport, &rig::writable()).unwrap(), stepper)
    };
    let (mut drives, steppers): (Vec<_>, Vec<_>) = (0..striping.members).map(member).unzip();
    let drive = match striping.members {
        1 => drives.remove(0),
        _ => Volume::striped(
            drives.iter().map(|one| one.members()[0].clone()).collect(),
            striping.unit,
            None,
        )
        .unwrap(),
    };
    let step = move |now| steppers.iter().for_each(|stepper| stepper.step(now));
    (Simulator::seeded(Replay::new(seed, step)), drive)
}

/// The time is the scheduler's: ten nanoseconds a step.
fn options(path: Path, queues: u32, depth: u32) -> QueueConfig {
    let (path, queues, depth, timeout) =
        (Some(path), Some(queues), Some(depth), Duration::from_millis(200));
    QueueConfig { path, queues, depth, timeout, request_bytes: 16 << 10, ..QueueConfig::default() }
}

fn stress(seed: u64, threads: usize, longest_burst: usize, most_blocks: u32) -> Stress {
    let first_block = (1 << 32) - 40;
    Stress {
        seed,
        threads,
        bursts: 2,
        longest_burst,
        most_blocks,
        in_step: seed.is_multiple_of(3),
        first_block,
    }
}

fn play(stress: Stress, keys: &str, options: &QueueConfig) -> u64 {
    play_on(seeded(stress.seed, &format!("size=64T,{keys}")), stress, options)
}

fn play_on(
    (device, drive): (Arc<dyn Device>, Volume),
    stress: Stress,
    options: &QueueConfig,
) -> u64 {
    let mut model =
        rig::pattern_bytes(stress.first_block << drive.block_shift(), stress.bytes(&drive));
    stress
        .play_at_both_scopes(&mut Player::new(&device, &drive, options), &mut model)
        .ordering_commands
}

/// Beside `either_path`, four seeds in a row give each path at each scope.
fn either_scope(seed: u64) -> Scope {
    Scope::BOTH[seed as usize / 2 % 2]
}

fn either_path(seed: u64) -> Path {
    if seed.is_multiple_of(2) { Path::Direct } else { Path::Staged }
}

#[test]
fn reordered_completions_with_divergent_lanes() {
    for seed in seeds(60) {
        let depth = [5, 31, 32, 100][seed as usize / 2 % 4];
        let options = options(either_path(seed), 1 + seed as u32 / 8 % 2, depth);
        play(stress(seed, 100, 3, 3), "reorder=1,tail=300us@0.02", &options);
    }
}

#[test]
fn tiny_rings() {
    for seed in seeds(60) {
        let entries = [2, 3, 4, 8][seed as usize / 2 % 4];
        play(
            stress(seed, 40, 2, 2),
            &format!("mqes={entries},reorder=1"),
            &options(either_path(seed), 1, 64),
        );
    }
}

#[test]
fn threads_submit_more_than_the_ring_and_the_bounce_pool_hold() {
    for seed in seeds(40) {
        let threads = [1, 2, 35][seed as usize / 2 % 3];
        play(stress(seed, threads, 24, 1), "reorder=1", &options(either_path(seed), 1, 3));
    }
}

#[test]
fn requests_are_split_and_use_lists() {
    for seed in seeds(40) {
        let keys = ["mdts=8K", "mdts=16K", "mdts=16K,block=4K"][seed as usize / 2 % 3];
        let most_blocks = if keys.contains("block") { 12 } else { 90 };
        play(
            stress(seed, 34, 2, most_blocks),
            &format!("{keys},reorder=1"),
            &options(either_path(seed), 1, 7),
        );
    }
}

#[test]
fn more_threads_than_can_run_at_once() {
    for seed in seeds(6) {
        play(stress(seed, 700, 2, 1), "reorder=1", &options(either_path(seed), 3, 20));
    }
}

#[test]
fn blocks_of_several_warps_take_turns_at_few_queues() {
    for seed in seeds(4) {
        let (device, drive) = seeded(seed, "size=64T,mqes=8");
        let stress = Stress { bursts: 3, ..stress(seed, 520, 3, 1) };
        let mut model =
            rig::pattern_bytes(stress.first_block << drive.block_shift(), stress.bytes(&drive));
        let options =
            QueueConfig { timeout: Duration::from_secs(2), ..options(either_path(seed), 1, 7) };
        stress.play(Player::new(&device, &drive, &options).at(Scope::Block(128)), &mut model);
    }
}

#[test]
fn groups_share_doorbells_behind_a_long_backlog() {
    for seed in seeds(4) {
        for path in [Path::Direct, Path::Staged] {
            play(stress(seed, 200, 8, 1), "latency=5ms,reorder=1", &options(path, 1, 600));
        }
    }
}

#[test]
fn the_ordering_read_lands_lazy_data() {
    for seed in seeds(40) {
        let options = QueueConfig {
            ordering: Some(Ordering::Read),
            ..options(Path::Direct, 2, [1, 40][seed as usize % 2])
        };
        assert!(play(stress(seed, 70, 3, 2), "lazy-data=1,reorder=1", &options) > 0);
    }
}

#[test]
fn lanes_regroup_over_the_members_of_a_stripe() {
    for seed in seeds(24) {
        let striping =
            Striping { members: [2, 3, 5][seed as usize / 2 % 3], unit: 4096 << (seed / 6 % 4) };
        let ordered = seed % 8 == 4;
        let options = QueueConfig {
            ordering: ordered.then_some(Ordering::Read),
            ..options(
                either_path(seed),
                1 + seed as u32 / 12 % 2,
                [1, 3, 40][seed as usize % 5 % 3],
            )
        };
        let keys = format!("size=64T,reorder=1,tail=300us@0.02,lazy-data={}", u8::from(ordered));
        let ordering_reads =
            play_on(seeded_stripe(seed, &keys, striping), stress(seed, 40, 3, 50), &options);
        assert_eq!(ordering_reads > 0, ordered);
    }
}

#[test]
fn a_late_waiter_on_a_stripe_reaps_every_member_before_it_gives_up() {
    for seed in seeds(8) {
        let (device, drive) = seeded_stripe(seed, "", Striping { members: 4, unit: 4096 });
        let options = QueueConfig {
            timeout: Duration::from_micros(500),
            ..options(either_path(seed), 1, 60)
        };
        // Each request has a command on every member, and the last one is waited for first.
        let submits = (0..60).map(|n| step(SCRIPT_SUBMIT_READ, n * 40, 32, n * 32 * 512));
        let waits =
            (0..60).rev().map(|n| wait([SCRIPT_WAIT, SCRIPT_POLL][seed as usize / 4 % 2], n));
        let script = submits.chain([step(SCRIPT_IDLE, 0, 0, 2_000_000)]).chain(waits).collect();
        let outcome = Player::new(&device, &drive, &options)
            .at(either_scope(seed))
            .play_alone(&mut [script])
            .unwrap();
        assert_eq!(outcome.member_commands[..5], [60, 60, 60, 60, 0]);
    }
}

#[test]
fn a_slow_command_holds_only_its_own_id() {
    for seed in seeds(20) {
        // Command 1 is the first read, and command 2 never completes. Two ids remain, and the
        // requests of the warp that lost it, and of another, must all go round it.
        let (device, drive) = seeded(seed, "drop=2");
        let options =
            QueueConfig { timeout: Duration::from_millis(30), ..options(either_path(seed), 1, 3) };
        let script = |thread: u64| {
            let submits =
                (0..4).map(|n| step(SCRIPT_SUBMIT_READ, thread, 1, (thread * 4 + n) * 512));
            submits.chain((0..4).map(|n| wait(SCRIPT_WAIT, n))).collect()
        };
        let mut scripts: Vec<Vec<_>> = (0..40).map(script).collect();
        rig::assert_fails(
            Player::new(&device, &drive, &options).at(either_scope(seed)).play_alone(&mut scripts),
            "did not complete within 30ms",
        );
        let codes = || scripts.iter().flat_map(|script| &script[..4]).map(|step| step.code);
        assert_eq!(codes().filter(|&code| code == NVM_OK).count(), 159, "seed {seed}");
        assert_eq!(codes().filter(|&code| code == NVM_TIMEOUT).count(), 1, "seed {seed}");
    }
}

#[test]
fn a_thread_that_comes_late_to_wait_does_not_time_out() {
    for seed in seeds(10) {
        let (device, drive) = seeded(seed, "");
        let options = QueueConfig {
            timeout: Duration::from_micros(500),
            ..options(either_path(seed), 1, 200)
        };
        // It waits for the last first, so 199 completions stand before the one that is overdue.
        let submits = (0..200).map(|n| step(SCRIPT_SUBMIT_READ, n, 1, n * 512));
        let waits =
            (0..200).rev().map(|n| wait([SCRIPT_WAIT, SCRIPT_POLL][seed as usize / 4 % 2], n));
        let script = submits.chain([step(SCRIPT_IDLE, 0, 0, 2_000_000)]).chain(waits).collect();
        assert_eq!(
            Player::new(&device, &drive, &options)
                .at(either_scope(seed))
                .play_alone(&mut [script])
                .unwrap()
                .commands,
            200
        );
    }
}

#[test]
fn a_seed_replays_exactly() {
    let finish_times = |seed| {
        let (device, drive) = seeded(seed, "reorder=1");
        let script =
            |thread| vec![step(SCRIPT_SUBMIT_READ, thread, 1, thread * 512), wait(SCRIPT_WAIT, 0)];
        let mut scripts: Vec<_> = (0..64).map(script).collect();
        Player::new(&device, &drive, &options(Path::Staged, 1, 9))
            .play_alone(&mut scripts)
            .unwrap();
        scripts.iter().map(|script| script[0].completion.finished).collect::<Vec<_>>()
    };
    assert_eq!(finish_times(5), finish_times(5));
    assert_ne!(finish_times(5), finish_times(6));
}
