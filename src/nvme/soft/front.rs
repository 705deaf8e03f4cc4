//! The registers. Admin commands run inside the write to their doorbell, so they need no thread.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Backend, BusMap, Condition, Shape, Window,
    admin::{Admin, VERSION},
};
use crate::{
    Error, Result,
    nvme::{
        dma::{Guard, Mapping},
        spec::registers::{ACQ, AQA, ASQ, CAP, CC, CSTS, DOORBELLS, GONE, VS, cc, csts},
    },
    wait::Backoff,
};

/// How long `stop` waits. The driver has by then waited for a reset.
const STOP_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Default)]
struct State {
    cc: u32,
    csts: u32,
    aqa: u32,
    asq: u64,
    acq: u64,
    /// Present while the controller is enabled.
    admin: Option<Admin>,
    /// A reset has begun, and waits for file I/O.
    resetting: bool,
    map: Arc<BusMap>,
}

/// A controller with one namespace.
pub struct Controller {
    shape: Shape,
    backend: Box<dyn Backend>,
    state: Mutex<State>,
}

struct Unmap(Arc<Controller>, usize);

impl Drop for Unmap {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        Arc::make_mut(&mut state.map).remove(self.1);
        self.0.backend.remap(&state.map);
    }
}

fn half(register: u64, offset: u64) -> u32 {
    (register >> (offset % 8 * 8)) as u32
}

fn set_half(register: &mut u64, offset: u64, value: u32) {
    let shift = offset % 8 * 8;
    *register = *register & !(0xffff_ffff << shift) | u64::from(value) << shift;
}

impl Controller {
    /// A controller that is not enabled.
    pub fn new(shape: Shape, backend: Box<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { shape, backend, state: Mutex::default() })
    }

    /// What serves its I/O queues.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Puts memory on the bus. `release` is dropped once it is off again.
    ///
    /// # Safety
    /// The window must be memory that the backend may write, and that its `owner` keeps allocated.
    pub unsafe fn map(self: &Arc<Self>, window: Window, release: Guard) -> Result<Mapping> {
        let mut state = self.state.lock();
        let page_shift = window.page_shift;
        let (number, pages) = Arc::make_mut(&mut state.map).insert(window)?;
        self.backend.remap(&state.map);
        let release = Box::new((Unmap(self.clone(), number), release));
        // SAFETY: the pages lead into the window, for which the caller vouches.
        Ok(unsafe { Mapping::new(pages, page_shift, release) })
    }

    /// Adds to a failure what NVMe has no status for.
    pub fn explain(&self, error: Error) -> Error {
        let refusal = self.state.lock().admin.as_mut().and_then(|admin| admin.refusal.take());
        refusal.unwrap_or_else(|| {
            self.backend.cause(error.kind()).into_iter().fold(error, Error::because)
        })
    }

    /// Reads a register.
    pub fn read(&self, offset: u64) -> u32 {
        let state = &mut *self.state.lock();
        if state.resetting && offset == CSTS {
            self.disable(state);
        }
        let fatal = match self.backend.condition() {
            Condition::Working => 0,
            Condition::Fatal => csts::CFS,
            Condition::Gone => return GONE,
        };
        match (offset, offset & !4) {
            (VS, _) => VERSION,
            (CC, _) => state.cc,
            (CSTS, _) => state.csts | fatal,
            (AQA, _) => state.aqa,
            (_, CAP) => half(self.shape.capabilities().encode(), offset),
            (_, ASQ) => half(state.asq, offset),
            (_, ACQ) => half(state.acq, offset),
            _ => 0,
        }
    }

    /// Writes a register or a doorbell.
    pub fn write(&self, offset: u64, value: u32) {
        if offset >= DOORBELLS {
            return self.ring(offset - DOORBELLS, value);
        }
        if self.backend.condition() == Condition::Gone {
            return;
        }
        let state = &mut *self.state.lock();
        match (offset, offset & !4) {
            (CC, _) => self.configure(state, value),
            (AQA, _) => state.aqa = value,
            (_, ASQ) => set_half(&mut state.asq, offset, value),
            (_, ACQ) => set_half(&mut state.acq, offset, value),
            _ => {}
        }
    }

    /// Drops every queue, as clearing bus mastering would. Returns whether all DMA has ended.
    pub fn stop(&self) -> bool {
        Backoff::SLEEP.until(STOP_TIMEOUT, || self.disable(&mut self.state.lock()))
    }

    fn ring(&self, offset: u64, value: u32) {
        let queue = offset >> (self.shape.doorbell_stride.ilog2() + 1);
        if queue > self.shape.queues.into()
            || offset & u64::from(self.shape.doorbell_stride - 1) != 0
        {
            self.state.lock().csts |= csts::CFS;
            return;
        }
        // Releases the entries that this value announces.
        self.backend.doorbells().word(offset).store(value, Ordering::Release);
        if queue > 0 {
            return self.backend.rung(queue as u16);
        }
        let state = &mut *self.state.lock();
        if state.csts == csts::RDY
            && !state.resetting
            && self.backend.condition() == Condition::Working
            && let Some(admin) = &mut state.admin
            && admin.serve(&self.shape, &*self.backend, &state.map).is_err()
        {
            state.csts |= csts::CFS;
        }
    }

    fn configure(&self, state: &mut State, value: u32) {
        let previous = std::mem::replace(&mut state.cc, value);
        if value & cc::EN == 0 {
            self.disable(state);
        } else if previous & cc::EN == 0 {
            let supported = value & (cc::CSS_MPS | cc::ENTRY_SIZES) == cc::STANDARD_ENTRIES;
            // Enabling before the last reset has finished is the host's mistake.
            if supported && state.admin.is_none() {
                let rings = [state.asq, state.acq];
                state.admin = Admin::new(&self.shape, &*self.backend, &state.map, state.aqa, rings);
                state.csts = if state.admin.is_some() { csts::RDY } else { csts::CFS };
            } else {
                state.csts |= csts::CFS;
            }
        } else if value & cc::SHN != 0 {
            state.csts |= if self.backend.shut_down() { csts::SHST_DONE } else { csts::CFS };
        }
    }

    /// While file I/O is stuck the controller stays ready and takes no command. So the host keeps its
    /// memory, and no later write can be overtaken. Each read of CSTS checks again.
    fn disable(&self, state: &mut State) -> bool {
        let stopped = state.admin.as_mut().is_none_or(|admin| admin.detach_all(&*self.backend));
        state.resetting = !stopped;
        if stopped {
            (state.admin, state.csts, state.cc) = (None, 0, state.cc & !cc::EN);
            self.backend.reset();
        }
        stopped
    }
}
