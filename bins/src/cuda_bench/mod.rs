//! `nvm-cuda-bench`: GPU threads read or write a drive, and report how fast.

mod baseline;
mod cli;
mod histogram;
mod pace;
mod plan;
mod runner;
mod scope;
mod stats;
mod summary;
#[rustfmt::skip]
mod sys;
mod window;

use std::{process::ExitCode, sync::Arc};

use nvm_gpu::{
    Path, Queues, Result,
    internals::{
        cuda::Device,
        queue::GpuQueues,
        volume::{CpuQueue, Volume, VolumeOptions},
    },
};

use self::{
    plan::{Medium, Plan},
    runner::Runner,
    stats::StatsTable,
    window::Sink,
};
use crate::{
    arguments,
    flags::{self, Gpu},
    guard, process,
    progress::waiting,
    report::{self, Finished, Report, Rows, Traffic},
    verify::Reference,
};

pub use self::{
    cli::Cli,
    scope::{BLOCK_KERNEL, KERNEL},
};

pub fn main() -> ExitCode {
    let (cli, _) = arguments::parse::<Cli>();
    let run = |point, errors: &mut u64| {
        let (cli, mut stats) = (cli.at(point)?, StatsTable::new());
        let report = match &cli.block_device {
            Some(path) => baseline::run(&cli, path)?,
            None => through_queues(&cli, &mut stats, errors)?,
        };
        let rows = Rows { file: None, write: Box::new(|to| stats.print(to)) };
        Ok(Finished {
            reports: vec![report],
            rows: Some(rows),
            summary: Box::new(summary::results),
        })
    };
    let inputs = cli.inputs();
    process::main(|| report::benchmark("nvm-cuda-bench", &cli.results, &inputs, cli.stats, run))
}

/// Also returns why the CPU simulator was chosen, if that was not asked for.
fn open(cli: &Cli) -> Result<(Arc<dyn Device>, Volume, Option<String>)> {
    let target = flags::drives(&cli.ctrl)?;
    let gpu = Gpu::open(cli.gpu, cli.ctrl.is_empty());
    let device = gpu.as_ref().ok().map(|(device, _)| device);
    let options = VolumeOptions {
        namespace: cli.namespace,
        writable: cli.writes(),
        engine: cli.engine,
        from_drive: cli.queue_config().path.map(|path| path == Path::Direct),
        ..nvm_gpu_sim::volume_options(device)
    };
    // A mistake in the drive's name is worth more to the user than the news that there is no GPU.
    let drive = match &gpu {
        Err(error) if target.needs_gpu() => Err(error.clone()),
        _ => waiting("opening the drive", || Volume::open(&target, &options)),
    }?;
    let (device, fallback) = gpu?;
    Ok((device, drive, fallback))
}

/// `errors` is set to the number of requests that failed.
fn through_queues(cli: &Cli, stats: &mut StatsTable, errors: &mut u64) -> Result<Report> {
    let (device, drive, fallback) = open(cli)?;
    let plan = Plan::new(cli, &Medium::of(&drive))?;
    plan.check_memory(&*device)?;
    let reference = (plan.verify && plan.is_file).then(|| Reference::files(&drive));
    let mut sink = Sink::new(&plan, &*device, reference, cli.create_output()?)?;
    let generation = cli
        .writes()
        .then(|| guard::allow_writing(&drive, plan.range.clone(), cli.force, cli.timeout));
    let generation = generation.transpose()?.unwrap_or(0);

    let options = pace::within_watchdog(plan.queue_config(cli), device.info());
    let queues = waiting("making queues", || Queues::open(&device, &drive, &options))?;
    let mut runner = waiting("compiling the kernel, and allocating", || {
        Runner::new(&queues, &device, &plan, cli.queue_scope, generation, errors)
    })?;
    summary::setup(device.info(), &plan);
    queues.inspect(|queues| summary::route(&drive, queues, runner.scope()));

    let traffic = Traffic::begin(&drive);
    let measured = runner.measure(&drive, &mut sink, stats)?;
    let workload = queues.inspect(|queues| plan.workload(Some(queues)));
    let mut report = Report::new(measured, workload, Some(device.info())).on(&drive);
    report.queue_scope = Some(runner.scope().to_string());
    traffic.end(&drive, &mut report);
    // A flush cannot be split into short launches, so under a watchdog it is the CPU's, below.
    let flushes_later = cli.writes() && device.info().watchdog;
    if cli.writes() && !flushes_later {
        runner.flush()?;
    }
    if cli.writes() && plan.verify {
        runner.read_back(&mut sink)?;
    }

    waiting("releasing the buffers", || drop(runner));
    report.initiator = if device.info().is_simulator() { "cpu" } else { "gpu" };
    report.path = Some(queues.path().to_string());
    report.doorbell = Some(queues.inspect(GpuQueues::doorbell).to_string());
    report.verified = plan.verify;
    report.fio = plan.fio_job(flags::only_file(&drive)).command(&report);
    report.warnings.splice(..0, fallback);
    report.warnings.extend(
        plan.warnings(device.info()).chain(queues.inspect(|queues| queues.warnings().to_vec())),
    );
    waiting("deleting the queues", || drop(queues));
    if flushes_later {
        waiting("flushing", || CpuQueue::new(&drive, 1, cli.timeout)?.flush())?;
    }
    report.judge(&drive, plan.range.clone(), cli.timeout)?;
    waiting("shutting the drive down", || drive.shut_down())?;
    sink.finish()?;
    Ok(report)
}
