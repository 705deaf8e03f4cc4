//! Seeded mixes of every call, with a tiny cache and a faulty drive, against a plain model.
//!
//! In each launch a run of items is one thread's, or is read by all, so every result is known. Runs
//! ignore lines, so threads still share those.

use std::{ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use nvm_gpu::internals::{
    cuda::Device,
    engine::ArrayShape,
    queue::{Path, QueueConfig, sys::*},
    volume::Volume,
};
use zerocopy::{FromBytes, IntoBytes};

use super::{Player, Scripts, sys::*};
use crate::{
    interleavings::{seeded, seeds},
    races::{self, Without},
    rig,
};

on_simulator_and_gpu![
    every_call_agrees_with_the_model,
    so_it_does_on_a_stripe,
    a_drive_that_stops_loses_no_write
];

/// The array starts inside a block, and inside a line.
const OFFSET: u64 = 5 * 512 + 36;

#[derive(Clone, Copy, Debug)]
struct Stress {
    seed: u64,
    threads: usize,
    steps: usize,
    line: u64,
    slots: u64,
    /// The array's length, in lines.
    lines: u64,
    /// Whether the drive may stop. Writes are then of one item, which is written or not.
    stops: bool,
    /// Whether the kernel has too few registers.
    spills: bool,
}

struct Model {
    items: Vec<u32>,
    /// The items of the line that has the bad block.
    bad: Range<u64>,
    /// Whether that line is dirty, and so cached for good.
    stuck: bool,
}

impl Model {
    /// Checks a step, and applies it. Returns whether it failed.
    fn follow(&mut self, step: &array_step, items: &[u32], stress: &Stress) -> bool {
        let code = step.status & 0xff;
        if stress.stops && code >= NVM_TIMEOUT && step.status != !0 {
            return true;
        }
        let first = step.first * if step.call == ARRAY_GET_TRIPLE { 3 } else { 1 };
        let end = first + u64::from(step.count);
        let fails = match step.call {
            ARRAY_FLUSH => self.stuck,
            ARRAY_PREFETCH => false,
            _ => !self.stuck && first.max(self.bad.start) < end.min(self.bad.end),
        };
        assert_eq!(code, if fails { NVM_DRIVE_ERROR } else { NVM_OK }, "{step:?} of {stress:?}");
        // A failure ends a call at the bad line.
        let done =
            if fails { self.bad.start.saturating_sub(first).min(end - first) } else { end - first };
        let (done, rest) = items.split_at(done as usize);
        match step.call {
            ARRAY_FLUSH | ARRAY_PREFETCH => {}
            ARRAY_SET | ARRAY_WRITE => {
                self.items[first as usize..][..done.len()].copy_from_slice(done)
            }
            ARRAY_GET_TRIPLE if fails => assert_eq!(items, [0; 3]),
            _ => assert!(
                *done == self.items[first as usize..][..done.len()]
                    && rest.iter().all(|&item| item == 0),
                "{step:?} of {stress:?}"
            ),
        }
        fails
    }
}

impl Stress {
    fn new(seed: u64, threads: usize, steps: usize) -> Self {
        let slots = [8, 16, 24][seed as usize % 3];
        Self { seed, threads, steps, line: 512, slots, lines: 60, stops: false, spills: false }
    }

    fn line_items(&self) -> u64 {
        self.line / 4
    }

    /// The drive's keys. One block of a line in the middle fails.
    fn keys(&self) -> String {
        format!("size=256M,reorder=1,error-lba={}", self.lines / 2 * self.line / 512)
    }

    fn part(&self, random: &mut Rng, run: &Range<u64>) -> (u64, usize) {
        let first = if random.u8(..4) == 0 { run.start } else { random.u64(run.clone()) };
        let count = if random.bool() { run.end - first } else { random.u64(..=run.end - first) };
        (first, count as usize)
    }

    fn scripts(&self, random: &mut Rng, model: &Model) -> Scripts {
        let mut scripts = Scripts::new(self.threads);
        let (threads, size) = (scripts.steps.len(), model.items.len() as u64);
        let (mut shared, mut own, mut start) = (Vec::new(), vec![Vec::new(); threads], 0);
        while start < size {
            let most = if random.u8(..12) == 0 { 3 * self.line_items() } else { 12 };
            let run = start..size.min(start + random.u64(1..=most));
            start = run.end;
            if shared.is_empty() || random.u8(..3) == 0 {
                &mut shared
            } else {
                &mut own[random.usize(..threads)]
            }
            .push(run);
        }
        for warp in (0..threads).step_by(32).flat_map(|warp| [warp].repeat(self.steps)) {
            if random.u8(..6) == 0 {
                let longest = (0..8).map(|_| &shared[random.usize(..shared.len())]);
                let run = longest.max_by_key(|run| run.end - run.start).unwrap();
                let (first, count) = self.part(random, run);
                let step = scripts.push(warp, ARRAY_FOR_EACH, first, &vec![0; count]);
                scripts.steps[warp + 1..warp + 32].iter_mut().for_each(|script| script.push(step));
                continue;
            }
            // The lanes of a warp make one call, or each its own.
            let common = random.bool().then(|| random.u8(..12));
            for (thread, own) in (warp..warp + 32).zip(&own[warp..]) {
                let choice = common.unwrap_or_else(|| random.u8(..12));
                let is_own = !own.is_empty() && (choice < 5 || random.bool());
                let runs = if is_own { own } else { &shared };
                let run = &runs[random.usize(..runs.len())];
                let (first, count) = self.part(random, run);
                let fresh: Vec<_> = (0..count.max(1)).map(|_| random.u32(..)).collect();
                let covers_bad = first <= model.bad.start && model.bad.end <= first + count as u64;
                let triple = first.div_ceil(3);
                match choice {
                    0..3 if is_own && !self.stops && !covers_bad => {
                        scripts.push(thread, ARRAY_WRITE, first, &fresh[..count])
                    }
                    0..5 if is_own => scripts.push(thread, ARRAY_SET, first, &fresh[..1]),
                    5 | 6 => scripts.push(thread, ARRAY_READ, first, &vec![0; count]),
                    7 | 8 => {
                        let count = random.usize(..2 * self.line_items() as usize).min(300);
                        scripts.push(
                            thread,
                            ARRAY_PREFETCH,
                            random.u64(..size + 50),
                            &vec![0; count],
                        )
                    }
                    9 if random.usize(..threads) < 16 => scripts.push(thread, ARRAY_FLUSH, 0, &[]),
                    10 if 3 * triple + 3 <= run.end => {
                        scripts.push(thread, ARRAY_GET_TRIPLE, triple, &[0; 3])
                    }
                    _ => scripts.push(thread, ARRAY_GET, first, &[0]),
                };
            }
        }
        scripts
    }

    /// Plays three launches, the last with a line that cannot be written back. Then the drive must
    /// hold the model, but for that line. Returns how many steps the drive's stopping ended.
    fn play(&self, device: &Arc<dyn Device>, drive: &Volume, options: &QueueConfig) -> usize {
        let bytes = self.lines * self.line - OFFSET - 20;
        let shape = ArrayShape {
            offset: OFFSET,
            bytes: Some(bytes),
            cache_bytes: self.slots * self.line,
            line_bytes: Some(self.line),
            writable: true,
        };
        let mut image = rig::pattern_bytes(0, ((self.lines + 1) * self.line) as usize);
        let window = OFFSET as usize..(OFFSET + bytes) as usize;
        let items = image[window.clone()].chunks(4).map(|item| u32::read_from_bytes(item).unwrap());
        let bad = (self.lines / 2 * self.line - OFFSET) / 4;
        let mut model =
            Model { items: items.collect(), bad: bad..bad + self.line_items(), stuck: false };
        let (mut player, mut random) =
            (Player::new(device, drive, options, &shape), Rng::with_seed(self.seed));
        if self.spills {
            player = player.spilling();
        }
        let mut stopped = 0;
        for launch in 0..3 {
            if launch == 2 {
                let (mut scripts, line) = (Scripts::new(1), vec![7; self.line_items() as usize]);
                let step = scripts.push(0, ARRAY_WRITE, bad, &line);
                player.play(&mut scripts).unwrap();
                model.stuck = true;
                model.follow(
                    &array_step { status: scripts.steps[0][0].status, ..step },
                    &line,
                    self,
                );
            }
            let mut scripts = self.scripts(&mut random, &model);
            let result = player.play(&mut scripts);
            let failed = scripts.all().filter(|step| model.follow(step, scripts.items(step), self));
            // A prefetch or an eviction may fail too, with no step the wiser.
            assert!(failed.count() == 0 || result.is_err(), "{self:?}");
            assert!(
                result
                    .as_ref()
                    .err()
                    .is_none_or(|error| self.stops || error.nvme_status().is_some()),
                "{result:?}"
            );
            stopped += scripts.all().filter(|step| step.status & 0xff >= NVM_TIMEOUT).count();
            // A write-back that the stop cut short fails one flush.
            if launch == 1
                && let Err(error) = player.flush()
            {
                assert!(self.stops && error.message().contains("since its last flush"), "{error}");
                player.flush().unwrap();
            }
        }
        let counts = player.counts();
        assert!(counts.evictions > 0 && counts.write_backs > 0 && counts.hits > 0, "{counts:?}");
        rig::assert_fails(player.flush(), "write at block");
        rig::assert_fails(player.close(), "closed with 1 dirty line, which is lost");

        image[window].copy_from_slice(model.items.as_bytes());
        let bad = self.lines / 2 * self.line;
        for part in [0..bad, bad + self.line..image.len() as u64] {
            let wanted = &image[part.start as usize..part.end as usize];
            assert!(stored(&mut player, drive, part.clone()) == wanted, "{part:?} of {self:?}");
        }
        stopped
    }
}

/// What the drive holds in these blocks' bytes.
fn stored(player: &mut Player, drive: &Volume, part: Range<u64>) -> Vec<u8> {
    let bytes = part.end - part.start;
    if !player.device.info().simulated_time {
        return rig::read(drive, part.start / 512, bytes / 512).unwrap();
    }
    // A seeded run's controller works only while a kernel does.
    let (offset, line_bytes) = (part.start, Some(512));
    let shape = ArrayShape { offset, cache_bytes: 4096, line_bytes, ..ArrayShape::default() };
    player.array = player.queues.array(&shape.into()).unwrap();
    let mut scripts = Scripts::new(1);
    let step = scripts.push(0, ARRAY_READ, 0, &vec![0; bytes as usize / 4]);
    player.play(&mut scripts).unwrap();
    player.close().unwrap();
    scripts.items(&step).as_bytes().to_vec()
}

fn options(seed: u64, timeout: Duration) -> QueueConfig {
    let path = Some(if seed.is_multiple_of(2) { Path::Direct } else { Path::Staged });
    let (queues, depth) = (Some(2), Some([3, 40][seed as usize / 2 % 2]));
    QueueConfig { path, queues, depth, timeout, ..QueueConfig::default() }
}

/// Only `emu-gpu` can write a GPU's memory.
fn emu(seed: u64) -> &'static str {
    if seed.is_multiple_of(2) { "emu-gpu" } else { "emu" }
}

