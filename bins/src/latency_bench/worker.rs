//! One queue's thread: its loops, and the clock around each command.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Result, error,
    internals::{
        spec::io,
        volume::{Pipeline, Volume},
    },
};

use super::{
    barrier::Barrier,
    data::{Data, Scratch},
    plan::{Buffers, Mode, Plan},
    samples::{Samples, Work},
    sequence::{Chunk, Sequence},
};
use crate::report::{Latencies, Rw};

/// How often commands are looked at for being overdue while others complete.
const WATCH_EVERY: Duration = Duration::from_millis(100);
/// The most commands in a sample of a run that never pauses.
const LONGEST_SAMPLE: u64 = 4096;

/// What all workers share while they read, or while they write.
pub struct Phase<'a> {
    pub drive: &'a Volume,
    pub plan: &'a Plan,
    pub data: &'a Data<'a>,
    pub rw: Rw,
    /// How many commands each queue issued in the writes before, if there were any.
    pub written: Option<&'a [u64]>,
}

/// What an id is doing.
#[derive(Clone, Copy)]
struct Flight {
    chunk: Chunk,
    offset: u64,
    /// When it was due, if there is a rate. Its latency counts from here.
    due: Option<Instant>,
    /// When it was rung, while it is in flight.
    rung: Option<Instant>,
}

/// When a stretch of commands ends: after `most`, or at `until` once it has had `least`.
#[derive(Clone, Copy)]
struct Limit {
    least: u64,
    most: u64,
    until: Option<Instant>,
}

impl Limit {
    fn allows(&self, issued: u64, now: Instant) -> bool {
        issued < self.most && (issued < self.least || self.until.is_none_or(|until| now < until))
    }
}

/// What a thread measured.
pub struct Outcome {
    pub samples: Samples,
    pub latencies: Latencies,
    pub work: Work,
    pub member_commands: Vec<u64>,
    /// Counting the warm-up.
    pub issued: u64,
    pub ended: Instant,
}

pub struct Worker<'a> {
    phase: &'a Phase<'a>,
    barrier: &'a Barrier,
    index: usize,
    pipeline: Pipeline<'a>,
    sequence: Sequence<'a>,
    flights: Vec<Flight>,
    /// Ids that were submitted and not rung, and ids that were reaped and not checked.
    fresh: Vec<u16>,
    reaped: Vec<u16>,
    scratch: Scratch,
    next_watch: Instant,
    /// The command that the last check found overdue.
    suspect: Option<(usize, Instant)>,
    completed: &'a AtomicU64,
    outcome: Outcome,
}

impl<'a> Worker<'a> {
    pub fn new(
        phase: &'a Phase<'a>,
        barrier: &'a Barrier,
        index: usize,
        pipeline: Pipeline<'a>,
        completed: &'a AtomicU64,
    ) -> Self {
        let (plan, now) = (phase.plan, Instant::now());
        let (queue, depth) = (&plan.queues[index], plan.queues[index].depth as usize);
        Self {
            phase,
            barrier,
            index,
            pipeline,
            sequence: Sequence::new(
                queue,
                plan.order,
                plan.seed,
                phase.written.map(|written| written[index]),
            ),
            flights: vec![
                Flight { chunk: Chunk::default(), offset: 0, due: None, rung: None };
                depth
            ],
            fresh: Vec::with_capacity(depth),
            reaped: Vec::with_capacity(depth),
            scratch: Scratch::default(),
            next_watch: now,
            suspect: None,
            completed,
            outcome: Self::nothing(phase, index),
        }
    }

    fn nothing(phase: &Phase<'_>, index: usize) -> Outcome {
        let samples = Samples::new(Some(phase.plan.queues[index].id), phase.plan.keeps_rows);
        Outcome {
            samples,
            latencies: Latencies::default(),
            work: Work::default(),
            member_commands: Vec::new(),
            issued: 0,
            ended: Instant::now(),
        }
    }

    /// The other threads learn of a failure at once, before this one waits for its own commands.
    pub fn run(mut self) -> Option<Outcome> {
        match self.measure() {
            Ok(()) => Some(Outcome {
                member_commands: self.pipeline.member_commands[..self.phase.drive.members().len()]
                    .into(),
                issued: self.sequence.issued,
                ended: Instant::now(),
                ..self.outcome
            }),
            Err(error) => {
                self.barrier.fail(error);
                None
            }
        }
    }

