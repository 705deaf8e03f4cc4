//! A GPU, a drive, and the PCIe route between them.

use nvm_gpu::internals::{
    system::{
        HELPER_DRIVER, IommuDomain, Machine, PciAddress, PciDevice, PciDrive, Turn, VFIO_DRIVER,
    },
    units::Bytes,
};

use super::Check;
use crate::machine::{
    holders::holders,
    topology::{self, Link, Route},
};

/// A BAR1 below this has not been resized.
const ROOMY_BAR1: u64 = 1 << 30;

/// What must be added to anything that a virtual machine says about its buses.
fn caveat(machine: &Machine) -> &'static str {
    if machine.is_virtual() { "; this is a virtual machine, and its host may differ" } else { "" }
}

fn rate(link: Link) -> String {
    format!("{link}, at most {:.2} GB/s", link.bytes_per_second() as f64 / 1e9)
}

fn iommu(machine: &Machine, device: &PciDevice, is_gpu: bool) -> Check {
    const NAME: &str = "iommu";
    let say = |what: &str| format!("{what}{}", caveat(machine));
    match device.iommu_domain() {
        _ if device.driver().as_deref() == Some(VFIO_DRIVER) => {
            Check::ok(NAME, say("translated, in a domain that VFIO makes"))
        }
        IommuDomain::Absent => Check::ok(NAME, say("behind no IOMMU that the kernel drives")),
        IommuDomain::Identity => Check::ok(NAME, say("identity-mapped")),
        IommuDomain::Unknown => Check::skip(NAME, "behind an IOMMU whose mode sysfs does not show"),
        IommuDomain::Translated(kind) if is_gpu => Check::warn(
            NAME,
            format!("translated ({kind}), so a CPU thread must relay the GPU's doorbell writes"),
            "boot with iommu=pt",
        ),
        IommuDomain::Translated(kind) => Check::ok(NAME, say(&format!("translated ({kind})"))),
    }
}

fn link(machine: &Machine, device: &PciDevice) -> Check {
    const NAME: &str = "link";
    let Some(narrowest) = topology::narrowest_link(device) else {
        return Check::skip(NAME, "sysfs does not show its speed");
    };
    let node = device.numa_node().map(|node| format!(", on NUMA node {node}")).unwrap_or_default();
    let now =
        topology::link(device).filter(|now| now.bytes_per_second() < narrowest.bytes_per_second());
    let now = now.map(|now| format!(", and {now} at the moment")).unwrap_or_default();
    let message = format!("{}{now}{node}", rate(narrowest));
    match topology::best_link(device) {
        _ if machine.is_virtual() => Check::ok(NAME, message + caveat(machine)),
        Some(best) if best.bytes_per_second() > narrowest.bytes_per_second() => {
            let help = "for its full rate, move it to a wider or faster slot";
            Check::warn(NAME, format!("{message}; it supports {best}"), help)
        }
        _ => Check::ok(NAME, message),
    }
}

fn bar1(gpu: &PciDevice) -> Check {
    const NAME: &str = "bar1";
    let Some(bytes) = gpu.bar1_bytes() else { return Check::skip(NAME, "sysfs does not show it") };
    let message = format!("{}, which bounds the direct path's buffers", Bytes(bytes));
    if bytes >= ROOMY_BAR1 {
        return Check::ok(NAME, message);
    }
    Check::warn(NAME, message, "enable resizable BAR and decoding above 4 GiB in the firmware")
}

/// BAR1, the IOMMU domain and the link of the GPU at `address`.
pub fn check_gpu(machine: &Machine, address: PciAddress) -> Vec<Check> {
    let checks = match machine.device(address) {
        Some(gpu) => [bar1(&gpu), iommu(machine, &gpu, true), link(machine, &gpu)],
        None => ["bar1", "iommu", "link"].map(|name| Check::skip(name, "the GPU is not in sysfs")),
    };
    checks.map(|check| check.about(address)).into()
}

