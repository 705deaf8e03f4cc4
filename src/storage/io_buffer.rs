//! The data of commands that the CPU issues: in host memory, or in a GPU's by either path.

use std::{slice, sync::Arc};

use super::Drive;
use crate::{
    ErrorKind, Result,
    dma::{Contiguity, Length, Mapping},
    driver::{SharedRegion, StripeQueue},
    error,
    gpu::{Device, DeviceMemory, Path, Shared, SharedPeerMemory},
    spec::PAGE,
    transport::DriveKind,
};

enum Home {
    Host(SharedRegion),
    Direct(SharedPeerMemory),
    /// The drive uses `region`, and the CPU copies between that and the GPU.
    Staged {
        _pinned: Shared,
        region: SharedRegion,
        memory: DeviceMemory,
        why: String,
    },
}

/// A zeroed buffer.
pub struct IoBuffer(Home);

impl IoBuffer {
    /// In host memory, or on `device`: there the drive writes it if it can.
    pub fn new(drive: &Drive, device: Option<&Arc<dyn Device>>, length: Length) -> Result<Self> {
        let region = || drive.namespace().allocate(length.padded(PAGE)?, Contiguity::Any);
        let Some(device) = device else { return Ok(Self(Home::Host(region()?))) };
        Ok(Self(match SharedPeerMemory::new(device, drive.namespace(), length, Contiguity::Any) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let (region, memory, why) =
                    (region()?, DeviceMemory::new(device, length)?, error.message().into());
                Home::Staged { _pinned: device.share(&region.memory)?, region, memory, why }
            }
            peer => Home::Direct(peer?),
        }))
    }

    /// What each member's commands name.
    pub fn mappings(&self) -> &[Mapping] {
        match &self.0 {
            Home::Host(region) | Home::Staged { region, .. } => &region.mappings,
            Home::Direct(peer) => &peer.mappings,
        }
    }

    /// How data gets into the GPU, and why.
    pub fn path(&self) -> Option<(Path, &str)> {
        match &self.0 {
            Home::Host(_) => None,
            Home::Direct(_) => Some((Path::Direct, "the drive can write GPU memory")),
            Home::Staged { why, .. } => Some((Path::Staged, why)),
        }
    }

    /// A mapping proves no route. So where a PCIe drive is to write GPU memory, this reads `block`, or
    /// each member's first of a stripe, to the start of the buffer, over bytes that it cannot hold.
    pub fn prove_route(&self, drive: &Drive, queue: &mut StripeQueue, block: u64) -> Result<()> {
        if !matches!(self.0, Home::Direct(_)) || drive.transport().kind() != DriveKind::Pcie {
            return Ok(());
        }
        let block = if drive.namespace().striping().is_some() { 0 } else { block };
        let members = drive.namespace().members().iter().zip(self.mappings());
        for ((member, view), pair) in members.zip(queue.pairs()) {
            let mut poison = vec![0; member.block_bytes() as usize];
            fastrand::fill(&mut poison);
            self.write(0, &poison)?;
            pair.read(block, 1, view, 0)?;
            let mut found = vec![0; poison.len()];
            self.read(0, &mut found)?;
            if found == poison {
                let name = member.name();
                return Err(error!(
                    Unsupported,
                    "{name} completed a read into GPU memory, but its data did not arrive"
                )
                .with_help(
                    "`nvm-ctl doctor --ctrl` names the leg; look for IOMMU faults in dmesg",
                ));
            }
        }
        Ok(())
    }

    /// Takes a staged range on to the GPU after a read, or fetches it from there before a write.
    #[inline]
    pub fn stage(&self, offset: u64, length: u64, to_gpu: bool) -> Result<()> {
        let Home::Staged { region, memory, .. } = &self.0 else { return Ok(()) };
        let (start, length) = (region.memory.pointer(offset, length), length as usize);
        // SAFETY: `pointer` has checked the range, and the slice lives only for one copy, in which
        // no command moves other bytes than these there.
        unsafe {
            if to_gpu {
                memory.upload(offset, slice::from_raw_parts(start, length))
            } else {
                memory.download(offset, slice::from_raw_parts_mut(start, length))
            }
        }
    }

    /// Copies out what is at `offset`.
    pub fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        match &self.0 {
            Home::Host(region) => region.memory.read(offset, to),
            Home::Direct(SharedPeerMemory { memory, .. }) | Home::Staged { memory, .. } => {
                memory.download(offset, to)?
            }
        }
        Ok(())
    }

    /// Copies `from` in at `offset`: when staged, to both sides, so that poison is on both.
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        if let Home::Host(region) | Home::Staged { region, .. } = &self.0 {
            region.memory.write(offset, from);
        }
        match &self.0 {
            Home::Host(_) => Ok(()),
            Home::Direct(SharedPeerMemory { memory, .. }) | Home::Staged { memory, .. } => {
                memory.upload(offset, from)
            }
        }
    }
}
