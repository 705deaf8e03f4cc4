//! The transport to the software controller.

use std::sync::{Arc, atomic::AtomicU32};

use super::{Doorbells, DriveKind, Transport};
use crate::{
    Error, Result, error,
    nvme::{
        dma::{Capacity, Contiguity, DmaMemory, GPU_PAGE, HostMemory, Mapping, Peer},
        soft::{Backend, Controller, Shape, Window},
        spec::PAGE,
    },
    system,
};

/// A software controller in this process.
pub struct SoftTransport {
    kind: DriveKind,
    controller: Arc<Controller>,
}

impl SoftTransport {
    /// A controller of this shape, whose I/O queues `backend` serves.
    pub fn new(kind: DriveKind, shape: Shape, backend: Box<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { kind, controller: Controller::new(shape, backend) })
    }
}

impl Transport for SoftTransport {
    fn kind(&self) -> DriveKind {
        self.kind
    }

    fn writes_gpu_memory(&self) -> bool {
        self.controller.backend().writes_gpu_memory()
    }

    fn read32(&self, offset: u64) -> u32 {
        self.controller.read(offset)
    }

    unsafe fn write32(&self, offset: u64, value: u32) {
        self.controller.write(offset, value);
    }

    fn doorbells(&self) -> Doorbells {
        Doorbells::Memory(self.controller.backend().doorbells().clone())
    }

    fn sleepers(&self) -> Arc<AtomicU32> {
        self.controller.backend().sleepers()
    }

    fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory> {
        system::check_memory(capacity)?;
        let memory = Arc::new(HostMemory::anonymous(capacity)?);
        Ok(DmaMemory { mappings: vec![self.map_host(&memory, capacity, contiguity)?], memory })
    }

    fn map_host(
        &self,
        memory: &Arc<HostMemory>,
        capacity: Capacity,
        contiguity: Contiguity,
    ) -> Result<Mapping> {
        assert!(capacity.bytes() <= memory.bytes(), "outside the memory");
        let (address, exposure) = self.controller.backend().expose(memory)?;
        let window = Window {
            address,
            cpu_address: Some(memory.address()),
            bytes: capacity.bytes(),
            page_shift: PAGE.ilog2(),
            scattered: contiguity == Contiguity::Any,
            peer: false,
            owner: memory.clone(),
        };
        // SAFETY: the window is inside `memory`, which lends no slices, and which it owns.
        unsafe { self.controller.map(window, exposure) }
    }

    fn map_peer(&self, peer: &Peer, contiguity: Contiguity) -> Result<Mapping> {
        if !self.controller.backend().reaches(peer) {
            return Err(error!(
                Unsupported,
                "the software controller runs on the CPU, which cannot write GPU memory"
            ));
        }
        let window = Window {
            address: peer.address(),
            cpu_address: peer.is_cpu_visible().then_some(peer.address()),
            bytes: peer.capacity().bytes(),
            page_shift: GPU_PAGE.ilog2(),
            scattered: contiguity == Contiguity::Any,
            peer: true,
            owner: peer.owner(),
        };
        // SAFETY: whoever made `peer` vouched for its memory, and the backend reaches that.
        unsafe { self.controller.map(window, Box::new(())) }
    }

    /// On failure the stuck I/O holds the memory that it names.
    fn stop_dma(&self) -> Result<()> {
        if self.controller.stop() {
            return Ok(());
        }
        Err(error!(Timeout, "file I/O that the software controller started has not returned"))
    }

    fn begin_io(&self) -> Result<()> {
        self.controller.backend().begin_io()
    }

    fn end_io(&self) -> Result<()> {
        self.controller.backend().end_io()
    }

    fn explain(&self, error: Error) -> Error {
        self.controller.explain(error)
    }

    fn engine(&self) -> Option<String> {
        Some(self.controller.backend().engine())
    }

    fn useful_queues(&self) -> u32 {
        self.controller.backend().useful_queues()
    }
}
