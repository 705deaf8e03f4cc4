//! GPU memory that a drive reads and writes.

use std::sync::Arc;

use super::{Device, DeviceMemory};
use crate::{
    Result,
    dma::{Contiguity, Length, Mapping},
    driver::PeerRing,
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

impl PeerRing for PeerMemory {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.memory.upload(offset, bytes)
    }
}