fn every_call_agrees_with_the_model(device: &Arc<dyn Device>) {
    // Threads, their steps, the size of a line, slots, lines. The fifth shape's kernel spills.
    let shapes: &[_] = match device.info().is_simulator() {
        true => &[(96, 6, 512, 8, 60), (300, 3, 2048, 16, 40), (64, 6, 65536, 8, 12)],
        false => &[
            (1024, 8, 512, 8, 200),
            (8192, 6, 4096, 64, 400),
            (65536, 6, 1024, 2048, 16384),
            (512, 6, 65536, 8, 24),
            (4096, 6, 1024, 64, 400),
        ],
    };
    for seed in seeds(2 * shapes.len() as u64) {
        let shape = seed as usize / 2 % shapes.len();
        let ((threads, steps, line, slots, lines), spills) = (shapes[shape], shape == 4);
        let stress = Stress { seed, threads, steps, line, slots, lines, stops: false, spills };
        let drive = rig::open_for(device, &format!("{}:{}", emu(seed), stress.keys()));
        let mut options = options(seed, rig::TIMEOUT);
        if threads > 1024 {
            (options.queues, options.depth) = (None, None);
        }
        let start = std::time::Instant::now();
        stress.play(device, &drive, &options);
        println!("{stress:?} in {:.1?}", start.elapsed());
    }
}

