//! The lines on stderr. Those that libnvm has keep their labels and order.

use nvm_gpu::internals::{
    cuda::DeviceInfo, queue::GpuQueues, spec::PAGE, units::Bytes, volume::Volume,
};

use super::{plan::Plan, scope::Scope};
use crate::report::{self, Report, line};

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

pub fn route(drive: &Volume, queues: &GpuQueues, scope: Scope) {
    let (name, kind) = (drive.name(), drive.kind().to_string());
    let kind = if kind == name { String::new() } else { format!("{kind}, ") };
    line("Drive", format!("{name} ({kind}{})", Bytes(drive.bytes())));
    line("Path", format!("{} ({})", queues.path(), queues.reason()));
    let (count, depth) = (queues.descriptor().queues, queues.descriptor().cids);
    line("Queues", format!("{count} of depth {depth}, {} doorbells", queues.doorbell()));
    line("Queue scope", scope);
}

pub fn results(reports: &[Report]) {
    let report = &reports[0];
    report::warnings(reports);
    report::details(report);
    line("Event time elapsed", format!("{:.3} µs", report.seconds * 1e6));
    line(
        "Estimated bandwidth",
        format!("{:.3} MiB/s", report.bytes_per_second / f64::from(1 << 20)),
    );
}
