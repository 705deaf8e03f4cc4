//! The machine and the drive, for a report that goes with a bug. It has no serial number or host name.

use nvm_gpu::internals::{
    cuda::DeviceInfo,
    system::{self, Machine},
    volume::Volume,
};
use serde_json::{Value, json};

fn of_drive(drive: &Volume) -> Value {
    let (member, controller) = (&drive.members()[0], drive.members()[0].namespace.controller());
    json!({
        "kind": member.transport().kind().to_string(),
        "id": member.transport().pci_id().map(|id| id.to_string()),
        "model": controller.data().model,
        "firmware": controller.data().firmware,
        "bytes": drive.bytes(),
        "block_size": drive.block_bytes(),
        "max_transfer": drive.max_transfer(),
        "io_boundary": drive.boundary(),
        "queue_pairs": controller.queue_pairs(),
        "queue_entries": controller.capabilities().max_entries,
    })
}

/// The keys are an interface.
pub fn describe(machine: &Machine, gpu: Option<&DeviceInfo>, drive: Option<&Volume>) -> Value {
    let firmware = |name| machine.read(format!("/sys/class/dmi/id/{name}"));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "kernel": system::kernel_release(),
        "cpu": system::cpu_model(),
        "virtual": machine.is_virtual(),
        "vendor": firmware("sys_vendor"),
        "product": firmware("product_name"),
        "bios": firmware("bios_version"),
        "gpu": gpu.map(|gpu| &gpu.name),
        "drive": drive.map(of_drive),
    })
}
