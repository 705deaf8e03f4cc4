//! One PCI function in sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    PciAddress, PciId,
    sysfs::{link_name, names, read},
};

/// What an IOMMU does with a function's DMA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IommuDomain {
    /// The kernel drives no IOMMU for it.
    Absent,
    /// Bus addresses are physical addresses.
    Identity,
    /// It reaches only what has been mapped. The kernel's name for the kind is inside.
    Translated(String),
    /// There is an IOMMU, and the kernel does not say more.
    Unknown,
}

/// A PCI function. Every question is put to sysfs when it is asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciDevice {
    address: PciAddress,
    directory: PathBuf,
}

fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

impl PciDevice {
    /// The function whose directory `path` is or leads to.
    pub fn at(path: &Path) -> Option<Self> {
        let directory = fs::canonicalize(path).ok()?;
        Some(Self { address: PciAddress::parse(directory.file_name()?.to_str()?)?, directory })
    }

    /// Its address.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// The path of one of its attributes.
    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.join(name)
    }

    /// The trimmed text of one of its attributes.
    pub fn attribute(&self, name: &str) -> Option<String> {
        read(self.file(name))
    }

    /// Its vendor and device.
    pub fn id(&self) -> Option<PciId> {
        let number = |name| Some(hexadecimal(&self.attribute(name)?)? as u16);
        Some(PciId(number("vendor")?, number("device")?))
    }

    fn class(&self) -> Option<u64> {
        hexadecimal(&self.attribute("class")?)
    }

    /// Whether it is an NVMe controller.
    pub fn is_nvme(&self) -> bool {
        self.class() == Some(0x01_08_02)
    }

    /// Whether it is a GPU of NVIDIA's.
    pub fn is_nvidia_gpu(&self) -> bool {
        self.class().is_some_and(|class| class >> 16 == 3)
            && self.id().is_some_and(|PciId(vendor, _)| vendor == 0x10de)
    }

    /// The driver that holds it.
    pub fn driver(&self) -> Option<String> {
        link_name(self.file("driver"))
    }

    /// The only driver that may take it.
    pub fn driver_override(&self) -> Option<String> {
        self.attribute("driver_override").filter(|name| !name.is_empty() && name != "(null)")
    }

    /// Its NUMA node, on a machine that has several.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")?.parse().ok()
    }

    /// The CPUs of its NUMA node.
    pub fn local_cpus(&self) -> Option<Vec<usize>> {
        let mut cpus = Vec::new();
        for part in self.attribute("local_cpulist")?.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(cpus)
    }

    /// The size of the window that NVIDIA calls BAR1. It is the second memory BAR, which has the
    /// index 2 where the first takes 64 bits.
    pub fn bar1_bytes(&self) -> Option<u64> {
        const IORESOURCE_MEM: u64 = 0x200;
        let table = self.attribute("resource")?;
        let mut sizes = table.lines().take(6).filter_map(|line| {
            let mut numbers = line.split(' ').map(hexadecimal);
            let (start, end, flags) = (numbers.next()??, numbers.next()??, numbers.next()??);
            (flags & IORESOURCE_MEM != 0 && end > start).then(|| (end - start).saturating_add(1))
        });
        sizes.nth(1)
    }

    /// The number of its IOMMU group.
    pub fn iommu_group(&self) -> Option<u32> {
        link_name(self.file("iommu_group"))?.parse().ok()
    }

    /// The other functions in that group.
    pub fn iommu_neighbours(&self) -> Vec<Self> {
        let group = self.file("iommu_group/devices");
        let members = names(&group).into_iter().filter_map(|name| Self::at(&group.join(name)));
        members.filter(|member| member != self).collect()
    }

    /// What the IOMMU does with its DMA.
    pub fn iommu_domain(&self) -> IommuDomain {
        match self.attribute("iommu_group/type").as_deref() {
            _ if self.iommu_group().is_none() => IommuDomain::Absent,
            None | Some("unknown") => IommuDomain::Unknown,
            Some("identity") => IommuDomain::Identity,
            Some(kind) => IommuDomain::Translated(kind.into()),
        }
    }

    /// The bridges above it, from the root port down, and then itself.
    pub fn chain(&self) -> Vec<Self> {
        let mut chain: Vec<_> = self.directory.ancestors().filter_map(Self::at).collect();
        chain.reverse();
        chain
    }

    /// The name of the host bridge above it, such as `pci0000:00`.
    pub fn host_bridge(&self) -> Option<&str> {
        let mut parts = self.directory.iter().filter_map(|part| part.to_str());
        parts.find(|part| part.starts_with("pci") && part.contains(':'))
    }
}
