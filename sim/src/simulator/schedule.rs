//! Which lane runs next: each in turn for speed, or at random from a seed to find races.

use std::{
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::Result;
use parking_lot::Mutex;

use super::{
    lane::{Pause, SEEDED_CLOCK},
    trace::{self, Observer},
    warp::{Job, Warp, each_lane},
};

/// Warps that one thread has under way at once. As on a GPU, the rest wait for one to finish.
pub const RESIDENT_WARPS: usize = 8;
/// A warp that never sleeps or converges still gives way after this many sweeps of its lanes.
const SWEEPS_PER_TURN: usize = 512;
/// Shorter sleeps are only a chance for others to run.
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);

/// Runs a warp until all its lanes wait. Returns how long it would then like to sleep.
fn take_turn(warp: &mut Warp, sweeps: usize) -> Result<Option<Duration>> {
    warp.wake(warp.sleeping);
    for _ in 0..sweeps {
        each_lane(warp.runnable).try_for_each(|lane| warp.run(lane).map(drop))?;
        if warp.runnable == 0 {
            // Whoever was coming has arrived, so groups are as large as they can be.
            warp.release(warp.converging);
            break;
        }
    }
    let sleep = warp.shortest_sleep().filter(|_| warp.runnable == 0);
    Ok(sleep.map(|nanoseconds| Duration::from_nanos(nanoseconds.into())))
}

/// Yields this core, which the controller's thread may be waiting for. Does nothing before
/// `earliest`. Returns the earliest time for the next yield.
///
/// On a busy machine a yield costs a whole time slice. A kernel polls about a thousand more times
/// after its deadline before it reports a timeout, so a yield at every poll would delay the report
/// by seconds. After a yield, warps therefore run for an eighth of the time that it took.
fn yield_from(earliest: Instant) -> Instant {
    let start = Instant::now();
    if start < earliest {
        return earliest;
    }
    thread::yield_now();
    Instant::now() + start.elapsed() / 8
}

/// Runs warps in turn until the grid has none left. Returns when that started and ended.
/// Under an observer the turns are short, so that warps meet at every step of the protocol.
pub fn run(job: &Job, resident: usize, observer: Option<&Observer>) -> Result<(Instant, Instant)> {
    let mut warps = job.new_warps(resident)?;
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(0));
    let mut next_yield = start;
    while !job.failed.load(Relaxed) {
        let mut shortest = None;
        for warp in &mut warps {
            if warp.refill(job)? {
                let sleep = match observer {
                    None => take_turn(warp, SWEEPS_PER_TURN),
                    Some(observer) => trace::observe(observer, job.is_resident, || {
                        take_turn(warp, random.usize(1..12))
                    }),
                };
                let sleep = sleep?.unwrap_or_default();
                shortest = Some(shortest.map_or(sleep, |other: Duration| other.min(sleep)));
            }
        }
        match shortest {
            None => break,
            Some(sleep) if sleep >= SHORTEST_SLEEP => thread::sleep(sleep),
            Some(_) => next_yield = yield_from(next_yield),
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
    pub(super) fn run(&self, job: &Job, resident: usize) -> Result<(Instant, Instant)> {
        let (random, clock) = &mut *self.state.lock();
        let mut warps = job.new_warps(resident)?;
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
            if !warp.refill(job)? {
                warps.swap_remove(index);
                continue;
            }
            if *clock > frozen.2 && random.u32(..256) == 0 {
                frozen = (index, random.u32(..) | random.u32(..), *clock + random.u64(..200_000));
            }
            let still = if index == frozen.0 && *clock <= frozen.2 { frozen.1 } else { 0 };
            if warp.runnable & !still == 0 {
                warp.wake(warp.sleeping);
                warp.release(warp.converging);
            } else if random.u32(..split) == 0 {
                warp.release(warp.converging & random.u32(..));
            } else if random.u32(..64) == 0 {
                warp.wake(warp.sleeping);
            }
            let choices = warp.runnable & !still;
            let Some(lane) =
                each_lane(choices).nth(random.usize(..choices.count_ones().max(1) as usize))
            else {
                continue;
            };
            SEEDED_CLOCK.set(Some(*clock));
            while warp.run(lane)? == Pause::Step && random.u32(..switch) != 0 {}
        }
        Ok((start, Instant::now()))
    }
}
