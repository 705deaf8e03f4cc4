//! Launching the kernel: once for the whole run, or once a window when the host must see the data.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Buffer, Queues, Result, error,
    internals::{
        cuda::{Device, DeviceInfo, DeviceMemory, Grid},
        dma::{Layout, Length, Span},
        queue::{Outcome, sys::nvm_completion},
        volume::Volume,
    },
};

use super::{
    histogram,
    pace::Pace,
    plan::Plan,
    scope::{Scope, ScopedKernel},
    stats::StatsTable,
    sys::{self, bench_params, bench_round, bench_totals},
    window::Sink,
};
use crate::{
    process,
    progress::{Progress, waiting},
    report::{Measured, Rw, Timeline},
    verify,
};

pub struct Runner<'a> {
    queues: &'a Queues<()>,
    device: &'a DeviceInfo,
    plan: &'a Plan,
    errors: &'a mut u64,
    kernel: ScopedKernel,
    params: bench_params,
    _buffer: Buffer<()>,
    window: DeviceMemory,
    tables: DeviceMemory,
    totals: Span,
    histograms: Span,
    window_blocks: Span,
    round_stats: Span,
    /// What the timed launches reached.
    rounds: u64,
    requests: u64,
}

fn flags(plan: &Plan) -> u32 {
    let flags = [
        (plan.rw != Rw::Write, sys::BENCH_READS),
        (plan.rw != Rw::Read, sys::BENCH_WRITES),
        (plan.random, sys::BENCH_RANDOM),
        (!plan.random && plan.duration.is_some(), sys::BENCH_WRAP),
        (plan.verify, sys::BENCH_POISON),
        (plan.verify && !plan.is_file, sys::BENCH_CHECK),
        (plan.double_buffer, sys::BENCH_DOUBLE_BUFFER),
        (plan.keeps_data, sys::BENCH_KEEP),
        (plan.heads_only, sys::BENCH_HEADS),
    ];
    flags.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag).sum()
}

impl<'a> Runner<'a> {
    /// Compiles and allocates. Writes will be of `generation`; failed requests go to `errors`.
    pub fn new(
        queues: &'a Queues<()>,
        device: &'a Arc<dyn Device>,
        plan: &'a Plan,
        scope: Scope,
        generation: u16,
        errors: &'a mut u64,
    ) -> Result<Self> {
        let (kernel, threads) = (
            ScopedKernel::load(queues, device.info(), scope, plan.threads)?,
            u64::from(plan.threads),
        );
        let buffer = queues.buffer((plan.slots() * plan.round_bytes()) as usize)?;
        let window = DeviceMemory::new(device, Length(plan.window_rounds() * plan.round_bytes()))?;

        let (slots, mut layout) = (threads * plan.slots(), Layout::default());
        let totals = layout.array::<bench_totals>(1)?;
        let histograms =
            layout.array::<u64>((sys::BENCH_HISTOGRAMS * sys::BENCH_BUCKETS).into())?;
        let completions = layout.array::<nvm_completion>(slots)?;
        let saved = layout.carve(
            if plan.inflight > 1 { slots } else { 0 },
            sys::BENCH_SAVED_BYTES.into(),
            128,
        )?;
        let reached = layout.array::<u64>(threads.div_ceil(32))?;
        let window_blocks =
            layout.array::<u64>(u64::from(plan.keeps_data) * plan.window_rounds() * threads)?;
        let round_stats = layout
            .array::<bench_round>(plan.launch_rounds().filter(|_| plan.stats).unwrap_or(0))?;
        let tables = DeviceMemory::new(device, layout.length())?;

        let at = |span: Span| if span.length.0 == 0 { 0 } else { tables.address() + span.offset };
        let params = bench_params {
            drive: queues.descriptor(),
            buffer: buffer.descriptor(),
            completions: at(completions),
            saved: at(saved),
            totals: at(totals),
            histograms: at(histograms),
            reached: at(reached),
            window: if plan.window_rounds() == 0 { 0 } else { window.address() },
            window_blocks: at(window_blocks),
            round_stats: at(round_stats),
            requests: plan.requests.unwrap_or(u64::MAX),
            first_block: plan.range.start,
            end_block: plan.range.end,
            end_byte: plan.end_byte,
            chunks: plan.chunks(),
            seed: plan.seed,
            threads: plan.threads,
            inflight: plan.inflight,
            chunk_blocks: plan.chunk_blocks() as u32,
            flags: flags(plan),
            generation: generation.into(),
            ..Default::default()
        };
        Ok(Self {
            queues,
            device: device.info(),
            plan,
            errors,
            kernel,
            params,
            _buffer: buffer,
            window,
            tables,
            totals,
            histograms,
            window_blocks,
            round_stats,
            rounds: 0,
            requests: 0,
        })
    }

    /// Who shares a queue in this run.
    pub fn scope(&self) -> Scope {
        self.kernel.scope
    }

