//! `nvm-cuda-bench`: GPU threads read or write a drive, and report how fast.

mod baseline;
mod cli;
mod histogram;
mod pace;
mod plan;
mod runner;
mod stats;
mod summary;
#[rustfmt::skip]
mod sys;
mod window;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use nvm_gpu::{
    Result,
    driver::StripeQueue,
    gpu::{Device, GpuQueues},
    storage::{Drive, DriveOptions},
};

pub use self::{cli::Cli, runner::KERNEL};
use self::{
    plan::{Medium, Plan},
    runner::Runner,
    stats::StatsTable,
    window::Sink,
};
use crate::{
    flags::{self, Gpu},
    guard, process,
    report::{self, Report},
    verify::Reference,
};

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    process::exit_code(report::benchmark(
        "nvm-cuda-bench",
        &cli.results,
        &cli.inputs(),
        |point, errors| {
            let (cli, mut stats) = (cli.at(point)?, StatsTable::new());
            let reports = vec![match &cli.block_device {
                Some(path) => baseline::run(&cli, path)?,
                None => through_queues(&cli, &mut stats, errors)?,
            }];
            report::warnings(&reports);
            summary::results(&reports[0], stats, cli.results.json)?;
            Ok(reports)
        },
    ))
}

/// Also returns why the host build was chosen, if that was not asked for.
fn open(cli: &Cli) -> Result<(Arc<dyn Device>, Drive, Option<String>)> {
    let target = flags::drives(&cli.ctrl)?;
    let gpu = Gpu::open(cli.gpu, cli.ctrl.is_empty());
    let device = gpu.as_ref().ok().map(|(device, _)| device.clone());
    let options = DriveOptions {
        namespace: cli.namespace,
        writable: cli.writes(),
        engine: cli.engine,
        device,
    };
    // A mistake in the drive's name is worth more to the user than the news that there is no GPU.
    let drive = match &gpu {
        Err(error) if target.needs_gpu() => Err(error.clone()),
        _ => Drive::open(&target, &options),
    }?;
    let (device, fallback) = gpu?;
    Ok((device, drive, fallback))
}

/// `errors` is set to the number of requests that failed.
fn through_queues(cli: &Cli, stats: &mut StatsTable, errors: &mut u64) -> Result<Report> {
    let (device, drive, fallback) = open(cli)?;
    let plan = Plan::new(cli, &Medium::of(&drive))?;
    plan.check_memory(&*device)?;
    let file = drive.file().map(|file| &**file.backing());
    let reference = (plan.verify && plan.is_file).then_some(Reference::Files(&drive));
    let mut sink = Sink::new(&plan, reference, cli.create_output()?);
    let generation = cli
        .writes()
        .then(|| guard::allow_writing(&drive, plan.range.clone(), cli.force, cli.timeout));
    let generation = generation.transpose()?.unwrap_or(0);

    let options = pace::within_watchdog(cli.queue_options(&plan), device.info());
    let queues = GpuQueues::open(&device, drive.namespace(), &options)?;
    let mut runner = Runner::new(queues, &plan, generation, errors)?;
    summary::setup(device.info(), &plan);
    summary::route(&drive, runner.queues());

    drive.files().iter().for_each(|file| file.forget_engines());
    let measured = runner.measure(&drive, &mut sink, stats)?;
    let mut report =
        Report::new(measured, plan.workload(Some(runner.queues())), Some(device.info())).on(&drive);
    // A flush cannot be split into short launches, so under a watchdog it is the CPU's, below.
    let flushes_later = cli.writes() && device.info().watchdog;
    if cli.writes() && !flushes_later {
        runner.flush()?;
    }
    if cli.writes() && plan.verify {
        runner.read_back(&mut sink)?;
    }

    let queues = runner.into_queues();
    report.initiator = if device.info().is_host() { "cpu" } else { "gpu" };
    report.path = Some(queues.path().to_string());
    report.doorbell = Some(queues.doorbell().to_string());
    report.verified = plan.verify;
    report.fio = plan.fio_job(file.map(|file| file.path())).command(&report);
    report.warnings.splice(..0, fallback);
    report.warnings.extend(plan.warnings(device.info()).chain(queues.warnings().iter().cloned()));
    drop(queues);
    if flushes_later {
        StripeQueue::new(drive.namespace(), 1, cli.timeout)?.flush()?;
    }
    report.judge(&drive, plan.range.clone(), cli.timeout)?;
    drive.namespace().shut_down()?;
    sink.finish()?;
    Ok(report)
}
