//! `--block-device`: the usual way, for comparison. The CPU copies each round from a mapping of the
//! file to pinned memory, and from there to the GPU.

use std::{
    path::Path,
    slice,
    time::{Duration, Instant},
};

use nvm_gpu::{
    Result,
    internals::{
        cuda::{DeviceMemory, PinnedMemory},
        dma::Length,
        file::{Mapped, OpenFile},
        transport::DriveKind,
    },
};

use super::{
    cli::Cli,
    plan::{Medium, Plan},
    summary,
    window::Sink,
};
use crate::{
    flags::Gpu,
    process,
    progress::Progress,
    report::{Measured, Report},
    verify::Reference,
};

/// A larger round goes in parts, so pinned memory does not grow with it.
const STAGING_BYTES: u64 = 16 << 20;

pub fn run(cli: &Cli, path: &Path) -> Result<Report> {
    let (file, name) = (OpenFile::open(path)?, path.display().to_string());
    let mapped = Mapped::new(&file).map_err(|error| error.context(&name))?;
    // As in libnvm, --offset counts 512-byte blocks whatever the device's are.
    let plan = Plan::new(
        cli,
        &Medium {
            name: &name,
            bytes: file.bytes(),
            block_shift: 9,
            is_file: true,
            heads_only: false,
        },
    )?;
    let (device, _) = Gpu::open(cli.gpu, false)?;
    plan.check_memory(&*device)?;
    let reference =
        plan.verify.then_some(Reference::File { file: &file, start: 0, is_there: true });
    let mut sink = Sink::new(&plan, &*device, reference, cli.create_output()?)?;
    let window = DeviceMemory::new(&device, Length(plan.round_bytes()))?;
    let length = plan.round_bytes().min(STAGING_BYTES);
    let pinned = PinnedMemory::new(&*device, Length(length))?;
    // SAFETY: no kernel or drive learns the memory's address, so only this slice reaches it.
    let staging = unsafe { slice::from_raw_parts_mut(pinned.pointer(0, length), length as usize) };
    summary::baseline_setup(device.info(), &plan);

    let progress = Progress::new("copying", plan.requests, None);
    let (range, shift) = (&plan.range, plan.block_shift);
    let (mut elapsed, mut requests) = (Duration::ZERO, 0);
    for first in range.clone().step_by((plan.round_bytes() >> shift) as usize) {
        process::check_interrupt()?;
        let end = range.end.min(first + (plan.round_bytes() >> shift));
        let started = Instant::now();
        for offset in (first << shift..end << shift).step_by(staging.len()) {
            let length = staging.len().min(((end << shift) - offset) as usize);
            let (real, padding) =
                staging[..length].split_at_mut(length.min((file.bytes() - offset) as usize));
            mapped.read(offset, real).map_err(|error| error.context(&name))?;
            padding.fill(0);
            window.upload(offset - (first << shift), &staging[..length])?;
        }
        elapsed += started.elapsed();
        requests += (end - first).div_ceil(plan.chunk_blocks());
        progress.show(requests, elapsed);
        if plan.keeps_data {
            let blocks: Vec<_> = (first + 1..=end).step_by(plan.chunk_blocks() as usize).collect();
            sink.take(&window, &blocks)?;
        }
    }
    sink.finish()?;

    let bytes = (range.end - range.start) << shift;
    let measured = Measured { commands: requests, bytes, elapsed, ..Measured::default() };
    let mut report = Report::new(measured, plan.workload(None), Some(device.info()));
    (report.ctrl, report.drive) = (name, DriveKind::File.to_string());
    (report.engine, report.verified) = (Some("mmap".into()), plan.verify);
    report.is_buffered = true;
    report.fio = plan.fio_job(Some(path)).command(&report);
    report.warnings.push("data may have come from the page cache".into());
    Ok(report)
}
