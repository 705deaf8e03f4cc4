//! `nvm-cuda-bench`: GPU threads read or write a drive, and report how fast.

mod baseline;
mod cli;
mod histogram;
mod plan;
mod progress;
mod runner;
mod stats;
mod summary;
#[rustfmt::skip]
mod sys;
mod window;

use std::{process::ExitCode, sync::Arc};

use clap::Parser;
use nvm_gpu::{
    Result, error,
    gpu::{Device, GpuQueues},
    storage::{self, Drive, DriveOptions, Target},
    transport::DriveKind,
};

pub use self::runner::KERNEL;
use self::{
    cli::Cli,
    plan::{Medium, Plan, Workload},
    runner::Runner,
    stats::StatsTable,
    window::Sink,
};
use crate::{
    flags::Gpu,
    output::Output,
    process,
    report::{self, Machine, Report},
};

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut errors = 0;
    let result = run(&cli, &mut errors);
    if let (Err(error), true) = (&result, cli.json) {
        // The message on stderr follows in any case.
        let _ = report::print_json_failure(error, errors);
    }
    process::exit_code(result)
}

/// `errors` is set to the number of requests that failed.
fn run(cli: &Cli, errors: &mut u64) -> Result<()> {
    cli.check()?;
    process::catch_signals()?;
    let mut stats = StatsTable::new();
    let report = match &cli.block_device {
        Some(path) => baseline::run(cli, path)?,
        None => through_queues(cli, &mut stats, errors)?,
    };
    summary::results(&report, stats, cli.json)?;
    if cli.json { report.print_json() } else { Ok(()) }
}

fn open(cli: &Cli) -> Result<(Arc<dyn Device>, Drive, Vec<String>)> {
    let target = Target::parse(cli.ctrl.first().map_or("emu".as_ref(), |name| name))?;
    let gpu = Gpu::open(cli.gpu, cli.ctrl.is_empty());
    let device = gpu.as_ref().ok().map(|(device, _)| device.clone());
    let options = DriveOptions {
        namespace: cli.namespace,
        writable: cli.writes(),
        engine: cli.engine,
        device,
    };
    // A mistake in the drive's name is worth more to the user than the news that there is no GPU.
    let drive = match (&target, &gpu) {
        (Target::EmuGpu(_), Err(error)) => Err(error.clone()),
        _ => Drive::open(&target, &options),
    }?;
    let (device, fallback) = gpu?;
    Ok((device, drive, fallback.into_iter().collect()))
}

/// Refuses to overwrite data. Returns a generation of the test pattern that is new to the drive.
fn prepare_to_write(cli: &Cli, drive: &Drive, plan: &Plan) -> Result<u16> {
    if matches!(drive.transport().kind(), DriveKind::Emu | DriveKind::EmuGpu) {
        return Ok(storage::Survey::default().new_generation());
    }
    let survey = storage::survey(drive, plan.range.clone(), cli.timeout)?;
    match survey.foreign_block {
        Some(block) if !cli.force => {
            let name = drive.namespace().controller().name();
            Err(error!(
                Invalid,
                "{name} holds data: block {block} is neither zeros nor the test pattern"
            )
            .with_help("pass --force to overwrite it"))
        }
        _ => Ok(survey.new_generation()),
    }
}

fn through_queues(cli: &Cli, stats: &mut StatsTable, errors: &mut u64) -> Result<Report<Workload>> {
    let (device, drive, mut warnings) = open(cli)?;
    let (namespace, transport) = (drive.namespace(), drive.transport());
    let plan = Plan::new(cli, &Medium::of(&drive))?;
    plan.check_memory(&*device)?;
    let file = drive.file().map(|file| &**file.backing());
    let output = cli.output.as_deref().map(|path| Output::create(path, file)).transpose()?;
    let mut sink = Sink::new(&plan, file.filter(|_| plan.verify), output);
    let generation = if cli.writes() { prepare_to_write(cli, &drive, &plan)? } else { 0 };

    let queues = GpuQueues::open(&device, namespace, &cli.queue_options(&plan))?;
    let mut runner = Runner::new(queues, &plan, generation, errors)?;
    summary::setup(device.info(), &plan);
    summary::route(&drive, runner.queues());

    drive.file().inspect(|file| file.forget_engines());
    let measured = runner.measure(&mut sink, stats)?;
    let engine = transport.engine();
    if cli.writes() {
        runner.flush()?;
        if plan.verify {
            runner.read_back(&mut sink)?;
        }
    }

    let queues = runner.into_queues();
    warnings.extend(summary::warnings(device.info(), &plan, transport.kind(), engine.as_deref()));
    warnings.extend_from_slice(queues.warnings());
    let report = Report {
        drive: transport.kind().to_string(),
        initiator: if device.info().is_host() { "cpu" } else { "gpu" },
        path: Some(queues.path().to_string()),
        doorbell: Some(queues.doorbell().to_string()),
        engine,
        warnings,
        commands: measured.outcome.commands,
        ordering_commands: measured.outcome.ordering_commands,
        bytes: measured.blocks << plan.block_shift,
        elapsed: measured.outcome.elapsed,
        verified: plan.verify,
        latency_ns: measured.latency,
        workload: plan.workload(Some(&queues)),
        machine: Machine::describe(device.info()),
    };
    drop(queues);
    namespace.controller().shut_down()?;
    sink.finish()?;
    Ok(report)
}
