//! The writes or the reads of a run: a thread for each queue, and this one to watch them.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use nvm_gpu::{Error, Result, internals::volume::CpuQueue};

use super::{
    barrier::Barrier,
    plan::{Mode, Order},
    samples::Samples,
    steps::step,
    worker::{Outcome, Phase, Worker},
};
use crate::{
    process,
    progress::Progress,
    report::{Measured, Rw, Timeline},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// One thread's completed commands, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicU64);

impl Phase<'_> {
    fn title(&self) -> String {
        let kind = if self.plan.mode == Mode::Bandwidth { "bandwidth" } else { "latency" };
        let doing = if self.rw == Rw::Write { "writing" } else { "reading" };
        let order = if self.plan.order == Order::Sequential { "sequential" } else { "random" };
        let length = self
            .plan
            .duration
            .map_or(format!("{} iterations", self.plan.iterations), |time| format!("{time:?}"));
        format!("Running {kind} benchmark ({doing}, {order}, {length})")
    }

    /// Returns the totals, each queue's samples and then the aggregate ones, and how many commands each
    /// queue issued.
    pub fn run(&self, pairs: &mut [CpuQueue]) -> Result<(Measured, Vec<Samples>, Vec<u64>)> {
        let barrier = Barrier::new(pairs.len(), self.plan.keeps_rows);
        let mut measured =
            Measured { timeline: Timeline::begin(self.drive), ..Measured::default() };
        let outcomes = step(&self.title(), || {
            let outcomes = self.run_threads(pairs, &barrier, &mut measured.timeline);
            barrier.error.get().cloned().map_or(Ok(outcomes), Err)
        })?;
        measured.timeline.end(self.drive);
        let started = *barrier.started.get().expect("the threads have passed the barrier");
        for outcome in &outcomes {
            measured.commands += outcome.work.commands;
            measured.count_members(&outcome.member_commands);
            measured.bytes += outcome.work.blocks << self.plan.block_shift;
            measured.elapsed = measured.elapsed.max(outcome.ended - started);
            measured.latencies.merge(&outcome.latencies);
        }
        let issued = outcomes.iter().map(|outcome| outcome.issued).collect();
        let samples =
            outcomes.into_iter().map(|outcome| outcome.samples).chain([barrier.into_aggregate()]);
        Ok((measured, samples.collect(), issued))
    }

    /// A failure is left in `barrier`.
    fn run_threads(
        &self,
        pairs: &mut [CpuQueue],
        barrier: &Barrier,
        timeline: &mut Timeline,
    ) -> Vec<Outcome> {
        let counters: Vec<_> = pairs.iter().map(|_| Counter::default()).collect();
        let (watcher, count) = (&thread::current(), pairs.len());
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (index, (pair, counter)) in pairs.iter_mut().zip(&counters).enumerate() {
                let work = move || {
                    let pinned = self.plan.cpus.pin(index, count);
                    let pipeline = pinned.and_then(|()| pair.pipeline(self.data.buffer.mappings()));
                    let outcome =
                        pipeline.map_err(|error| barrier.fail(error)).ok().and_then(|pipeline| {
                            let (failed, worker) = (
                                barrier.failed.clone(),
                                Worker::new(self, barrier, index, pipeline, &counter.0),
                            );
                            nvm_gpu::interruptible(
                                move || failed.load(Ordering::Relaxed),
                                || worker.run(),
                            )
                        });
                    watcher.unpark();
                    outcome
                };
                match thread::Builder::new().name("nvm-queue".into()).spawn_scoped(scope, work) {
                    Ok(thread) => threads.push(thread),
                    Err(cause) => barrier.fail(Error::os("cannot start a queue's thread", cause)),
                }
            }
            self.watch(barrier, &counters, timeline, || {
                threads.iter().all(|thread| thread.is_finished())
            });
            threads
                .into_iter()
                .filter_map(|thread| thread.join().expect("a queue's thread panicked"))
                .collect()
        })
    }

    fn watch(
        &self,
        barrier: &Barrier,
        counters: &[Counter],
        timeline: &mut Timeline,
        finished: impl Fn() -> bool,
    ) {
        let total = self
            .plan
            .queues
            .iter()
            .map(|queue| queue.commands.saturating_mul(self.plan.iterations));
        let progress = Progress::new(
            &self.title(),
            Some(total.fold(0, u64::saturating_add)),
            self.plan.duration,
        );
        while !finished() {
            thread::park_timeout(POLL_INTERVAL);
            if let Err(error) = process::check_interrupt() {
                barrier.fail(error);
            }
            if let Some(started) = barrier.started.get().filter(|_| barrier.check().is_ok()) {
                let commands =
                    counters.iter().map(|counter| counter.0.load(Ordering::Relaxed)).sum();
                let time = Instant::now() - *started;
                timeline.note(time, commands, self.drive);
                progress.show(commands, time);
            }
        }
    }
}
