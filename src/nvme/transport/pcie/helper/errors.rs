//! Each errno of `include/nvm/ioctl.h`, as a cause and a remedy.

use std::{io, path::Path};

use nix::errno::Errno;

use crate::{
    Error, error, nvme::transport::pcie::backend::over_memlock, system::Machine, units::Bytes,
};

pub const REBUILD: &str =
    "build the module of this version with `make -C kmod`, and load it with scripts/insmod.sh";
const BUG: &str = "this is a bug in nvm-gpu; please report it";

fn errno_of(cause: &io::Error) -> Errno {
    Errno::from_raw(cause.raw_os_error().unwrap_or(0))
}

/// What any request can fail with.
pub fn request(errno: Errno) -> Error {
    match errno {
        Errno::ENODEV => {
            error!(Controller, "the drive is gone, or is being unbound, or its server has ended")
                .with_help("see `nvm-ctl list`, and look for PCIe errors in dmesg")
        }
        Errno::ENOTTY | Errno::ENOSYS => {
            error!(Unsupported, "the module does not know our requests; it may be libnvm's own")
                .with_help(REBUILD)
        }
        Errno::EFAULT => error!(Os, "the module was given a bad pointer").with_help(BUG),
        _ => Error::os("the helper module refused", errno),
    }
}

/// Of stopping or allowing DMA.
pub fn control(errno: Errno) -> Error {
    match errno {
        Errno::EIO => error!(Controller, "the controller can be neither disabled nor reset")
            .with_help("power-cycle the drive; dmesg has the details"),
        _ => request(errno),
    }
}

pub fn open(cause: io::Error, node: &Path) -> Error {
    match errno_of(&cause) {
        Errno::ENOENT | Errno::ENXIO => error!(Invalid, "the helper module has no such drive")
            .with_help("`scripts/insmod.sh ADDRESS` loads it and binds one; see `nvm-ctl list`"),
        Errno::EACCES => error!(Os, "this user may not open {}", node.display())
            .with_help("run as root, or give the node to the user with a udev rule"),
        Errno::EPERM => error!(Os, "that needs CAP_SYS_RAWIO, since a drive can reach any memory")
            .with_help("run as root, or load the module with unprivileged=1"),
        Errno::EBUSY => {
            let machine = Machine::this();
            let drive = machine.device_behind(node).and_then(|it| machine.drive(it.address()).ok());
            let holder = drive.and_then(|drive| drive.helper_holder());
            let unknown = "another process, or a client of a server that has ended,";
            let holder = holder.map_or(unknown.into(), |pid| machine.describe_process(pid));
            error!(Os, "{holder} has it open").with_help(
                "wait for that one, or end it; `nvm-ctl serve` lets processes share a drive",
            )
        }
        errno => control(errno),
    }
}

pub fn map(cause: io::Error) -> Error {
    let error = match errno_of(&cause) {
        Errno::EINVAL => error!(Os, "the module finds the range outside it").with_help(BUG),
        Errno::EBUSY => error!(Os, "another process has mapped it through this open file")
            .with_help("open the drive after fork, not before"),
        errno => request(errno),
    };
    error.context("cannot map BAR0")
}

fn any_pin(errno: Errno) -> Error {
    match errno {
        Errno::EINVAL => error!(Invalid, "the range is misaligned, or longer than 512 GiB")
            .with_help("use several smaller buffers"),
        Errno::ENOMEM => error!(OutOfMemory, "the kernel is out of memory")
            .with_help("use a smaller buffer, or free some memory"),
        Errno::EADDRNOTAVAIL => {
            error!(OutOfMemory, "the IOMMU has no room, or DMA would go through a bounce buffer")
                .with_help("use a smaller buffer, or boot without swiotlb=force")
        }
        _ => request(errno),
    }
}

pub fn host_pin(errno: Errno) -> Error {
    match errno {
        Errno::EDQUOT => over_memlock(),
        Errno::EFAULT => error!(Os, "it is not writable memory that can stay pinned")
            .with_help("use anonymous memory or huge pages, not a mapped file"),
        _ => any_pin(errno),
    }
}

/// `pinned` is what this drive already has of the GPU's BAR1.
pub fn gpu_pin(errno: Errno, bar1: Option<u64>, pinned: u64) -> Error {
    let (error, remedy) = match errno {
        Errno::ENOSPC => {
            let size = bar1.map_or("full".into(), |bytes| Bytes(bytes).to_string());
            let error =
                error!(OutOfMemory, "BAR1 is {size}, {} in use by this drive", Bytes(pinned));
            (error, "use a smaller buffer, enable resizable BAR")
        }
        Errno::ENOPKG => (
            error!(Unsupported, "the helper module was built without nv-p2p"),
            "rebuild it with NVIDIA's nv-p2p.h",
        ),
        Errno::ENXIO => (
            error!(Unsupported, "NVIDIA's open kernel driver is not loaded"),
            "install the open driver (535.146.02, 550.40.07 or later) in place of the closed one",
        ),
        Errno::EOPNOTSUPP => (
            error!(Unsupported, "NVIDIA's driver has no persistent pins for this GPU and drive"),
            "use a data-centre GPU without MIG or vGPU, under the drive's PCIe switch",
        ),
        Errno::EPROTO => (
            error!(Unsupported, "the helper module does not know this NVIDIA driver's page tables"),
            "update nvm-gpu and its module",
        ),
        Errno::EFAULT => (
            error!(
                Unsupported,
                "NVIDIA's driver does not know it as one allocation that it can pin"
            ),
            "check with `nvm-ctl doctor` that the GPU has GPUDirect RDMA",
        ),
        Errno::EIO => (error!(Gpu, "NVIDIA's driver failed"), "look in dmesg for its reason"),
        _ => return any_pin(errno),
    };
    error.with_help(format!(
        "{remedy}, or use the staged path (--path=staged, or the option `path`)"
    ))
}

/// Of importing a dma-buf.
pub fn import(errno: Errno) -> Error {
    match errno {
        Errno::EREMOTEIO => error!(Unsupported, "the GPU's driver does not map it for this drive"),
        Errno::EPROTO => error!(Unsupported, "the GPU's driver gave addresses that lead nowhere"),
        _ => any_pin(errno),
    }
}

/// For GPU memory that could be pinned neither by nv-p2p nor as a dma-buf.
pub fn both_ways(by_nv_p2p: &Error, as_dma_buf: &Error) -> Error {
    let (first, second) = (by_nv_p2p.message(), as_dma_buf.message());
    let help = as_dma_buf.help().or(by_nv_p2p.help()).unwrap_or(BUG);
    error!(Unsupported, "{first}; and as a dma-buf, {second}").with_help(help)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_documented_failure_of_a_pin_has_its_own_cause_and_a_remedy() {
        let header = include_str!("../../../../../include/nvm/ioctl.h");
        let (_, list) = header.split_once("The errors are:").unwrap();
        let lines = list.split_once("*/").unwrap().0.lines();
        let lines: Vec<_> = lines.filter_map(|line| line.strip_prefix(" *   E")).collect();
        let messages = lines.iter().map(|line| {
            let name = format!("E{}", line.split(' ').next().unwrap());
            let mut all = (1..134).map(Errno::from_raw);
            let errno = all.find(|errno| format!("{errno:?}") == name).unwrap();
            let error =
                if line.contains("GPU:") { gpu_pin(errno, None, 0) } else { host_pin(errno) };
            assert!(error.help().is_some(), "{name}");
            error.message().to_owned()
        });
        assert!(lines.len() > 10);
        assert_eq!(messages.collect::<BTreeSet<_>>().len(), lines.len());
    }
}
