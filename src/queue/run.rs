//! Supervising the kernels on GPU queues, and leaving the drive idle afterwards.

use std::{
    mem::offset_of,
    time::{Duration, Instant},
};

use zerocopy::{Immutable, IntoBytes};

use super::{GpuQueues, failure, sys};
use crate::{
    Error, Result,
    cuda::{Grid, Kernel, Launch},
    error,
    nvme::{driver::QueueSet, volume::MOST_MEMBERS},
    wait::{self, Backoff},
};

/// Is called now and then with the number of completed commands.
pub type Progress<'a> = Option<&'a mut dyn FnMut(u64)>;

/// What a launch did. The counts come from the completion queues, not from its kernels.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// How long its timed kernels ran.
    pub elapsed: Duration,
    /// The commands that completed, all with success.
    pub commands: u64,
    /// Ordering reads, which are not among them.
    pub ordering_commands: u64,
    /// `commands`, by member.
    pub member_commands: [u64; MOST_MEMBERS],
    /// The start and the end of a range that covers what kernels would have read in place, had it been
    /// pinned. The end is zero if there was nothing.
    pub unpinned: (u64, u64),
}

impl GpuQueues {
    /// How often a wait for kernels checks the controllers' health.
    pub const HEALTH_INTERVAL: Duration = Duration::from_millis(100);

    /// Runs one kernel on a stream of its own, between `begin` and `end`.
    ///
    /// # Safety
    /// `params` must be the structure that the kernel takes, and all that it names must be allocated.
    pub unsafe fn run<P: IntoBytes + Immutable>(
        &mut self,
        kernel: &Kernel<P>,
        grid: Grid,
        params: &P,
    ) -> Result<Outcome> {
        let (stream, _lease) = self.device.lease_stream()?;
        self.begin()?;
        // SAFETY: the caller's promise, and `end` ends the launch before we return.
        let launch = unsafe { kernel.launch_timed(stream, grid, params) };
        self.end(vec![launch], None)
    }

    /// Readies the queues for any number of kernels, until `end`. It may be repeated meanwhile.
    pub fn begin(&mut self) -> Result<()> {
        if self.active.is_some() {
            // This wakes a software controller that has gone to sleep since the last kernel.
            return self.volume.begin_io().and_then(|()| self.volume.end_io());
        }
        self.ensure_created()?;
        let relays =
            self.doorbells.iter().map(|doorbells| doorbells.start()).collect::<Result<_>>()?;
        self.volume.begin_io()?;
        self.active = Some(relays);
        Ok(())
    }

    /// Whether `begin` has been called, and neither `end` nor `pause` since.
    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    /// The same as `end`, for kernels that are known to have ended with no failure. It costs no copy
    /// from the GPU.
    pub fn pause(&mut self) -> Result<()> {
        let was_active = self.active.take().is_some();
        if was_active { self.volume.end_io().and_then(|()| self.check_file()) } else { Ok(()) }
    }

    /// Waits for `launches`, which must cover every kernel since `begin`. It is an error if any
    /// request failed, whatever the kernels made of that. On return the drive touches no memory, and
    /// the queues serve the next launch.
    pub fn end(
        &mut self,
        launches: Vec<Result<Box<dyn Launch>>>,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let mut refused = Ok(());
        let launches = launches.into_iter().filter_map(|launch| {
            launch.map_err(|error| refused = refused.clone().and(Err(error))).ok()
        });
        let ran = self.supervise(launches.collect(), progress);
        let ended = self.pause();
        let ran = refused.and(ran).and_then(|elapsed| ended.map(|()| elapsed));
        let (result, is_idle) = ran
            .and_then(|elapsed| self.collect(elapsed))
            .unwrap_or_else(|error| (Err(error), false));
        if !is_idle && self.may_lose_transfers {
            // The drive is likely sound, and a reset would stop its other queues.
            self.sets.iter_mut().for_each(QueueSet::delete);
        } else if !is_idle {
            self.sets.iter_mut().for_each(QueueSet::abandon);
        }
        result
    }

    /// An error if the running kernels wait in vain: a controller has failed or was reset, or their
    /// file has changed.
    pub fn check_health(&self) -> Result<()> {
        self.volume.check_health()?;
        self.check_file()?;
        if self.is_live() { Ok(()) } else { Err(failure::reset_by_another(self)) }
    }

