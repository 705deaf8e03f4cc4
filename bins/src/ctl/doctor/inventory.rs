//! The checks that open no drive.

use std::sync::Arc;

use nvm_gpu::{
    Result,
    internals::{
        cuda::{Device, DeviceInfo},
        system::{Machine, PciAddress, PciDevice},
        volume::Target,
    },
};

use crate::machine::preflight::{self, Check, Status};

/// Which tier serves files on the GPU, and the attributes that decide it.
fn file_tier(gpu: &DeviceInfo) -> Check {
    let tier = match gpu.check_pins() {
        Ok(()) => "by list, and in place where they are pinned".into(),
        Err(refusal) => format!("by list alone, since {}", refusal.message()),
    };
    let attributes = format!(
        "read-only registration {}, pageable access {}, host page tables {}",
        u8::from(gpu.registers_read_only),
        u8::from(gpu.pageable_access),
        u8::from(gpu.uses_host_page_tables),
    );
    let message = format!("files are served {tier} ({attributes})");
    match gpu.check_registration() {
        Ok(()) => Check::ok("files", message),
        Err(_) => Check::warn(
            "files",
            message,
            "tables and loads work on files; nothing that needs queues does",
        ),
    }
}

/// What CUDA says of the GPU.
fn abilities(gpu: &DeviceInfo) -> Vec<Check> {
    let Some(index) = gpu.index else {
        let message = format!("{}: what follows shows nothing about a GPU", gpu.name);
        return vec![Check::new("gpu", Status::Warn, message), file_tier(gpu)];
    };
    let peer_dma = if gpu.peer_dma {
        Check::ok("gpudirect", "it has GPUDirect RDMA")
    } else {
        let help = "the direct path needs a data-centre or workstation GPU; the staged path works";
        Check::warn("gpudirect", "it has no GPUDirect RDMA", help)
    };
    let ordering = if gpu.orders_peer_writes {
        "it orders a peer's writes"
    } else {
        "it does not order a peer's writes, so the direct path adds ordering reads"
    };
    let checks = [
        Check::ok("gpu", format!("GPU {index}, {}", gpu.name)),
        peer_dma,
        Check::ok("ordering", ordering),
        file_tier(gpu),
    ];
    checks.map(|check| Check { subject: gpu.pci_address.clone(), ..check }).into()
}

/// `asked` is whether the GPU was named. With a `target`, other drives are left out.
pub fn checks(
    machine: &Machine,
    gpu: &Result<Arc<dyn Device>>,
    asked: bool,
    target: Option<&Target>,
) -> Vec<Check> {
    let cuda_works = gpu.as_ref().is_ok_and(|gpu| !gpu.info().is_simulator());
    let mut checks = vec![preflight::check_nvidia_driver(machine, cuda_works)];
    let gpu_address = match gpu {
        Ok(gpu) => {
            checks.extend(abilities(gpu.info()));
            gpu.info().pci_address.as_deref().and_then(PciAddress::parse)
        }
        Err(error) => {
            checks.push(Check::of_error(
                "gpu",
                if asked { Status::Fail } else { Status::Warn },
                error,
            ));
            // The hardware can be judged before its driver is installed.
            machine.devices().iter().find(|it| it.is_nvidia_gpu()).map(PciDevice::address)
        }
    };
    checks
        .extend(gpu_address.into_iter().flat_map(|address| preflight::check_gpu(machine, address)));
    checks.extend(preflight::check_host(machine));

    let mut drives = machine.drives();
    if drives.is_empty() && target.is_none() {
        let help = "the direct path needs one; files and block devices work on the staged path";
        checks.push(Check::warn("drive", "there is no NVMe drive on the PCI bus", help));
    }
    drives.retain(|drive| match target {
        Some(Target::Pci(address)) => drive.address() == *address,
        Some(Target::Node(node)) => machine.device_behind(node).as_ref() == Some(drive.device()),
        Some(_) => false,
        None => true,
    });
    let gpu = gpu_address.and_then(|address| machine.device(address));
    for drive in &drives {
        checks.extend(preflight::check_drive(machine, drive));
        checks.extend(
            gpu.iter().flat_map(|gpu| preflight::check_route(machine, drive.device(), gpu)),
        );
    }
    checks
}
