//! The lines on stderr. Those that libnvm has keep their labels and order.

use std::io;

use nvm_gpu::{
    Error, Result,
    gpu::{DeviceInfo, GpuQueues},
    spec::PAGE,
    storage::Drive,
    transport::DriveKind,
    units::Bytes,
};

use super::{
    cli::Rw,
    plan::{Plan, Workload},
    stats::StatsTable,
};
use crate::{
    process::say,
    report::{Report, line},
};

fn device_line(device: &DeviceInfo) {
    match (device.index, &device.pci_address) {
        (Some(index), Some(address)) => {
            line("CUDA device", format!("{index} {} ({address})", device.name))
        }
        _ => line("CUDA device", &device.name),
    }
}

fn known(value: Option<impl ToString>) -> String {
    value.map_or("as many as the time allows".into(), |value| value.to_string())
}

fn workload_lines(plan: &Plan) {
    let pages = |bytes: u64| bytes as f64 / PAGE as f64;
    line("Number of threads", plan.threads);
    line("Chunks per thread", known(plan.rounds()));
    line("Pages per chunk", pages(plan.chunk_bytes));
    line(
        "Total number of pages",
        known(plan.blocks().map(|blocks| pages(blocks << plan.block_shift))),
    );
}

pub fn setup(device: &DeviceInfo, plan: &Plan) {
    device_line(device);
    line("Controller page size", format!("{PAGE} B"));
    line("Namespace block size", format!("{} B", 1 << plan.block_shift));
    workload_lines(plan);
    line("Total number of blocks", known(plan.blocks()));
    line("Double buffering", if plan.double_buffer { "yes" } else { "no" });
}

pub fn baseline_setup(device: &DeviceInfo, plan: &Plan) {
    device_line(device);
    line("Controller page size", format!("{PAGE} B"));
    line("Assumed block size", format!("{} B", 1 << plan.block_shift));
    workload_lines(plan);
    line("Double buffering", "no");
}

pub fn route(drive: &Drive, queues: &GpuQueues) {
    let (name, kind) =
        (drive.namespace().controller().name(), drive.transport().kind().to_string());
    let kind = if kind == name { String::new() } else { format!("{kind}, ") };
    line("Drive", format!("{name} ({kind}{})", Bytes(drive.bytes())));
    line("Path", format!("{} ({})", queues.path(), queues.reason()));
    let (count, depth) = (queues.descriptor().queues, queues.descriptor().ids);
    line("Queues", format!("{count} of depth {depth}, {} doorbells", queues.doorbell()));
}

/// What a reader must know to take the rate for what it is.
pub fn warnings(
    device: &DeviceInfo,
    plan: &Plan,
    kind: DriveKind,
    engine: Option<&str>,
) -> Vec<String> {
    let engine = engine.unwrap_or_default();
    let crowded = plan.duration.is_some()
        && plan.launch_rounds().is_none()
        && plan.threads > device.resident_threads;
    let warnings = [
        (device.is_host(), "the host build ran on CPU threads; its rate says nothing about a GPU"),
        (kind == DriveKind::Emu, "emu is not a drive: this rate is the queue's and the CPU's"),
        (kind == DriveKind::EmuGpu, "emu-gpu is not a drive: this rate is the queue's"),
        (engine.contains("mmap"), "data came from the page cache, not from the disk"),
        (
            engine.contains("pread") && !engine.contains("mmap"),
            "data may have come from the page cache",
        ),
        (
            plan.is_file && plan.rw != Rw::Read,
            "the time leaves out the flush, so writes may have reached only a cache",
        ),
        (crowded, "not all threads fit the GPU at once; those that had to wait made no request"),
    ];
    warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect()
}

/// With `json`, stdout is kept for that alone.
pub fn results(report: &Report<Workload>, stats: StatsTable, json: bool) -> Result<()> {
    report.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    if let Some(engine) = report.engine.as_ref().filter(|_| report.drive == "file") {
        line("Engine", engine);
    }
    line("Verified", if report.verified { "yes" } else { "no" });
    line(
        "Commands",
        format!("{} ({:.0} per second)", report.commands, report.per_second(report.commands)),
    );
    if report.ordering_commands > 0 {
        line("Ordering reads", report.ordering_commands);
    }
    if let Some(latency) = report.latency_ns {
        let parts = [
            ("p50", latency.p50),
            ("p99", latency.p99),
            ("p99.9", latency.p999),
            ("max", latency.max),
        ];
        line(
            "Latency",
            parts.map(|(name, ns)| format!("{name} {:.1} µs", ns as f64 / 1e3)).join(", "),
        );
    }
    let printed =
        if json { stats.print(&mut io::stderr()) } else { stats.print(&mut io::stdout()) };
    printed.map_err(|cause| Error::os("cannot print the --stats table", cause))?;
    line("Event time elapsed", format!("{:.3} µs", report.elapsed.as_secs_f64() * 1e6));
    line(
        "Estimated bandwidth",
        format!("{:.3} MiB/s", report.per_second(report.bytes) / f64::from(1 << 20)),
    );
    Ok(())
}
