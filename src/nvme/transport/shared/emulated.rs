//! The transport to an `emu` that a server has, for tests. Its registers are requests, and its bus is
//! shared memory.

use std::{os::fd::AsFd, sync::Arc};

use super::{Client, protocol::Request};
use crate::{
    Result, error,
    nvme::{
        dma::{BusAddr, Capacity, Contiguity, DmaMemory, HostMemory, Mapping, Peer},
        spec::{PAGE, registers::GONE},
        transport::{Doorbells, DriveKind, Transport},
    },
};

/// A software controller in another process.
pub struct ServedEmu(pub Arc<Client>);

struct Unmap(Arc<Client>, u64);

impl Drop for Unmap {
    fn drop(&mut self) {
        // A server that has gone has no mappings.
        let _ = self.0.call(&Request::Unmap { address: self.1 }, &[]);
    }
}

impl Transport for ServedEmu {
    fn kind(&self) -> DriveKind {
        DriveKind::Emu
    }

    fn server(&self) -> Option<&Client> {
        Some(&self.0)
    }

    fn read32(&self, offset: u64) -> u32 {
        self.0.number(&Request::Read { offset }, &[]).map_or(GONE, |value| value as u32)
    }

    /// The system call that sends it orders our earlier stores.
    unsafe fn write32(&self, offset: u64, value: u32) {
        // As on a bus, a write that is lost shows only in what follows.
        let _ = self.0.call(&Request::Ring { offset, value }, &[]);
    }

    fn doorbells(&self) -> Doorbells {
        Doorbells::Relayed
    }

    fn allocate(&self, capacity: Capacity, _: Contiguity) -> Result<DmaMemory> {
        let (memory, file) = HostMemory::shareable(capacity)?;
        let (start, memory) = (self.0.number(&Request::Map, &[file.as_fd()])?, Arc::new(memory));
        let pages = (start..start + capacity.bytes()).step_by(PAGE as usize).map(BusAddr).collect();
        // SAFETY: the server keeps a mapping of its own for as long as its controller can reach it.
        let mapping =
            unsafe { Mapping::new(pages, PAGE.ilog2(), Box::new(Unmap(self.0.clone(), start))) };
        Ok(DmaMemory { mappings: vec![mapping], memory })
    }

    fn map_peer(&self, _: &Peer, _: Contiguity) -> Result<Mapping> {
        Err(error!(Unsupported, "a software controller in another process cannot write GPU memory"))
    }

    /// It reaches only memory that its own process keeps mapped.
    fn stop_dma(&self) -> Result<()> {
        Ok(())
    }
}
