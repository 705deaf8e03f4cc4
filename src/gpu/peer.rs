//! GPU memory that a drive reads and writes.

use std::sync::Arc;

use super::{Device, DeviceMemory};
use crate::{
    Result,
    dma::{Contiguity, Length, Mapping},
    driver::{Namespace, PeerRing},
    transport::{DriveKind, Transport},
};

/// Zeroed GPU memory and the drive's view of it.
pub struct PeerMemory {
    /// Declared first, so that the drive loses the memory before it is freed.
    pub mapping: Mapping,
    /// The GPU's view.
    pub memory: DeviceMemory,
}

impl PeerMemory {
    /// Allocates and maps. Where the drive cannot reach the GPU, the error's kind is `Unsupported`.
    pub fn new(
        device: &Arc<dyn Device>,
        transport: &dyn Transport,
        length: Length,
        contiguity: Contiguity,
    ) -> Result<Self> {
        if transport.kind() == DriveKind::Pcie {
            device.info().check_peer_dma()?;
        }
        let memory = DeviceMemory::new(device, length)?;
        Ok(Self { mapping: transport.map_peer(&memory.as_peer(), contiguity)?, memory })
    }
}

/// Zeroed GPU memory that every member of a namespace can reach.
pub struct SharedPeerMemory {
    /// Each member's view. Declared first, so that they lose the memory before it is freed.
    pub mappings: Vec<Mapping>,
    /// The GPU's view.
    pub memory: DeviceMemory,
}

impl SharedPeerMemory {
    /// As [`PeerMemory::new`].
    pub fn new(
        device: &Arc<dyn Device>,
        namespace: &Namespace,
        length: Length,
        contiguity: Contiguity,
    ) -> Result<Self> {
        let first = &**namespace.controller().transport();
        let PeerMemory { mapping, memory } = PeerMemory::new(device, first, length, contiguity)?;
        let others = namespace.controllers().skip(1);
        let others = others.map(|other| other.transport().map_peer(&memory.as_peer(), contiguity));
        let mappings = [Ok(mapping)].into_iter().chain(others).collect::<Result<_>>()?;
        Ok(Self { mappings, memory })
    }
}

impl PeerRing for PeerMemory {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.memory.upload(offset, bytes)
    }
}