    fn states(&self) -> Result<Vec<sys::nvm_queue_state>> {
        let tables = &self.memory.tables;
        tables.memory.to_vec(tables.states.offset, self.reaped.len())
    }

    /// The commands that each member has completed in this launch.
    fn completed(&self, states: &[sys::nvm_queue_state]) -> [u64; MOST_MEMBERS] {
        let queues = states.iter().zip(&self.reaped).take(self.descriptor.queues as usize);
        let mut counts = [0; MOST_MEMBERS];
        for (index, (state, before)) in queues.enumerate() {
            counts[index % self.sets.len()] += (state.reaper >> 1) - before;
        }
        counts
    }

    /// Ends every wait of the running kernels.
    fn abort(&self) -> Result<()> {
        let tables = &self.memory.tables;
        let first = tables.states.offset + offset_of!(sys::nvm_queue_state, stopped) as u64;
        let mut flags =
            (first..).step_by(size_of::<sys::nvm_queue_state>()).take(self.reaped.len());
        flags.try_for_each(|at| tables.memory.upload(at, &sys::NVM_ABORTED))
    }

    /// Waits for the kernels. They are stopped early on an interrupt, or when a controller has failed.
    fn supervise(
        &self,
        mut launches: Vec<Box<dyn Launch>>,
        mut progress: Progress<'_>,
    ) -> Result<Duration> {
        let (start, mut next_check, mut elapsed) =
            (Instant::now(), Self::HEALTH_INTERVAL, Duration::ZERO);
        let reason: Error = loop {
            let Some(last) = launches.last_mut() else { return Ok(elapsed) };
            if let Some(time) = last.poll()? {
                elapsed += time;
                launches.pop();
                continue;
            }
            if let Err(error) = wait::check_interrupt() {
                break error;
            }
            if start.elapsed() >= next_check {
                next_check = start.elapsed() + Self::HEALTH_INTERVAL;
                if let Err(error) = self.check_health() {
                    break error;
                }
                if let Some(progress) = &mut progress {
                    progress(self.completed(&self.states()?).iter().sum());
                }
            }
            Backoff::SPIN.pause(start.elapsed());
        };
        self.abort()?;
        launches.iter_mut().try_for_each(|launch| launch.wait().map(drop))?;
        Err(reason)
    }

    /// The result of kernels that have ended, and whether they left the queues empty and running.
    fn collect(&mut self, elapsed: Duration) -> Result<(Result<Outcome>, bool)> {
        let states = self.states()?;
        let (queues, ordering) = states.split_at(self.descriptor.queues as usize);
        let in_flight: u64 = (queues.iter())
            .map(|state| u64::from(state.tickets.wrapping_sub((state.reaper >> 1) as u32)))
            .sum();
        let is_stopped = queues.iter().any(|state| state.stopped != 0);
        let member_commands = self.completed(&states);
        let commands = member_commands.iter().sum();
        let ordering_commands = (ordering.iter().zip(&self.reaped[queues.len()..]))
            .map(|(state, &before)| {
                u64::from((state.doorbell_shadow as u32).wrapping_sub(before as u32))
            })
            .sum();
        let counts = queues.iter().map(|state| state.reaper >> 1);
        self.reaped = counts.chain(ordering.iter().map(|state| state.doorbell_shadow)).collect();

        let (memory, span) = (&self.memory.tables.memory, self.memory.tables.failure);
        let mut state = sys::nvm_drive_state::default();
        memory.download(span.offset, &mut state)?;
        let (first, unpinned) = (state.failure, (!state.not_unpinned_start, state.unpinned_end));
        if first.count > 0 || state.unpinned_end > 0 {
            memory.fill(span.offset, offset_of!(sys::nvm_drive_state, access) as u64, 0)?;
        }
        let result = if first.count > 0 {
            Err(failure::explain(self, &first))
        } else if in_flight > 0 {
            Err(error!(Invalid, "the kernel ended with {in_flight} commands in flight")
                .with_help("wait for every request before its thread returns"))
        } else {
            Ok(Outcome { elapsed, commands, ordering_commands, member_commands, unpinned })
        };
        Ok((result, in_flight == 0 && !is_stopped))
    }
}
