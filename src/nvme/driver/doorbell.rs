//! A doorbell as the CPU rings it: with one store where that is enough.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use crate::nvme::{
    dma::{self, HostMemory},
    spec::registers::DOORBELLS,
    transport::{Doorbells, Transport},
};

pub struct Doorbell {
    /// While this is zero, a store to `word` rings it.
    needs_call: Arc<AtomicU32>,
    word: *mut u32,
    _memory: Option<Arc<HostMemory>>,
    transport: Arc<dyn Transport>,
    offset: u64,
}

// SAFETY: the pointer leads into `_memory`, which it holds.
unsafe impl Send for Doorbell {}

impl Doorbell {
    /// The one at this register offset. With `by_call` it is always rung through the transport.
    pub fn new(transport: &Arc<dyn Transport>, offset: u64, by_call: bool) -> Self {
        let (needs_call, word, memory) = match transport.doorbells() {
            Doorbells::Mmio(memory) | Doorbells::Memory(memory) if !by_call => {
                (transport.sleepers(), memory.pointer(offset - DOORBELLS, 4).cast(), Some(memory))
            }
            _ => (Arc::new(AtomicU32::new(1)), std::ptr::null_mut(), None),
        };
        Self { needs_call, word, _memory: memory, transport: transport.clone(), offset }
    }

    /// Rings it if a store will do that. Returns whether it did.
    #[inline(always)]
    pub fn try_store(&self, value: u32) -> bool {
        if self.needs_call.load(Ordering::Relaxed) != 0 {
            return false;
        }
        // Entries must be in memory, and completions read, before the doorbell announces them.
        dma::barrier();
        // SAFETY: `needs_call` is never zero without a word, which is aligned and mapped.
        unsafe { self.word.write_volatile(value) };
        true
    }

    pub fn ring(&self, value: u32) {
        if !self.try_store(value) {
            // SAFETY: whoever pushed the SQEs that this announces vouched for them.
            unsafe { self.transport.write32(self.offset, value) };
        }
    }
}
