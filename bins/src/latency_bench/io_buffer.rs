//! The data of commands that the CPU issues: in host memory, or in a GPU's by either path.

use std::{slice, sync::Arc};

use nvm_gpu::{
    ErrorKind, Path, Result, error,
    internals::{
        cuda::{Device, DeviceMemory, PinnedMemory},
        dma::{Contiguity, DmaMemory, Length, Mapping, Memory, Poison},
        volume::{CpuQueue, Volume},
    },
};

/// On the staged path the drive uses `pinned`, and the CPU copies between that and `gpu`.
struct Staging {
    pinned: PinnedMemory,
    gpu: DeviceMemory,
}

/// A zeroed buffer.
pub struct IoBuffer {
    dma: DmaMemory<dyn Memory>,
    staging: Option<Staging>,
    /// How data gets into the GPU, and why.
    pub path: Option<(Path, String)>,
}

impl IoBuffer {
    /// In host memory, or on `device`: there the drive writes it if it can.
    pub fn new(drive: &Volume, device: Option<&Arc<dyn Device>>, length: Length) -> Result<Self> {
        let host = || drive.allocate(length, Contiguity::Any);
        let Some(device) = device else {
            return Ok(Self { dma: host()?.erased(), staging: None, path: None });
        };
        match DeviceMemory::mapped(device, drive.transports(), length, Contiguity::Any) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let (dma, gpu) = (host()?, DeviceMemory::new(device, length)?);
                let staging = Some(Staging {
                    pinned: PinnedMemory::pin(&**device, dma.memory.clone())?,
                    gpu,
                });
                Ok(Self {
                    dma: dma.erased(),
                    staging,
                    path: Some((Path::Staged, error.message().into())),
                })
            }
            direct => {
                let path = Some((Path::Direct, "the drive can write GPU memory".into()));
                Ok(Self { dma: direct?.erased(), staging: None, path })
            }
        }
    }

    /// What each member's commands name.
    pub fn mappings(&self) -> &[Mapping] {
        &self.dma.mappings
    }

    /// A mapping proves no route. So where a PCIe drive is to write GPU memory, this reads `lba`, or
    /// each member's first block of a stripe, over poison at the start of the buffer.
    pub fn prove_route(&self, drive: &Volume, queue: &mut CpuQueue, lba: u64) -> Result<()> {
        if !matches!(self.path, Some((Path::Direct, _))) || !drive.crosses_pcie() {
            return Ok(());
        }
        for (index, member) in drive.members().iter().enumerate() {
            let lba = drive
                .striping()
                .map_or(lba, |striping| striping.origin(index).first >> drive.block_shift());
            let poison = Poison::new(&*self.dma.memory, 0, drive.block_bytes())?;
            queue.read(lba, 1, self.mappings(), 0)?;
            if poison.replaced(&*self.dma.memory)?.is_none() {
                let name = member.namespace.name();
                return Err(error!(Unsupported, "{name} completed a read into GPU memory, but its data did not arrive")
                    .with_help("`nvm-ctl doctor --ctrl` names the transfer that is lost; look for IOMMU faults in dmesg"));
            }
        }
        Ok(())
    }

    /// Takes a staged range on to the GPU after a read, or fetches it from there before a write.
    #[inline]
    pub fn stage(&self, offset: u64, length: u64, to_gpu: bool) -> Result<()> {
        let Some(Staging { pinned, gpu }) = &self.staging else { return Ok(()) };
        let (start, length) = (pinned.pointer(offset, length), length as usize);
        // SAFETY: `pointer` has checked the range, and the slice lives only for one copy, in which
        // no command moves other bytes than these there.
        unsafe {
            if to_gpu {
                gpu.upload(offset, slice::from_raw_parts(start, length))
            } else {
                gpu.download(offset, slice::from_raw_parts_mut(start, length))
            }
        }
    }

    /// Copies out what is at `offset`.
    pub fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        match &self.staging {
            Some(staging) => staging.gpu.read(offset, to),
            None => self.dma.memory.read(offset, to),
        }
    }

    /// Copies `from` in at `offset`: when staged, to both sides, so that poison is on both.
    pub fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.dma.memory.write(offset, from)?;
        self.staging.as_ref().map_or(Ok(()), |staging| staging.gpu.write(offset, from))
    }
}
