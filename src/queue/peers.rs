//! Which peer-to-peer transfers the PCIe tree between a GPU and a drive can be trusted with.

use crate::{
    Result,
    cuda::DeviceInfo,
    error,
    nvme::volume::Volume,
    system::{IommuDomain, Machine, PciAddress, PciDevice, Turn},
};

/// What a route carries well, from best to worst. Each that rules something out says why.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerSupport {
    /// A switch passes reads and writes, or no PCIe bus is involved.
    Full,
    /// A host bridge passes writes well, and reads slowly.
    SlowReads,
    /// Writes pass between two host bridges, and reads often do not.
    WritesOnly(String),
    /// Even writes may be slow or lost.
    Unreliable(String),
}

impl PeerSupport {
    /// That of the volume's worst member.
    pub fn of(machine: &Machine, gpu: &DeviceInfo, volume: &Volume) -> Self {
        let Some(gpu) = &gpu.pci_address else { return Self::Full };
        let drives = volume.transports().filter_map(|transport| transport.pci_address());
        let of_drive = |drive| match (machine.device(drive), find(machine, gpu)) {
            (Some(drive), Some(gpu)) => Self::between(&drive, &gpu),
            _ => Self::SlowReads,
        };
        drives.map(of_drive).max().unwrap_or(Self::Full)
    }

    /// That of one drive.
    pub fn between(drive: &PciDevice, gpu: &PciDevice) -> Self {
        let (turn, name) = (Turn::between(drive, gpu), drive.address());
        if let (Some(own), Some(other)) = (drive.max_payload(), gpu.max_payload())
            && own != other
        {
            let why = format!("the Max Payload Size of {name} is {own}, and the GPU's {other}");
            return Self::Unreliable(why);
        }
        let why = |what| format!("{name} reaches the GPU {turn}, where {what}");
        match turn {
            Turn::Switch(_) => Self::Full,
            Turn::HostBridge => Self::SlowReads,
            Turn::BetweenHostBridges => Self::WritesOnly(why("peer reads are unreliable")),
            Turn::BetweenNodes(..) => Self::Unreliable(why("peer DMA is slow or unreliable")),
        }
    }
}

fn find(machine: &Machine, address: &str) -> Option<PciDevice> {
    machine.device(PciAddress::parse(address)?)
}

/// An error unless the GPU's bus addresses are known to be physical addresses.
///
/// NVIDIA's driver gives the GPU the physical address of another device's BAR, and makes no IOMMU
/// mapping for it. In a translating domain, a store there may land in someone's live mapping.
pub fn check_untranslated(machine: &Machine, gpu: &DeviceInfo) -> Result<()> {
    // Unless it plays a device on the bus, the simulator's stores are the CPU's.
    if gpu.is_simulator() && gpu.pci_address.is_none() {
        return Ok(());
    }
    let device = gpu.pci_address.as_deref().and_then(|address| find(machine, address));
    let why = match device.map(|device| device.iommu_domain()) {
        Some(IommuDomain::Absent | IommuDomain::Identity) => return Ok(()),
        Some(IommuDomain::Translated(_)) => "the IOMMU translates its addresses",
        Some(IommuDomain::Unknown) | None => "sysfs does not show its IOMMU domain",
    };
    Err(error!(Unsupported, "the GPU must not write the drive's doorbells: {why}")
        .with_help("boot with iommu=pt; until then a CPU thread relays the doorbells"))
}