    /// The timed part.
    pub fn measure(
        &mut self,
        drive: &Volume,
        sink: &mut Sink<'_>,
        stats: &mut StatsTable,
    ) -> Result<Measured> {
        let mut measured = Measured { timeline: Timeline::begin(drive), ..Measured::default() };
        let (plan, mut slowest) = (self.plan, 0);
        let what = if plan.verify { "running and verifying" } else { "running" };
        let progress = Progress::new(what, plan.requests, plan.duration);
        let end = plan.rounds().unwrap_or(u64::MAX);
        let mut pace = Pace::new(plan, self.device);
        while self.rounds < end {
            let left = plan.duration.map(|duration| duration.saturating_sub(measured.elapsed));
            let params = bench_params {
                first_round: self.rounds,
                end_round: end.min(self.rounds.saturating_add(pace.rounds())),
                duration_ns: left.map_or(0, |left| left.as_nanos().max(1) as u64),
                ..self.params
            };
            let (per_request, start) = (self.commands_per_request(), Instant::now());
            let (outcome, totals) = self.launch(&params, &mut |commands| {
                let (commands, time) =
                    (measured.commands + commands, measured.elapsed + start.elapsed());
                measured.timeline.note(time, commands, drive);
                progress.show(commands / per_request, time);
            })?;
            pace.took(outcome.elapsed);
            self.drain(sink)?;
            if plan.stats {
                let rounds = (params.end_round - params.first_round) as usize;
                stats
                    .add(&self.tables.to_vec(self.round_stats.offset, rounds)?, plan.block_shift)?;
            }
            measured.elapsed += outcome.elapsed;
            measured.commands += outcome.commands;
            measured.count_members(&outcome.member_commands[..params.drive.members as usize]);
            measured.ordering_commands += outcome.ordering_commands;
            measured.bytes += totals.blocks << plan.block_shift;
            measured.timeline.note(measured.elapsed, measured.commands, drive);
            progress.show(self.requests + totals.requests, measured.elapsed);
            slowest = slowest.max(totals.slowest);
            (self.rounds, self.requests) = (totals.rounds, self.requests + totals.requests);
            // Once any warp has stopped for the time, another launch would leave a gap in its rounds.
            let whole = (params.end_round - params.first_round).saturating_mul(plan.threads.into());
            if left.is_some_and(|left| outcome.elapsed >= left || totals.requests < whole) {
                break;
            }
        }
        if let Some(planned) = plan.requests.filter(|&planned| planned != self.requests) {
            return Err(error!(Gpu, "the kernel finished {} of {planned} requests", self.requests));
        }
        if self.requests == 0 {
            return Err(error!(Invalid, "the run ended before its first request")
                .with_help("raise --duration"));
        }
        let counts =
            self.tables.to_vec(self.histograms.offset, self.histograms.length.0 as usize / 8)?;
        measured.latencies = histogram::merge(&counts, slowest);
        measured.timeline.end(drive);
        Ok(measured)
    }

    /// Has the GPU flush what was written.
    pub fn flush(&mut self) -> Result<()> {
        let params = bench_params { flags: sys::BENCH_FLUSH, ..self.params };
        waiting("flushing", || self.launch(&params, &mut |_| ())).map(drop)
    }

    /// Reads every chunk that was written, and checks that it has the new generation.
    pub fn read_back(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        let all_written = (self.plan.rw == Rw::Write).then_some(self.requests);
        let (progress, mut requests) = (Progress::new("verifying", all_written, None), 0);
        let (mut pace, mut first_round) = (Pace::new(self.plan, self.device), 0);
        while first_round < self.rounds {
            let params = bench_params {
                first_round,
                end_round: self.rounds.min(first_round.saturating_add(pace.rounds())),
                flags: self.params.flags | sys::BENCH_READ_BACK | sys::BENCH_CHECK,
                histograms: 0,
                ..self.params
            };
            let per_request = self.commands_per_request();
            let mut show =
                |commands| progress.show(requests + commands / per_request, Duration::ZERO);
            show(0);
            let (outcome, totals) = self.launch(&params, &mut show)?;
            pace.took(outcome.elapsed);
            (first_round, requests) = (params.end_round, requests + totals.requests);
            self.drain(sink)?;
        }
        Ok(())
    }

    fn commands_per_request(&self) -> u64 {
        self.plan.chunk_blocks().div_ceil(1 << self.params.drive.command_shift)
    }

    /// One launch. `progress` is called now and then with the number of completed commands.
    fn launch(
        &mut self,
        params: &bench_params,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Outcome, bench_totals)> {
        process::check_interrupt()?;
        for span in [self.totals, self.window_blocks, self.round_stats] {
            self.tables.fill(span.offset, span.length.0, 0)?;
        }
        let grid =
            if params.flags == sys::BENCH_FLUSH { Grid::covering(1) } else { self.kernel.grid };
        // SAFETY: this is the kernel's structure, and `self` owns all that it names.
        let run = || unsafe { self.queues.run(&self.kernel.kernel, grid, params, Some(progress)) };
        let result = process::interruptible(run);
        let mut totals = bench_totals::default();
        let fetched = self.tables.download(self.totals.offset, &mut totals);
        *self.errors += totals.failures;
        let outcome = result?;
        fetched?;
        if totals.failures == 0 {
            return Ok((outcome, totals));
        }
        let written = params.flags & sys::BENCH_READ_BACK != 0;
        Err(verify::pattern_mismatch(!totals.least_wrong_byte, self.plan.block_shift, written))
    }

    fn drain(&self, sink: &mut Sink<'_>) -> Result<()> {
        let blocks = self
            .tables
            .to_vec(self.window_blocks.offset, self.window_blocks.length.0 as usize / 8)?;
        sink.take(&self.window, &blocks)
    }
}
