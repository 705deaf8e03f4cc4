//! 32 lanes and what they do together. Misuse that a GPU would let pass is an error here.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use nvm_gpu::{Result, error, internals::cuda::Grid};
use zerocopy::IntoBytes;

use super::{
    block::Blocks,
    lane::{Collective, Entry, Lane, Pause},
    trace::{self, Event},
};

/// The numbers of the set bits.
pub fn each_lane(mut lanes: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as usize);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

/// A launch, shared by the threads that run it.
pub struct Job {
    pub entry: Entry,
    /// In words, for their alignment.
    pub params: Vec<u64>,
    pub blocks: Blocks,
    pub warps: u32,
    pub is_resident: bool,
    next: AtomicU32,
    /// A thread has failed, which ends the others as it would on a GPU.
    pub failed: AtomicBool,
}

impl Job {
    pub fn new(entry: Entry, grid: Grid, bytes: &[u8]) -> Self {
        let mut params = vec![0u64; bytes.len().div_ceil(8)];
        params.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        let warps = grid.blocks * (grid.block_threads / 32);
        let (next, failed) = Default::default();
        Self {
            entry,
            params,
            blocks: Blocks::new(grid),
            warps,
            is_resident: grid.resident,
            next,
            failed,
        }
    }

    pub fn next_warp(&self) -> Option<u32> {
        self.next
            .fetch_update(Relaxed, Relaxed, |next| (next < self.warps).then_some(next + 1))
            .ok()
    }

    pub fn new_warps(&self, count: usize) -> Result<Vec<Warp>> {
        (0..count).map(|_| Warp::new(self)).collect()
    }
}

/// A lane that is not done is in exactly one of the four sets.
pub struct Warp {
    number: u32,
    lanes: Vec<Lane>,
    pauses: [Pause; 32],
    answers: [u64; 32],
    pub runnable: u32,
    pub sleeping: u32,
    pub converging: u32,
    blocked: u32,
}

impl Warp {
    /// A warp with no threads. It must not outlive `job`.
    pub fn new(job: &Job) -> Result<Self> {
        // SAFETY: whoever launched the kernel vouched for its parameters, and `job` holds them
        // and the blocks.
        let lanes = (0..32)
            .map(|_| unsafe { Lane::new(job.entry, job.params.as_ptr().cast(), &job.blocks) });
        let (lanes, pauses) = (lanes.collect::<Result<_>>()?, [Pause::Done; 32]);
        Ok(Self {
            number: 0,
            lanes,
            pauses,
            answers: [0; 32],
            runnable: 0,
            sleeping: 0,
            converging: 0,
            blocked: 0,
        })
    }

    /// Takes the next warp of the grid if this one has finished. Returns whether it has threads.
    pub fn refill(&mut self, job: &Job) -> Result<bool> {
        if self.runnable | self.sleeping | self.converging != 0 {
            return Ok(true);
        }
        if self.blocked != 0 {
            let lanes = self.blocked;
            return Err(error!(Gpu, "lanes {lanes:#x} wait for others that will never join them"));
        }
        let Some(number) = job.next_warp() else { return Ok(false) };
        self.answers = std::array::from_fn(|lane| u64::from(number) * 32 + lane as u64);
        (self.number, self.runnable) = (number, u32::MAX);
        Ok(true)
    }

    /// Runs one runnable lane to its next pause, and returns that.
    #[inline]
    pub fn run(&mut self, lane: usize) -> Result<Pause> {
        let (pause, bit) = (self.lanes[lane].resume(self.answers[lane]), 1 << lane);
        self.pauses[lane] = pause;
        self.runnable &= !bit;
        match pause {
            Pause::Step => self.runnable |= bit,
            Pause::Sleep(_) => self.sleeping |= bit,
            Pause::ActiveMask(_) => self.converging |= bit,
            Pause::Collective { kind, lanes, .. } => {
                self.blocked |= bit;
                if lanes & bit == 0 {
                    return Err(error!(Gpu, "lane {lane} joined a {kind:?} of lanes {lanes:#x}"));
                }
                if self.blocked & lanes == lanes {
                    self.complete(kind, lanes)?;
                }
            }
            Pause::Trap => return Err(error!(Gpu, "lane {lane} of warp {} trapped", self.number)),
            Pause::Done => {}
        }
        Ok(pause)
    }

    fn complete(&mut self, kind: Collective, lanes: u32) -> Result<()> {
        let (mut values, mut sources, mut votes) = ([0; 32], [0; 32], 0);
        for lane in each_lane(lanes) {
            match self.pauses[lane] {
                // It is in another group for now, and will come to this one later.
                Pause::Collective { lanes: own, .. } if own != lanes => return Ok(()),
                Pause::Collective { kind: own, value, from, .. } if own == kind => {
                    (values[lane], sources[lane]) = (value, from);
                    votes |= (value & 1) << lane;
                }
                other => return Err(error!(Gpu, "lane {lane} is at {other:?} during a {kind:?}")),
            }
        }
        let uniform =
            each_lane(lanes).all(|lane| values[lane] == values[lanes.trailing_zeros() as usize]);
        for lane in each_lane(lanes) {
            self.answers[lane] = match kind {
                Collective::Ballot | Collective::SyncWarp => votes,
                Collective::Match if uniform => lanes.into(),
                Collective::Match => each_lane(lanes)
                    .filter(|&other| values[other] == values[lane])
                    .map(|other| 1 << other)
                    .sum(),
                Collective::Shuffle
                    if lanes.checked_shr(sources[lane]).is_some_and(|bits| bits & 1 == 1) =>
                {
                    values[sources[lane] as usize]
                }
                Collective::Shuffle => {
                    return Err(error!(Gpu, "lane {lane} shuffled from outside its group"));
                }
            };
        }
        if kind == Collective::SyncWarp {
            trace::note(Event::SyncWarp { warp: self.number, lanes });
        }
        self.blocked &= !lanes;
        self.runnable |= lanes;
        Ok(())
    }

    /// Lets `lanes`, which are converging, go on: each with those of them that are at its site.
    pub fn release(&mut self, mut lanes: u32) {
        self.converging &= !lanes;
        self.runnable |= lanes;
        while let Some(first) = each_lane(lanes).next() {
            let same = each_lane(lanes).filter(|&lane| self.pauses[lane] == self.pauses[first]);
            let group: u32 = same.map(|lane| 1 << lane).sum();
            each_lane(group).for_each(|lane| self.answers[lane] = group.into());
            lanes &= !group;
        }
    }

    /// Wakes `lanes`, which are sleeping.
    pub fn wake(&mut self, lanes: u32) {
        self.sleeping &= !lanes;
        self.runnable |= lanes;
    }

    /// The shortest sleep that a lane has asked for, in nanoseconds.
    pub fn shortest_sleep(&self) -> Option<u32> {
        let sleep = |lane: usize| if let Pause::Sleep(time) = self.pauses[lane] { time } else { 0 };
        each_lane(self.sleeping).map(sleep).min()
    }
}
