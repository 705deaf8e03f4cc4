//! The NVMe controllers on the PCI bus, and what their drivers have made of them.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use super::{
    Machine, PciAddress, PciDevice,
    sysfs::{names, read},
};
use crate::{Result, error};

/// The helper module's name as a PCI driver.
pub const HELPER_DRIVER: &str = "libnvm helper";
/// VFIO's.
pub const VFIO_DRIVER: &str = "vfio-pci";

const SEE_LIST: &str = "`nvm-ctl list` shows the drives";

/// A namespace that Linux's driver offers as a block device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Its name in `/dev` and `/sys/block`.
    pub name: String,
    /// Its size.
    pub bytes: u64,
}

/// An NVMe controller on the PCI bus.
#[derive(Clone, Debug)]
pub struct PciDrive {
    /// The machine that it is in.
    pub machine: Machine,
    device: PciDevice,
}

/// The block device of a controller's entry: `nvme0n1` itself, or with native multipath, where the
/// entry is a hidden path such as `nvme0c3n1`, the head that all paths share.
fn disk_name(entry: &str) -> Option<String> {
    let (owner, namespace) = entry.strip_prefix("nvme")?.split_once('n')?;
    let subsystem = owner.split('c').next()?;
    Some(format!("nvme{}n{}", subsystem.parse::<u32>().ok()?, namespace.parse::<u32>().ok()?))
}

impl Machine {
    /// Every NVMe controller, whichever driver holds it.
    pub fn drives(&self) -> Vec<PciDrive> {
        let drives = self.devices().into_iter().filter(PciDevice::is_nvme);
        drives.map(|device| PciDrive { machine: self.clone(), device }).collect()
    }

    /// The controller at `address`.
    pub fn drive(&self, address: PciAddress) -> Result<PciDrive> {
        let error = match self.device(address) {
            Some(device) if device.is_nvme() => {
                return Ok(PciDrive { machine: self.clone(), device });
            }
            Some(_) => error!(Invalid, "PCI device {address} is not an NVMe controller"),
            None => error!(Invalid, "there is no PCI device {address}"),
        };
        Err(error.with_help(SEE_LIST))
    }

    /// The controller that has this PCI address, or this among its [`PciDrive::nodes`].
    pub fn find_drive(&self, name: &OsStr) -> Result<PciDrive> {
        if let Some(address) = name.to_str().and_then(PciAddress::parse) {
            return self.drive(address);
        }
        let real = |node: &Path| fs::canonicalize(self.path(node)).ok();
        let wanted = std::path::absolute(name).ok().and_then(|path| real(&path));
        let mut drives = self.drives();
        drives.retain(|drive| wanted.is_some() && drive.nodes().iter().any(|n| real(n) == wanted));
        let name = name.display();
        match &drives[..] {
            [drive] => Ok(drive.clone()),
            [] => Err(error!(Invalid, "{name} is neither a PCI address nor an NVMe drive's node")
                .with_help(SEE_LIST)),
            _ => Err(error!(Invalid, "{name} is reached through {} controllers", drives.len())
                .with_help(format!("name one by its PCI address; {SEE_LIST}"))),
        }
    }
}

impl PciDrive {
    /// Its PCI function.
    pub fn device(&self) -> &PciDevice {
        &self.device
    }

    /// Its address.
    pub fn address(&self) -> PciAddress {
        self.device.address()
    }

    /// Its directory under Linux's driver.
    fn controller(&self) -> Option<PathBuf> {
        let parent = self.device.file("nvme");
        Some(parent.join(names(&parent).first()?))
    }

    /// What Linux's driver knows of it, such as `model`, `serial` or `state`.
    pub fn linux_attribute(&self, name: &str) -> Option<String> {
        let text = read(self.controller()?.join(name))?;
        Some(text.replace(char::is_control, "?"))
    }

    /// Its block devices.
    pub fn disks(&self) -> Vec<Disk> {
        let entries = self.controller().map(names).unwrap_or_default();
        let disk = |name: String| {
            let sectors = self.machine.read(format!("/sys/block/{name}/size"))?;
            Some(Disk { name, bytes: sectors.parse::<u64>().ok()?.saturating_mul(512) })
        };
        entries.iter().filter_map(|entry| disk(disk_name(entry)?)).collect()
    }

    /// Its `/dev/libnvmN`, if the helper module holds it.
    pub fn helper_node(&self) -> Option<PathBuf> {
        Some(Path::new("/dev").join(names(self.device.file("misc")).first()?))
    }

    /// The process that has that node open.
    pub fn helper_holder(&self) -> Option<u32> {
        let name = names(self.device.file("misc")).into_iter().next()?;
        self.device.attribute(&format!("misc/{name}/holder"))?.parse().ok().filter(|&pid| pid != 0)
    }

    /// Its IOMMU group's node, if VFIO holds it.
    pub fn vfio_node(&self) -> Option<PathBuf> {
        let group = self.device.iommu_group()?;
        (self.device.driver()? == VFIO_DRIVER).then(|| format!("/dev/vfio/{group}").into())
    }

    /// The nodes through which a program can use it, partitions aside.
    pub fn nodes(&self) -> Vec<PathBuf> {
        let children = |class: &str| names(self.device.file(class));
        let mut names = [children("nvme"), children("uio")].concat();
        names.extend(self.disks().into_iter().map(|disk| disk.name));
        names.extend(children("vfio-dev").iter().map(|name| format!("vfio/devices/{name}")));
        let nodes = names.iter().map(|name| Path::new("/dev").join(name));
        let nodes = nodes.filter(|node| self.machine.path(node).exists());
        self.helper_node().into_iter().chain(self.vfio_node()).chain(nodes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_path_stands_for_its_head() {
        assert_eq!(disk_name("nvme10n2").unwrap(), "nvme10n2");
        assert_eq!(disk_name("nvme1c12n3").unwrap(), "nvme1n3");
        assert_eq!(
            [disk_name("ng0n1"), disk_name("numa_node"), disk_name("nvme0")],
            [None, None, None]
        );
    }
}