    fn measure(&mut self) -> Result<()> {
        let (plan, writes) = (self.phase.plan, self.phase.rw == Rw::Write);
        let list = plan.queues[self.index].commands;
        if !plan.warmup.is_zero() {
            let until = Instant::now() + plan.warmup;
            let most = if plan.is_continuous() { u64::MAX } else { list };
            self.stretch(Limit { least: 0, most, until: Some(until) })?;
            while !plan.is_continuous() && Instant::now() < until {
                self.stretch(Limit { least: 0, most, until: Some(until) })?;
            }
            self.outcome = Self::nothing(self.phase, self.index);
            self.pipeline.member_commands.fill(0);
            self.completed.store(0, Ordering::Relaxed);
        }
        self.barrier.wait(Work::default(), true)?;
        let until = plan
            .duration
            .zip(self.barrier.started.get())
            .map(|(duration, start)| *start + duration);
        // Whatever the time, a whole range is filled, and all that was written is verified.
        let complete = matches!(plan.buffers, Buffers::Whole(_))
            || plan.verify && self.phase.written.is_some();
        let least = if complete { self.sequence.period } else { 1 };
        let most = if until.is_some() { u64::MAX } else { list * plan.iterations };
        let whole = Limit { least, most, until };

        if plan.is_continuous() {
            self.stretch(whole)?;
            return if writes { self.pipeline.flush() } else { Ok(()) };
        }
        loop {
            let done = self.outcome.work.commands;
            let work =
                self.stretch(Limit { least: least.saturating_sub(done), most: list, until })?;
            let wants_more = whole.allows(self.outcome.work.commands, Instant::now());
            let go_on = self.barrier.wait(work, wants_more)?;
            if writes {
                // Outside the samples, though not outside the run's time.
                self.pipeline.flush()?;
                self.barrier.wait(Work::default(), true)?;
            }
            if !go_on {
                return Ok(());
            }
        }
    }

    /// Runs commands up to `limit`, and waits for them all.
    fn stretch(&mut self, limit: Limit) -> Result<Work> {
        let before = self.outcome.work;
        match self.phase.plan.mode {
            Mode::Latency => self.in_windows(limit),
            Mode::Bandwidth => self.streaming(limit, None),
            Mode::Rate(rate) => self.streaming(limit, Some(rate)),
        }?;
        let after = self.outcome.work;
        Ok(Work {
            commands: after.commands - before.commands,
            blocks: after.blocks - before.blocks,
        })
    }

    /// Fills the queue, rings once, and waits for all: that is a sample.
    fn in_windows(&mut self, limit: Limit) -> Result<()> {
        let (mut issued, mut now) = (0, Instant::now());
        while limit.allows(issued, now) {
            while issued < limit.most && self.submit(None)? {
                issued += 1;
            }
            let start = self.ring()?;
            while self.pipeline.in_flight() > 0 {
                now = self.reap(true)?;
            }
            let work = self.settle()?;
            self.outcome.samples.record(work, now - start)?;
        }
        Ok(())
    }

    /// Tops the queue up as commands complete, or with a rate, as they fall due. An iteration's worth
    /// of completions is a sample.
    fn streaming(&mut self, mut limit: Limit, rate: Option<u32>) -> Result<()> {
        let (plan, begin) = (self.phase.plan, Instant::now());
        // The queues take turns, so arrivals are evenly spaced over all of them.
        let (index, queues) = (self.index as u128, plan.queues.len() as u128);
        let due = |issued: u64| {
            rate.map(|rate| {
                begin
                    + Duration::from_nanos(
                        ((u128::from(issued) * queues + index) * 1_000_000_000 / u128::from(rate))
                            as u64,
                    )
            })
        };
        if let (Some(rate), Some(until)) = (rate, limit.until) {
            // Commands that fell due in time are still owed when it is up: leaving them out would hide
            // the worst latencies. Only a drive that is far behind is let off.
            let time = until.saturating_duration_since(begin);
            let owed = (time.as_nanos() * u128::from(rate))
                .div_ceil(1_000_000_000)
                .saturating_sub(index)
                .div_ceil(queues);
            (limit.most, limit.until) = (limit.least.max(owed as u64), Some(until + time));
        }
        let list = plan.queues[self.index].commands;
        let length = if plan.is_continuous() { list.min(LONGEST_SAMPLE) } else { list };
        let (mut issued, mut now, mut sample, mut sample_start) =
            (0, begin, Work::default(), begin);
        while limit.allows(issued, now) || self.pipeline.in_flight() > 0 {
            while limit.allows(issued, now)
                && due(issued).is_none_or(|due| due <= now)
                && self.submit(due(issued))?
            {
                issued += 1;
            }
            if !self.fresh.is_empty() {
                self.ring()?;
            }
            let next = due(issued)
                .filter(|_| limit.allows(issued, now) && self.pipeline.next_cid().is_some());
            now = self.reap(next.is_none())?;
            if let Some(next) = next.filter(|_| self.reaped.is_empty()) {
                self.idle(next.saturating_duration_since(now));
            }
            sample += self.settle()?;
            if sample.commands >= length {
                self.outcome.samples.record(std::mem::take(&mut sample), now - sample_start)?;
                sample_start = now;
            }
        }
        if sample.commands > 0 {
            self.outcome.samples.record(sample, now - sample_start)
        } else {
            Ok(())
        }
    }

