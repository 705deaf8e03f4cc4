//! The tree that holds `/sys`, `/proc`, `/dev` and `/run`. Tests build their own.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use super::{
    PciAddress, PciDevice,
    sysfs::{names, read},
};

/// A machine, as its kernel describes it.
#[derive(Clone, Debug)]
pub struct Machine {
    root: PathBuf,
}

impl Machine {
    /// The one that we run on.
    pub fn this() -> Self {
        Self::at("/")
    }

    /// The one whose files are under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where its file `absolute` is.
    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root.join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// The trimmed text of its file `absolute`.
    pub fn read(&self, absolute: impl AsRef<Path>) -> Option<String> {
        read(self.path(absolute))
    }

    /// The value in the first line of a file that starts with `key`.
    pub fn field(&self, absolute: &str, key: &str) -> Option<String> {
        super::host::field(self.path(absolute), key)
    }

    /// The PCI function at `address`, if sysfs shows one.
    pub fn device(&self, address: PciAddress) -> Option<PciDevice> {
        PciDevice::at(&self.path(format!("/sys/bus/pci/devices/{address}")))
    }

    /// Every PCI function, in the order of their addresses.
    pub fn devices(&self) -> Vec<PciDevice> {
        let names = names(self.path("/sys/bus/pci/devices"));
        names.iter().filter_map(|name| self.device(PciAddress::parse(name)?)).collect()
    }

    /// The PCI function that a character device belongs to.
    pub fn device_behind(&self, node: &Path) -> Option<PciDevice> {
        let node = fs::metadata(node).ok().filter(|node| node.file_type().is_char_device())?;
        let (major, minor) = (libc::major(node.rdev()), libc::minor(node.rdev()));
        PciDevice::at(&self.path(format!("/sys/dev/char/{major}:{minor}/device")))
    }

    /// Whether it is a virtual machine, whose sysfs hides the real IOMMU and PCIe tree.
    pub fn is_virtual(&self) -> bool {
        let flags = self.field("/proc/cpuinfo", "flags").unwrap_or_default();
        flags.split(' ').any(|flag| flag == "hypervisor")
    }

    /// "process 42 (fio)".
    pub fn describe_process(&self, pid: u32) -> String {
        match self.read(format!("/proc/{pid}/comm")) {
            Some(name) => format!("process {pid} ({})", name.escape_debug()),
            None => format!("process {pid}"),
        }
    }

    /// Each of `nodes` that a process has open, and that process. Without privilege only our own
    /// user's processes show.
    pub fn openers(&self, nodes: &[PathBuf]) -> BTreeSet<(String, String)> {
        let mut openers = BTreeSet::new();
        for pid in self.processes() {
            let descriptors = fs::read_dir(self.path(format!("/proc/{pid}/fd")));
            let files = descriptors.into_iter().flatten().flatten();
            // Only the link is read: a `stat` could hang on someone's network file system.
            for node in files.filter_map(|file| fs::read_link(file.path()).ok()) {
                if nodes.contains(&node) {
                    openers.insert((node.display().to_string(), self.describe_process(pid)));
                }
            }
        }
        openers
    }

    /// The ids of the processes that we can see.
    pub fn processes(&self) -> Vec<u32> {
        names(self.path("/proc")).iter().filter_map(|name| name.parse().ok()).collect()
    }
}