fn binding(drive: &PciDrive) -> Check {
    const NAME: &str = "drive";
    let (driver, bind) = (drive.device().driver(), format!("`nvm-ctl bind {}`", drive.address()));
    let holders: Vec<_> = holders(drive).iter().map(ToString::to_string).collect();
    let held = format!("held by {}", driver.as_deref().unwrap_or("no driver"));
    let message = [std::slice::from_ref(&held), &holders].concat().join("; ");
    match driver.as_deref() {
        Some(HELPER_DRIVER) => Check::ok(NAME, message),
        Some(VFIO_DRIVER) => {
            let message = format!("{message}; VFIO allows only the staged path");
            Check::warn(NAME, message, format!("{bind} gives it to the helper module"))
        }
        _ if holders.is_empty() => {
            Check::warn(NAME, message, format!("if it is spare, run {bind}"))
        }
        _ => Check::warn(NAME, message, "it is in use; its files can be read on the staged path"),
    }
}

/// The driver, the IOMMU domain and the link of a drive.
pub fn check_drive(machine: &Machine, drive: &PciDrive) -> Vec<Check> {
    let device = drive.device();
    let checks = [binding(drive), iommu(machine, device, false), link(machine, device)];
    checks.map(|check| check.about(drive.address())).into()
}

fn acs(machine: &Machine, route: &Route) -> Check {
    const NAME: &str = "acs";
    let states: Option<Vec<_>> = route.ports.iter().map(PciDevice::acs_redirects).collect();
    let Some(states) = states else {
        return Check::skip(NAME, "only root can read the ports' ACS settings");
    };
    let redirecting = route.ports.iter().zip(states).filter(|(_, redirects)| *redirects);
    let ports: Vec<_> = redirecting.map(|(port, _)| port.address().to_string()).collect();
    let found = format!("ACS sends peer traffic to the root complex at {}", ports.join(", "));
    match route.turn {
        _ if ports.is_empty() => Check::ok(
            NAME,
            format!("no port on the route redirects peer traffic{}", caveat(machine)),
        ),
        Turn::Switch(_) => Check::warn(
            NAME,
            found,
            "if nothing relies on isolating these devices, boot with iommu=pt and \
             pci=disable_acs_redir=PORT for each",
        ),
        _ => Check::ok(NAME, format!("{found}, where this route goes anyway")),
    }
}

fn max_payload(machine: &Machine, drive: &PciDevice, gpu: &PciDevice) -> Check {
    const NAME: &str = "max-payload";
    match (drive.max_payload(), gpu.max_payload()) {
        (Some(drive), Some(gpu)) if drive == gpu => {
            Check::ok(NAME, format!("{drive} bytes at both ends{}", caveat(machine)))
        }
        (Some(drive), Some(gpu)) => Check::warn(
            NAME,
            format!("{drive} bytes, and the GPU's is {gpu}; a packet that is too large is fatal"),
            "set both alike in the firmware, or boot with pci=pcie_bus_peer2peer",
        ),
        _ => Check::skip(NAME, "only root can read it, and only of PCI Express devices"),
    }
}

/// The route from a drive to a GPU, and the settings on it.
pub fn check_route(machine: &Machine, drive: &PciDevice, gpu: &PciDevice) -> Vec<Check> {
    const NAME: &str = "route";
    const MOVE: &str = "peer DMA may be slow or dropped there; put both under one PCIe switch";
    let route = Route::between(drive, gpu);
    let ceiling = route.narrowest.map(|link| format!("; {}", rate(link))).unwrap_or_default();
    let message = format!("to GPU {} {}{ceiling}{}", gpu.address(), route.turn, caveat(machine));
    let way = match route.turn {
        Turn::Switch(_) | Turn::HostBridge => Check::ok(NAME, message),
        Turn::BetweenHostBridges | Turn::BetweenNodes(..) => Check::warn(NAME, message, MOVE),
    };
    [way, acs(machine, &route), max_payload(machine, drive, gpu)]
        .map(|check| check.about(drive.address()))
        .into()
}