/// Its units are longer than a line, or shorter, so that each line is on both members.
fn so_it_does_on_a_stripe(device: &Arc<dyn Device>) {
    let threads = if device.info().is_simulator() { 64 } else { 2048 };
    for seed in seeds(4) {
        let (line, lines) = [(1024, 64), (8192, 24)][seed as usize / 2 % 2];
        let stress = Stress { line, lines, slots: 8, ..Stress::new(seed, threads, 5) };
        // The bad line starts a row of units, so the first member has half as much before it.
        let faulty = format!("{}:size=128M,error-lba={}", emu(seed), lines / 4 * line / 512);
        let drive = rig::stripe_for(device, &[faulty, format!("{}:reorder=1", emu(seed))], 4096);
        stress.play(device, &drive, &options(seed, rig::TIMEOUT));
    }
}

fn a_drive_that_stops_loses_no_write(device: &Arc<dyn Device>) {
    let threads = if device.info().is_simulator() { 96 } else { 2048 };
    for (seed, fault) in (0..).zip(["stray=60", "stray=90", "drop=70", "late=50@3s"]) {
        let stress = Stress { stops: true, ..Stress::new(seed, threads, 6) };
        let drive = rig::open_for(device, &format!("{}:{},{fault}", emu(seed), stress.keys()));
        let timeout =
            if fault.starts_with("stray") { rig::TIMEOUT } else { Duration::from_secs(1) };
        assert!(stress.play(device, &drive, &options(seed, timeout)) > 0, "{fault}");
    }
}

