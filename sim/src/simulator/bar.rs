//! For tests in a guest: the CPU simulator's memory in another device's BAR, as a GPU's is.

use std::{
    env,
    fs::{File, OpenOptions},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::PathBuf,
};

use memmap2::MmapOptions;
use nvm_gpu::{
    Error, Result, error,
    internals::{
        dma::{Capacity, HostMemory},
        system::{Machine, PciDevice},
    },
};

/// Names the node of the mock of NVIDIA's driver, in `kmod/test/`.
const VARIABLE: &str = "NVM_TEST_GPU_MEMORY";

// It takes an address and a length, as `kmod/test/mock.h` says.
nix::ioctl_write_ptr!(export_range, b'm', 1, [u64; 2]);

pub struct Bar {
    node: File,
    pub device: PciDevice,
}

impl Bar {
    /// The BAR that the environment asks for, if it does.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let path = PathBuf::from(path);
        let what = format!("{VARIABLE}={}", path.display());
        let device = Machine::this().device_behind(&path).ok_or_else(|| {
            error!(Invalid, "{what} is not the node of a PCI device")
                .with_help("it is for the guests of scripts/test-guest.sh; unset it")
        })?;
        let node = OpenOptions::new().read(true).write(true).open(&path);
        Ok(Some(Self { node: node.map_err(|cause| Error::os(what, cause))?, device }))
    }

    /// Has NVIDIA's exporter make a dma-buf of this memory.
    pub fn export(&self, address: u64, capacity: Capacity) -> Result<OwnedFd> {
        // SAFETY: the request reads those two words, and returns a new descriptor.
        unsafe {
            let exported = export_range(self.node.as_raw_fd(), &[address, capacity.bytes()]);
            exported
                .map(|it| OwnedFd::from_raw_fd(it))
                .map_err(|cause| Error::os("the mock refused", cause))
        }
    }

    /// Each mapping is an allocation of its own.
    pub fn allocate(&self, capacity: Capacity) -> Result<HostMemory> {
        let map = MmapOptions::new().len(capacity.bytes() as usize).map_raw(&self.node);
        let what = || format!("cannot allocate {capacity} in the BAR of {}", self.device.address());
        map.map(HostMemory::from_map).map_err(|cause| Error::os(what(), cause))
    }
}
