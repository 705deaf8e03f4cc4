//! 32 lanes and what they do together. Misuse that a GPU would let pass is an error here.

use super::{
    lane::{Collective, Lane, Pause},
    schedule::Work,
    trace::{self, Event},
};
use crate::{Result, error};

/// The numbers of the set bits.
pub fn members(mut lanes: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros() as usize);
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

/// A lane that is not done is in exactly one of the four sets.
pub struct Warp {
    number: u32,
    lanes: Vec<Lane>,
    pauses: [Pause; 32],
    answers: [u64; 32],
    pub runnable: u32,
    pub napping: u32,
    pub gathering: u32,
    blocked: u32,
}

impl Warp {
    /// A warp with no threads. It must not outlive `work`.
    pub fn new(work: &Work) -> Result<Self> {
        // SAFETY: whoever launched the kernel vouched for its parameters, and `work` holds them.
        let lanes = (0..32).map(|_| unsafe { Lane::new(work.entry, work.params.as_ptr().cast()) });
        let (lanes, pauses) = (lanes.collect::<Result<_>>()?, [Pause::Done; 32]);
        Ok(Self {
            number: 0,
            lanes,
            pauses,
            answers: [0; 32],
            runnable: 0,
            napping: 0,
            gathering: 0,
            blocked: 0,
        })
    }

    /// Takes the next warp of the grid if this one has finished. Returns whether it has threads.
    pub fn refill(&mut self, work: &Work) -> Result<bool> {
        if self.runnable | self.napping | self.gathering != 0 {
            return Ok(true);
        }
        if self.blocked != 0 {
            let lanes = self.blocked;
            return Err(error!(Gpu, "lanes {lanes:#x} wait for others that will never join them"));
        }
        let Some(number) = work.next_warp() else { return Ok(false) };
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
            Pause::Nap(_) => self.napping |= bit,
            Pause::Gather(_) => self.gathering |= bit,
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
        for lane in members(lanes) {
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
            members(lanes).all(|lane| values[lane] == values[lanes.trailing_zeros() as usize]);
        for lane in members(lanes) {
            self.answers[lane] = match kind {
                Collective::Ballot | Collective::Meet => votes,
                Collective::Match if uniform => lanes.into(),
                Collective::Match => members(lanes)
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
        if kind == Collective::Meet {
            trace::note(Event::Meet { warp: self.number, lanes });
        }
        self.blocked &= !lanes;
        self.runnable |= lanes;
        Ok(())
    }

    /// Lets `lanes`, which are gathering, go on: each with those of them that are at its site.
    pub fn release(&mut self, mut lanes: u32) {
        self.gathering &= !lanes;
        self.runnable |= lanes;
        while let Some(first) = members(lanes).next() {
            let same = members(lanes).filter(|&lane| self.pauses[lane] == self.pauses[first]);
            let group: u32 = same.map(|lane| 1 << lane).sum();
            members(group).for_each(|lane| self.answers[lane] = group.into());
            lanes &= !group;
        }
    }

    /// Wakes `lanes`, which are napping.
    pub fn wake(&mut self, lanes: u32) {
        self.napping &= !lanes;
        self.runnable |= lanes;
    }

    /// The shortest nap that a lane has asked for, in nanoseconds.
    pub fn shortest_nap(&self) -> Option<u32> {
        let nap = |lane: usize| if let Pause::Nap(time) = self.pauses[lane] { time } else { 0 };
        members(self.napping).map(nap).min()
    }
}
