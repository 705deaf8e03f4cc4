//! `nvm-latency-bench`: CPU threads, one for each queue, read or write a drive.

mod barrier;
mod cli;
mod data;
mod info;
mod io_buffer;
mod phase;
mod pinning;
mod plan;
mod queue_spec;
mod samples;
mod sequence;
mod steps;
mod tables;
mod worker;

use std::{io::Write, process::ExitCode, sync::Arc};

use nvm_gpu::{
    Result,
    internals::{
        cuda::{Device, DeviceMemory},
        dma::Contiguity,
        volume::{CpuQueue, Member, Target, Volume, VolumeOptions},
    },
};

use self::{data::Data, plan::Plan, steps::step, worker::Phase};
use crate::{
    flags::{self, Gpu},
    guard, process,
    progress::waiting,
    report::{self, Finished, Report, Rows, Rw, Traffic},
    stderr::say,
};

pub use self::{cli::Cli, queue_spec::QueueSpec};

pub fn main() -> ExitCode {
    let cli = Cli::read();
    let run = |point, _: &mut u64| run(&cli.at(point)?);
    let (inputs, prints_rows) = (cli.inputs(), cli.stats == Some(None));
    process::main(|| {
        report::benchmark("nvm-latency-bench", &cli.results, &inputs, prints_rows, run)
            .map(|()| say("OK!"))
    })
}

/// A GPU is opened only if something is to be on it.
fn open(cli: &Cli, target: &Target) -> Result<(Volume, Option<Arc<dyn Device>>)> {
    let needed =
        cli.gpu.is_some() || target.needs_gpu() || cli.queue.iter().any(|queue| queue.on_gpu);
    let device = needed.then(|| Gpu::open(cli.gpu, false)).transpose()?.map(|(device, _)| device);
    let options = VolumeOptions {
        namespace: cli.namespace,
        writable: cli.write,
        engine: cli.engine,
        ..nvm_gpu_sim::volume_options(device.as_ref())
    };
    Ok((Volume::open(target, &options)?, device))
}

fn create_queues(
    cli: &Cli,
    drive: &Volume,
    device: Option<&Arc<dyn Device>>,
    plan: &mut Plan,
) -> Result<Vec<CpuQueue>> {
    let on_gpu = |member: &Member, length| {
        let device = device.expect("a queue on the GPU opens one");
        let ring = DeviceMemory::mapped(device, [member.transport()], length, Contiguity::Wanted);
        Ok(ring.map_err(|error| error.context("cannot put a queue in GPU memory"))?.erased())
    };
    let mut pairs = Vec::new();
    for queue in &mut plan.queues {
        let place_sq =
            |member: &Member, length| queue.on_gpu.then(|| on_gpu(member, length)).transpose();
        let pair = CpuQueue::placed(drive, Some(queue.id), queue.depth, cli.timeout, place_sq)?;
        if pair.depth() < queue.depth {
            let what =
                format!("queue {} has depth {}, not {}", queue.id, pair.depth(), queue.depth);
            plan.warnings
                .push(format!("{what}: the controller or the memory allows no larger ring"));
        }
        queue.depth = pair.depth();
        pairs.push(pair);
    }
    Ok(pairs)
}

fn run(cli: &Cli) -> Result<Finished> {
    let target = flags::drives(&cli.ctrl)?;
    let (drive, device) = step("Resetting controller", || open(cli, &target))?;
    let (mut plan, mut pairs, generation) = step("Preparing queues", || {
        let mut plan = Plan::new(cli, &drive)?;
        let generation = cli
            .write
            .then(|| guard::allow_writing(&drive, plan.range.clone(), cli.force, cli.timeout));
        let generation = generation.transpose()?;
        create_queues(cli, &drive, device.as_ref(), &mut plan)
            .map(|pairs| (plan, pairs, generation))
    })?;
    let input = cli
        .input
        .as_deref()
        .map(|path| step("Reading input file", || plan.open_input(path, &drive)))
        .transpose()?;
    let buffer_device = device.as_ref().filter(|_| cli.gpu.is_some());
    let (data, outputs, stats) = step("Preparing buffers and transfer lists", || {
        let data = Data::new(&drive, buffer_device, &plan, input.as_ref(), generation)?;
        data.buffer.prove_route(&drive, &mut pairs[0], plan.range.start)?;
        Ok((
            data,
            cli.create_outputs(plan.queues.iter().map(|queue| queue.id))?,
            cli.create_stats_file()?,
        ))
    })?;
    let info = info::Info {
        cli,
        drive: &drive,
        device: buffer_device.map(|device| device.info()),
        plan: &plan,
        data: &data,
    };
    if cli.info {
        info.lines().iter().for_each(say);
    }

    let (mut reports, mut tables, mut rows, mut written) =
        (Vec::new(), Vec::new(), Vec::new(), None);
    for rw in [Rw::Write, Rw::Read].into_iter().filter(|&rw| cli.write || rw == Rw::Read) {
        waiting("filling the buffers", || data.prepare(rw))?;
        let traffic = Traffic::begin(&drive);
        let phase =
            Phase { drive: &drive, plan: &plan, data: &data, rw, written: written.as_deref() };
        let (measured, mut samples, issued) = phase.run(&mut pairs)?;
        let mut report =
            Report::new(measured, plan.workload(rw), device.as_ref().map(|device| device.info()))
                .on(&drive);
        traffic.end(&drive, &mut report);
        report.path = data.buffer.path.as_ref().map(|(path, _)| path.to_string());
        report.verified = cli.verifies();
        report.fio = plan.fio_job(flags::only_file(&drive)).command(&report);
        report.warnings.extend(plan.warnings.iter().cloned().chain(plan.shortfall(&report)));
        reports.push(report);
        rows.extend(samples.iter_mut().filter_map(|samples| Some((rw, samples.take_rows()?))));
        tables.push((rw, samples));
        written = Some(issued);
    }
    drop(pairs);

    let outputs = if outputs.is_empty() {
        outputs
    } else {
        step("Writing to output file", || data.save(outputs))?
    };
    if cli.verifies() {
        step("Verifying buffers", || data.verify_buffers())?;
    }
    reports
        .iter_mut()
        .try_for_each(|report| report.judge(&drive, plan.range.clone(), cli.timeout))?;
    waiting("shutting the drive down", || drive.shut_down())?;
    outputs.into_iter().try_for_each(crate::output::Output::finish)?;

    let (path, shift) = (data.buffer.path.clone(), plan.block_shift);
    let rows = cli.stats.is_some().then(|| {
        let comments = if cli.info { info.comments() } else { Vec::new() };
        let write = move |to: &mut dyn Write| tables::write_rows(to, &comments, rows, shift);
        Rows { file: stats, write: Box::new(write) }
    });
    let summary = Box::new(move |reports: &[Report]| {
        report::warnings(reports);
        if let Some((path, why)) = path {
            report::line("Path", format!("{path} ({why})"));
        }
        for ((rw, samples), report) in tables.iter().zip(reports) {
            tables::percentiles(*rw, samples, shift);
            report::details(report);
        }
    });
    Ok(Finished { reports, rows, summary })
}
