//! Which lane runs next: each in turn for speed, or at random from a seed to find races.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::{
    lane::{Pause, SEEDED_CLOCK},
    registry::Entry,
    trace::{self, Observer},
    warp::{Warp, members},
};
use crate::{Result, gpu::Grid};

/// Warps that one thread has under way at once. As on a GPU, the rest wait for one to finish.
pub const RESIDENT_WARPS: usize = 8;
/// A warp that never naps or gathers still gives way after this many sweeps of its lanes.
const SWEEPS_PER_TURN: usize = 512;
/// Shorter naps are only a chance for others to run.
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);

/// A launch, shared by the threads that run it.
pub struct Work {
    pub entry: Entry,
    /// In words, for their alignment.
    pub params: Vec<u64>,
    pub warps: u32,
    is_resident: bool,
    next: AtomicU32,
    /// A thread has failed, which ends the others as it would on a GPU.
    pub failed: AtomicBool,
}

impl Work {
    pub fn new(entry: Entry, grid: Grid, bytes: &[u8]) -> Self {
        let mut params = vec![0u64; bytes.len().div_ceil(8)];
        params.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        let warps = grid.blocks * (grid.block_threads / 32);
        let (next, failed) = Default::default();
        Self { entry, params, warps, is_resident: grid.resident, next, failed }
    }

    pub fn next_warp(&self) -> Option<u32> {
        self.next
            .fetch_update(Relaxed, Relaxed, |next| (next < self.warps).then_some(next + 1))
            .ok()
    }

    fn new_warps(&self, count: usize) -> Result<Vec<Warp>> {
        (0..count).map(|_| Warp::new(self)).collect()
    }
}

/// Runs a warp until all its lanes wait. Returns how long it would then like to sleep.
fn take_turn(warp: &mut Warp, sweeps: usize) -> Result<Option<Duration>> {
    warp.wake(warp.napping);
    for _ in 0..sweeps {
        members(warp.runnable).try_for_each(|lane| warp.run(lane).map(drop))?;
        if warp.runnable == 0 {
            // Whoever was coming has arrived, so groups are as large as they can be.
            warp.release(warp.gathering);
            break;
        }
    }
    let nap = warp.shortest_nap().filter(|_| warp.runnable == 0);
    Ok(nap.map(|nanoseconds| Duration::from_nanos(nanoseconds.into())))
}

/// Runs warps in turn until the grid has none left. Returns when that started and ended.
/// Under an observer the turns are short, so that warps meet at every step of the protocol.
pub fn run(
    work: &Work,
    resident: usize,
    observer: Option<&Observer>,
) -> Result<(Instant, Instant)> {
    let mut warps = work.new_warps(resident)?;
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(0));
    while !work.failed.load(Relaxed) {
        let mut shortest = None;
        for warp in &mut warps {
            if warp.refill(work)? {
                let nap = match observer {
                    None => take_turn(warp, SWEEPS_PER_TURN),
                    Some(observer) => trace::observe(observer, work.is_resident, || {
                        take_turn(warp, random.usize(1..12))
                    }),
                };
                let nap = nap?.unwrap_or_default();
                shortest = Some(shortest.map_or(nap, |other: Duration| other.min(nap)));
            }
        }
        match shortest {
            None => break,
            Some(nap) if nap >= SHORTEST_SLEEP => thread::sleep(nap),
            // The controller may be waiting for this core.
            Some(_) => thread::yield_now(),
        }
    }
    Ok((start, Instant::now()))
}

/// A seeded scheduler, with a clock of its own and a controller to step.
pub struct Replay {
    /// The generator and the clock, which go on from one launch to the next.
    state: Mutex<(fastrand::Rng, u64)>,
    controller: Box<dyn Fn(u64) + Send + Sync>,
}

impl Replay {
    /// `controller` is called with the time in nanoseconds, between steps of the lanes.
    pub fn new(seed: u64, controller: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self {
            state: Mutex::new((fastrand::Rng::with_seed(seed), 0)),
            controller: Box::new(controller),
        }
    }

    /// Any lane may be stopped before any access to shared memory, for any time, and any part of
    /// the lanes at a site may go on as a group.
    pub(super) fn run(&self, work: &Work, resident: usize) -> Result<(Instant, Instant)> {
        let (random, clock) = &mut *self.state.lock();
        let mut warps = work.new_warps(resident)?;
        let start = Instant::now();
        // Each launch has a character: how far lanes run, how they group, how keen the drive is.
        let mut one_in = |choices: &[u32]| choices[random.usize(..choices.len())];
        let (switch, split, serve) =
            (one_in(&[1, 2, 8]), one_in(&[8, 256, u32::MAX]), one_in(&[2, 32, 512]));
        // Lanes that stand still while the others race ahead, and until when.
        let mut frozen = (0, 0, 0);
        while !warps.is_empty() {
            *clock += 10;
            if random.u32(..serve) == 0 {
                (self.controller)(*clock);
            }
            let index = random.usize(..warps.len());
            let warp = &mut warps[index];
            if !warp.refill(work)? {
                warps.swap_remove(index);
                continue;
            }
            if *clock > frozen.2 && random.u32(..256) == 0 {
                frozen = (index, random.u32(..) | random.u32(..), *clock + random.u64(..200_000));
            }
            let still = if index == frozen.0 && *clock <= frozen.2 { frozen.1 } else { 0 };
            if warp.runnable & !still == 0 {
                warp.wake(warp.napping);
                warp.release(warp.gathering);
            } else if random.u32(..split) == 0 {
                warp.release(warp.gathering & random.u32(..));
            } else if random.u32(..64) == 0 {
                warp.wake(warp.napping);
            }
            let choices = warp.runnable & !still;
            let Some(lane) =
                members(choices).nth(random.usize(..choices.count_ones().max(1) as usize))
            else {
                continue;
            };
            SEEDED_CLOCK.set(Some(*clock));
            while warp.run(lane)? == Pause::Step && random.u32(..switch) != 0 {}
        }
        Ok((start, Instant::now()))
    }
}
