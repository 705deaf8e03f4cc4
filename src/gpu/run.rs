//! Running a kernel on GPU queues, and leaving the drive quiet afterwards.

use std::{
    mem::offset_of,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use zerocopy::{Immutable, IntoBytes};

use super::{GpuQueues, Grid, Kernel, Launch, device::pause, doorbells::Relay, failure, sys};
use crate::{Error, Result, driver::MOST_MEMBERS, error};

/// How often the host looks at the controller's health, and reports progress.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What the host does while a kernel runs.
#[derive(Default)]
pub struct Watch<'a> {
    /// Once this is set, every request ends with `NVM_ABORTED`.
    pub abort: Option<&'a AtomicBool>,
    /// Is told now and then how many commands have completed.
    pub progress: Option<&'a mut dyn FnMut(u64)>,
}

/// What a kernel did. The counts come from the completion queues, not from the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// From its start to its end.
    pub elapsed: Duration,
    /// The commands that completed, all with success.
    pub commands: u64,
    /// Ordering reads, which are not among them.
    pub ordering_commands: u64,
    /// `commands`, by member.
    pub member_commands: [u64; MOST_MEMBERS],
}

/// A time in which kernels may use the queues. It must be given to [`GpuQueues::end`].
#[must_use]
pub struct Session(Vec<Option<Relay>>);

impl GpuQueues {
    /// Runs a kernel to its end. It is an error if any request failed, whatever the kernel made of
    /// that. On return the drive touches no memory, and the queues serve the next kernel.
    ///
    /// # Safety
    /// `params` must be the structure that the kernel takes, and all that it names must be allocated.
    pub unsafe fn run<P: IntoBytes + Immutable>(
        &mut self,
        kernel: &Kernel<P>,
        grid: Grid,
        params: &P,
        watch: Watch<'_>,
    ) -> Result<Outcome> {
        let session = self.begin()?;
        // SAFETY: the caller's promise, and `end` ends the launch before we return.
        let launch = unsafe { kernel.launch(grid, params) };
        self.end(session, launch, watch)
    }

    /// Readies the queues for any number of kernels. There must be no other session.
    pub fn begin(&mut self) -> Result<Session> {
        self.revive()?;
        let relays = self.members.iter().map(|member| member.doorbells.start());
        let relays = relays.collect::<Result<_>>()?;
        for (begun, controller) in self.namespace.controllers().enumerate() {
            // The error to report is the first.
            controller.transport().begin_io().inspect_err(|_| drop(self.end_io(begun)))?;
        }
        Ok(Session(relays))
    }

    /// Tells the first `members` that their commands are over.
    fn end_io(&self, members: usize) -> Result<()> {
        let controllers = self.namespace.controllers().take(members);
        controllers.map(|controller| controller.transport().end_io()).fold(Ok(()), Result::and)
    }

    /// Waits for `last`, which ends after all of the session's kernels, and returns as `run` does.
    pub fn end(
        &mut self,
        Session(relays): Session,
        last: Result<Box<dyn Launch>>,
        watch: Watch<'_>,
    ) -> Result<Outcome> {
        let ran = last.and_then(|launch| self.supervise(launch, watch));
        drop(relays);
        let ended = self.end_io(self.members.len());
        let (result, quiet) = match ran.and_then(|elapsed| ended.map(|()| elapsed)) {
            Ok(elapsed) => self.settle(elapsed).unwrap_or_else(|error| (Err(error), false)),
            Err(error) => (Err(error), false),
        };
        if !quiet {
            // If even this fails, the transport keeps the memory. The error to report is the first.
            self.namespace.controllers().for_each(|controller| drop(controller.halt()));
        }
        result
    }

    fn states(&self) -> Result<Vec<sys::nvm_queue_state>> {
        self.tables.memory.to_vec(self.tables.states.offset, self.reaped.len())
    }

    /// The commands that each member has completed in this session.
    fn completed(&self, states: &[sys::nvm_queue_state]) -> [u64; MOST_MEMBERS] {
        let queues = states.iter().zip(&self.reaped).take(self.descriptor.queues as usize);
        let mut counts = [0; MOST_MEMBERS];
        for (index, (state, before)) in queues.enumerate() {
            counts[index % self.members.len()] += (state.reaper >> 1) - before;
        }
        counts
    }

    /// Ends every wait of the running kernel.
    fn abort(&self) -> Result<()> {
        let flags = (self.tables.states.offset
            + offset_of!(sys::nvm_queue_state, stopped) as u64..)
            .step_by(size_of::<sys::nvm_queue_state>());
        flags
            .take(self.reaped.len())
            .try_for_each(|at| self.tables.memory.upload(at, &sys::NVM_ABORTED))
    }

    /// Waits for the kernel. It is stopped early on request, or when the controller has failed.
    fn supervise(&self, mut launch: Box<dyn Launch>, mut watch: Watch<'_>) -> Result<Duration> {
        let start = Instant::now();
        let mut next_look = LOOK_EVERY;
        let reason: Error = loop {
            if let Some(elapsed) = launch.poll()? {
                return Ok(elapsed);
            }
            if watch.abort.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
                break error!(Aborted, "interrupted");
            }
            if start.elapsed() >= next_look {
                next_look = start.elapsed() + LOOK_EVERY;
                if let Err(error) = self.namespace.check_health() {
                    break error;
                }
                if !self.is_live() {
                    break failure::reset_by_another(self);
                }
                if let Some(progress) = &mut watch.progress {
                    progress(self.completed(&self.states()?).iter().sum());
                }
            }
            pause(start);
        };
        self.abort()?;
        launch.wait()?;
        Err(reason)
    }

    /// The result of a kernel that has ended, and whether it left the queues empty and running.
    fn settle(&mut self, elapsed: Duration) -> Result<(Result<Outcome>, bool)> {
        let states = self.states()?;
        let (queues, ordering) = states.split_at(self.descriptor.queues as usize);
        let in_flight: u64 = (queues.iter())
            .map(|state| u64::from(state.tickets.wrapping_sub((state.reaper >> 1) as u32)))
            .sum();
        let stopped = queues.iter().map(|state| state.stopped).find(|&code| code != 0);
        let member_commands = self.completed(&states);
        let commands = member_commands.iter().sum();
        let ordering_commands = (ordering.iter().zip(&self.reaped[queues.len()..]))
            .map(|(state, &before)| {
                u64::from((state.doorbell_shadow as u32).wrapping_sub(before as u32))
            })
            .sum();
        let counts = queues.iter().map(|state| state.reaper >> 1);
        self.reaped = counts.chain(ordering.iter().map(|state| state.doorbell_shadow)).collect();

        let (memory, span) = (&self.tables.memory, self.tables.failure);
        let mut first = sys::nvm_failure::default();
        memory.download(span.offset, &mut first)?;
        let result = if first.count > 0 {
            memory.fill(span.offset, span.length.0, 0)?;
            Err(failure::explain(self, &first))
        } else if in_flight > 0 {
            Err(error!(Invalid, "the kernel ended with {in_flight} commands in flight")
                .with_help("wait for every request before its thread returns"))
        } else {
            Ok(Outcome { elapsed, commands, ordering_commands, member_commands })
        };
        Ok((result, in_flight == 0 && stopped.is_none()))
    }
}