#[test]
fn any_interleaving_agrees_with_the_model() {
    let (mut stops, mut felt) = (0, 0);
    for seed in seeds(24) {
        let stress = Stress { lines: 36, stops: seed % 8 >= 6, ..Stress::new(seed, 64, 4) };
        let fault = if stress.stops { format!(",stray={}", 10 + seed % 30) } else { String::new() };
        let (device, drive) = seeded(seed, &(stress.keys() + &fault));
        let stopped = stress.play(&device, &drive, &options(seed, Duration::from_millis(200)));
        assert!(stress.stops || stopped == 0, "{stress:?}");
        (stops, felt) = (stops + u32::from(stress.stops), felt + u32::from(stopped > 0));
    }
    // Now and then a stop comes when no step needs the drive any more.
    assert!(felt >= stops / 2, "{felt} of {stops}");
}

fn first_race(seed: u64, without: Without) -> Option<String> {
    races::watch(1, without, |device| {
        let stress = Stress { lines: 30, ..Stress::new(seed, 96, 4) };
        let drive = rig::open_for(&device, &format!("emu-gpu:{}", stress.keys()));
        stress.play(&device, &drive, &options(seed, 10 * rig::TIMEOUT));
    })
}

#[test]
fn the_cache_has_no_race() {
    for seed in seeds(3) {
        assert_eq!(first_race(seed, Without::Nothing), None, "seed {seed}");
    }
}
