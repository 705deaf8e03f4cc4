//! Memory that others write while we hold it.

use std::{any::Any, fs::File, io, sync::atomic::AtomicU32};

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};

use super::{Capacity, GPU_PAGE};
use crate::{Error, Result};

/// Something that is held only for what dropping it does.
pub type Guard = Box<dyn Any + Send + Sync>;

const HUGE_PAGE: u64 = 2 << 20;

/// Memory of the host or of a GPU, which the CPU can copy to and from.
pub trait Memory: Send + Sync {
    /// Its address for kernels, if they can reach it, and otherwise for the CPU.
    fn address(&self) -> u64;

    /// Copies out what is at `offset`.
    fn read(&self, offset: u64, to: &mut [u8]) -> Result<()>;

    /// Copies `from` in at `offset`. It is there when this returns.
    fn write(&self, offset: u64, from: &[u8]) -> Result<()>;
}

impl Memory for HostMemory {
    fn address(&self) -> u64 {
        self.address()
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        self.read(offset, to);
        Ok(())
    }

    fn write(&self, offset: u64, from: &[u8]) -> Result<()> {
        self.write(offset, from);
        Ok(())
    }
}

/// A mapping of this process. A drive or a GPU may change it at any time, so it hands out
/// addresses, atomics and copies, never slices.
#[derive(Debug)]
pub struct HostMemory {
    address: u64,
    bytes: u64,
    /// Keeps the memory mapped.
    _owner: Guard,
}

impl HostMemory {
    /// Zeroed memory, aligned to a GPU page. From 2 MiB it asks for huge pages.
    pub fn anonymous(capacity: Capacity) -> Result<Self> {
        let bytes = capacity.bytes();
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { GPU_PAGE };
        let map: MmapRaw = MmapOptions::new()
            .len((bytes + alignment) as usize)
            .map_anon()
            .map_err(|cause| Error::os(format!("cannot allocate {capacity} of memory"), cause))?
            .into();
        if alignment == HUGE_PAGE {
            // This is only advice: everything works without huge pages.
            let _ = map.advise(Advice::HugePage);
        }
        // After a fork, copy-on-write would move our pages from under a device.
        let _ = map.advise(Advice::DontFork);
        let address = (map.as_mut_ptr() as u64).next_multiple_of(alignment);
        Ok(Self { address, bytes, _owner: Box::new(map) })
    }

    /// Zeroed memory, and a file by which another process can map it.
    pub fn shareable(capacity: Capacity) -> Result<(Self, File)> {
        let create = || {
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
            let file = File::from(memfd_create("nvm-gpu", flags)?);
            file.set_len(capacity.bytes())?;
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
            io::Result::Ok(file)
        };
        let what = || format!("cannot allocate {capacity} of shared memory");
        let file = create().map_err(|cause| Error::os(what(), cause))?;
        Ok((Self::of_shared(&file)?, file))
    }

    /// Maps such a file. It must be sealed, or its maker could shrink it and so kill us with SIGBUS.
    pub fn of_shared(file: &File) -> Result<Self> {
        let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK)) {
            return Err(crate::error!(Invalid, "shared memory must be a memfd that cannot shrink"));
        }
        let map = MmapOptions::new().map_raw(file);
        map.map(Self::from_map).map_err(|cause| Error::os("cannot map shared memory", cause))
    }

    /// Takes over a mapping that is aligned to 4 KiB. If that is read-only, nothing may write through this.
    pub fn from_map(map: MmapRaw) -> Self {
        Self { address: map.as_mut_ptr() as u64, bytes: map.len() as u64, _owner: Box::new(map) }
    }

    /// Takes over memory that another library has allocated.
    ///
    /// # Safety
    /// `address` must be aligned to a word. That many bytes must be mapped there for as long as `owner` lives,
    /// and nothing may borrow them.
    pub unsafe fn from_foreign(address: u64, bytes: u64, owner: Guard) -> Self {
        Self { address, bytes, _owner: owner }
    }

    /// The size in bytes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.pointer(0, 0) as u64
    }

    /// A pointer to `length` bytes at `offset`. Panics if they are not all inside.
    pub fn pointer(&self, offset: u64, length: u64) -> *mut u8 {
        assert!(offset <= self.bytes && length <= self.bytes - offset, "outside the memory");
        (self.address + offset) as *mut u8
    }

    /// The aligned word at `offset`.
    pub fn word(&self, offset: u64) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4), "misaligned word");
        // SAFETY: it is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    /// Copies out what is at `offset`.
    pub fn read(&self, offset: u64, to: &mut [u8]) {
        // SAFETY: `pointer` checks the range, and no slice of this memory exists for `to` to overlap.
        unsafe { self.pointer(offset, to.len() as u64).copy_to(to.as_mut_ptr(), to.len()) }
    }

    /// Copies `from` in at `offset`.
    pub fn write(&self, offset: u64, from: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.pointer(offset, from.len() as u64).copy_from(from.as_ptr(), from.len()) }
    }

    /// Sets `length` bytes at `offset` to `byte`.
    pub fn fill(&self, offset: u64, length: u64, byte: u8) {
        // SAFETY: `pointer` checks the range.
        unsafe { self.pointer(offset, length).write_bytes(byte, length as usize) }
    }
}
