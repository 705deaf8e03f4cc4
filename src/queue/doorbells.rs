//! Where a kernel's doorbell stores go: to the controller, or to words that a CPU thread relays.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::peers::check_untranslated;
use crate::{
    Error, Result,
    cuda::{Device, Shared},
    nvme::{
        dma::{HostMemory, Length},
        driver::Controller,
        spec::{PAGE, registers::DOORBELLS},
        transport::Doorbells,
    },
    system::Machine,
    wait::Backoff,
};

/// How a GPU's doorbell reaches the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DoorbellKind {
    /// The GPU writes the drive's registers.
    Mmio,
    /// The GPU writes memory that a software controller polls.
    Memory,
    /// The GPU writes memory, and a CPU thread passes each value on.
    Relayed,
}

impl fmt::Display for DoorbellKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mmio => "mmio",
            Self::Memory => "memory",
            Self::Relayed => "relayed",
        })
    }
}

/// Relayed doorbells have a cache line each.
const RELAY_STRIDE: u32 = 64;
const RELAY_IDLE: Backoff =
    Backoff { spin: Duration::from_millis(1), divisor: 8, longest: Duration::from_millis(2) };

/// The doorbells of consecutive queue pairs.
pub struct GpuDoorbells {
    /// How they reach the controller.
    pub kind: DoorbellKind,
    /// The GPU's address of the first pair's submission doorbell.
    pub address: u64,
    /// The bytes from each doorbell to the next.
    pub stride: u32,
    relayed: Option<Relayed>,
    _shared: Shared,
}

#[derive(Clone)]
struct Relayed {
    controller: Arc<Controller>,
    first: u16,
    /// Two words a pair as the GPU writes them, then the same as they were last passed on.
    words: Arc<HostMemory>,
    count: u64,
}

impl GpuDoorbells {
    /// The controller's own doorbells, if a GPU can ever ring them.
    pub fn direct(
        device: &dyn Device,
        controller: &Controller,
        first: u16,
    ) -> Option<Result<Self>> {
        let (kind, shared) = match controller.transport().doorbells() {
            Doorbells::Mmio(registers) => {
                let is_safe = check_untranslated(&Machine::this(), device.info());
                (DoorbellKind::Mmio, is_safe.and_then(|()| device.share_registers(&registers)))
            }
            Doorbells::Memory(memory) => (DoorbellKind::Memory, device.share(&memory)),
            Doorbells::Relayed => return None,
        };
        let capabilities = controller.capabilities();
        Some(shared.map(|shared| Self {
            kind,
            address: shared.address + capabilities.sq_doorbell(first) - DOORBELLS,
            stride: capabilities.doorbell_stride,
            relayed: None,
            _shared: shared,
        }))
    }

    /// Words to be relayed to `pairs` queue pairs.
    pub fn relayed(
        device: &dyn Device,
        controller: &Arc<Controller>,
        first: u16,
        pairs: u32,
    ) -> Result<Self> {
        let count = 2 * u64::from(pairs);
        let length = Length(2 * count * u64::from(RELAY_STRIDE));
        let words = Arc::new(HostMemory::anonymous(length.padded(PAGE)?)?);
        let shared = device.share(&words)?;
        Ok(Self {
            kind: DoorbellKind::Relayed,
            address: shared.address,
            stride: RELAY_STRIDE,
            relayed: Some(Relayed { controller: controller.clone(), first, words, count }),
            _shared: shared,
        })
    }

    /// The queues are new, so their doorbells are at zero.
    pub fn clear(&self) {
        if let Some(Relayed { words, .. }) = &self.relayed {
            words.fill(0, words.bytes(), 0);
        }
    }

    /// Starts relaying, if that is needed, until the result is dropped.
    pub fn start(&self) -> Result<Option<Relay>> {
        let Some(relayed) = self.relayed.clone() else { return Ok(None) };
        let quit = Arc::new(AtomicBool::new(false));
        let own = quit.clone();
        let thread = thread::Builder::new()
            .name("nvm-relay".into())
            .spawn(move || relayed.run(&own))
            .map_err(|cause| Error::os("cannot start the doorbell relay", cause))?;
        Ok(Some(Relay { quit, thread: Some(thread) }))
    }
}

impl Relayed {
    /// Passes one doorbell's new value on. Returns whether it had one.
    fn pass(&self, index: u64, value: u32) -> bool {
        let passed = self.words.word((self.count + index) * u64::from(RELAY_STRIDE));
        if passed.load(Ordering::Relaxed) == value {
            return false;
        }
        passed.store(value, Ordering::Relaxed);
        let capabilities = self.controller.capabilities();
        let offset =
            capabilities.sq_doorbell(self.first) + index * u64::from(capabilities.doorbell_stride);
        // SAFETY: it is a doorbell of our own queues, and whoever launched the kernel vouched for it.
        unsafe { self.controller.transport().write32(offset, value) };
        true
    }

    fn sweep(&self) -> bool {
        // Acquires the entries that the GPU fenced before its store; `write32` releases them.
        let load =
            |index: u64| self.words.word(index * u64::from(RELAY_STRIDE)).load(Ordering::Acquire);
        (0..self.count).step_by(2).fold(false, |busy, sq| {
            // Read in this order and passed on in the other, the room that a command's completion
            // needs is never announced after the command.
            let (tail, head) = (load(sq), load(sq + 1));
            busy | self.pass(sq + 1, head) | self.pass(sq, tail)
        })
    }

    fn run(&self, quit: &AtomicBool) {
        let mut last_work = Instant::now();
        // Acquires the kernel's last values, so that the sweep below misses none.
        while !quit.load(Ordering::Acquire) {
            if self.sweep() {
                last_work = Instant::now();
            } else {
                RELAY_IDLE.pause(last_work.elapsed());
            }
        }
        self.sweep();
    }
}

/// A running relay.
pub struct Relay {
    quit: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.quit.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