    /// Passes some of the `time` until the next arrival. A sleep can run late, so it ends well before.
    fn idle(&self, time: Duration) {
        match time.checked_sub(Duration::from_millis(2)) {
            Some(spare) if self.pipeline.in_flight() == 0 => thread::sleep(spare.min(WATCH_EVERY)),
            _ => thread::yield_now(),
        }
    }

    /// Returns whether there was room.
    #[inline]
    fn submit(&mut self, due: Option<Instant>) -> Result<bool> {
        let Some(id) = self.pipeline.next_cid() else { return Ok(false) };
        let (Phase { data, rw, .. }, chunk) = (self.phase, self.sequence.next());
        let offset = data.offset(self.index, id, chunk.block);
        data.before(*rw, offset, chunk, &mut self.scratch)?;
        let opcode = if *rw == Rw::Write { io::WRITE } else { io::READ };
        self.pipeline.submit(opcode, chunk.block, chunk.blocks, offset)?;
        self.flights[usize::from(id)] = Flight { chunk, offset, due, rung: None };
        self.fresh.push(id);
        Ok(true)
    }

    fn stage(&self, id: u16, to_gpu: bool) -> Result<()> {
        let Flight { chunk, offset, .. } = self.flights[usize::from(id)];
        self.phase.data.buffer.stage(
            offset,
            u64::from(chunk.blocks) << self.phase.plan.block_shift,
            to_gpu,
        )
    }

    /// Starts the clock, and rings.
    #[inline]
    fn ring(&mut self) -> Result<Instant> {
        let now = Instant::now();
        if self.phase.rw == Rw::Write {
            self.fresh.iter().try_for_each(|&id| self.stage(id, false))?;
        }
        self.pipeline.ring()?;
        self.fresh.drain(..).for_each(|id| self.flights[usize::from(id)].rung = Some(now));
        Ok(now)
    }

    /// Takes the completions that are there, or with `wait` at least one, and stops their clocks.
    #[inline]
    fn reap(&mut self, wait: bool) -> Result<Instant> {
        let first = self.reaped.len();
        if wait {
            self.reaped.push(self.pipeline.wait()?);
        }
        while let Some(id) = self.pipeline.poll()? {
            self.reaped.push(id);
        }
        if self.phase.rw == Rw::Read {
            self.reaped[first..].iter().try_for_each(|&id| self.stage(id, true))?;
        }
        let now = Instant::now();
        for &id in &self.reaped[first..] {
            let flight = &mut self.flights[usize::from(id)];
            let start = flight.due.or(flight.rung.take()).unwrap_or(now);
            self.outcome.latencies.record((now - start).as_nanos() as u64, 1);
        }
        self.barrier.check()?;
        if now >= self.next_watch {
            self.watch(now)?;
        }
        Ok(now)
    }

    /// Counts and checks what was reaped, outside its latency. Returns its work.
    #[inline]
    fn settle(&mut self) -> Result<Work> {
        let mut work = Work::default();
        for id in self.reaped.drain(..) {
            let Flight { chunk, offset, .. } = self.flights[usize::from(id)];
            self.phase.data.after(self.phase.rw, offset, chunk, &mut self.scratch)?;
            work += Work { commands: 1, blocks: chunk.blocks.into() };
        }
        self.outcome.work += work;
        self.completed.store(self.outcome.work.commands, Ordering::Relaxed);
        Ok(work)
    }

    /// Finds a lost command among others that complete. It must be overdue at two checks, since at the
    /// first, this whole process may just have been stopped.
    #[cold]
    fn watch(&mut self, now: Instant) -> Result<()> {
        self.next_watch = now + WATCH_EVERY;
        let rung =
            self.flights.iter().enumerate().filter_map(|(id, flight)| Some((id, flight.rung?)));
        let Some((id, rung)) =
            rung.min_by_key(|(_, rung)| *rung).filter(|(_, rung)| now - *rung > WATCH_EVERY)
        else {
            return Ok(());
        };
        let timeout = self.phase.plan.timeout;
        let overdue = (now - rung > timeout).then_some((id, rung));
        let again = overdue.is_some() && std::mem::replace(&mut self.suspect, overdue) == overdue;
        let health = self.phase.drive.controllers().try_for_each(|one| one.check_health());
        let result = health.and(if again {
            Err(error!(Timeout, "no completion within {timeout:?}"))
        } else {
            Ok(())
        });
        result.map_err(|error| self.pipeline.give_up(Some(id as u16), error))
    }
}
