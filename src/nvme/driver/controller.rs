//! A running controller: what it is, and how it is stopped and started again.

use std::{collections::BTreeSet, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;

use super::{admin::AdminQueue, bringup::Registers, host_memory::HostBuffer, readiness::Readiness};
use crate::{
    Error, ErrorKind, Result,
    log::log,
    nvme::{
        spec::{
            Command, Completion, ControllerData, IDENTIFY_BYTES, PAGE, Prps, admin,
            log::{self, Health},
            registers::Capabilities,
        },
        transport::{Transport, shared::protocol::Export},
    },
};

/// The queue pairs that we ask for. Some controllers fail a request for all that the field allows.
const WANTED_QUEUES: u16 = 1024;

pub(super) struct State {
    admin: AdminQueue,
    host_buffer: Option<HostBuffer>,
    running: bool,
    pub readiness: Readiness,
    /// Counts resets. A queue that was created under another value no longer exists.
    pub epoch: u64,
    pub used_ids: BTreeSet<u16>,
}

/// A controller that has been reset and identified. Dropping it shuts it down, unless a server owns it.
pub struct Controller {
    name: String,
    data: ControllerData,
    queue_pairs: u16,
    pub(super) state: Mutex<State>,
    pub(super) registers: Registers,
}

impl Controller {
    /// Brings a controller up from whatever state it is in. Messages call it `name`.
    pub fn open(name: &str, transport: Arc<dyn Transport>) -> Result<Arc<Self>> {
        Self::bring_up(name, transport)
            .map_err(|error| error.context(format!("cannot start {name}")))
    }

    fn bring_up(name: &str, transport: Arc<dyn Transport>) -> Result<Arc<Self>> {
        let registers = Registers::new(transport)?;
        let admin = AdminQueue::allocate(&registers)?;
        let (host_buffer, running, readiness, epoch, used_ids) = Default::default();
        let state = Mutex::new(State { admin, host_buffer, running, readiness, epoch, used_ids });
        // From here on, dropping it stops the controller before the admin queue is freed.
        let data = ControllerData::default();
        let mut controller = Self { name: name.into(), data, queue_pairs: 0, state, registers };
        let share = controller.transport().server().map(|server| server.welcome.share);
        let queue_pairs =
            share.map_or_else(|| controller.start(&mut controller.state.lock()), Ok)?;
        controller.queue_pairs = queue_pairs;
        controller.data = ControllerData::decode(&controller.identify(admin::CNS_CONTROLLER, 0)?);
        if controller.is_shared() {
            return Ok(Arc::new(controller));
        }
        let (state, wish) = (controller.state.get_mut(), controller.data.host_memory);
        state.host_buffer = HostBuffer::allocate(name, &*controller.registers.transport, wish);
        controller.lend_host_buffer(&mut controller.state.lock())?;
        Ok(Arc::new(controller))
    }

    /// Returns the number of queue pairs granted, which can be asked only before any exists.
    fn start(&self, state: &mut State) -> Result<u16> {
        state.running = true;
        let granted = (state.admin.start(&self.registers))
            .and_then(|()| self.lend_host_buffer(state))
            .and_then(|()| self.ask_for_queues(state));
        let granted = granted.inspect_err(|_| drop(self.halt_locked(state)))?;
        Ok(granted.min(self.registers.reachable_queues()))
    }

    /// Runs a command without which we can go on. `None` if the controller refuses it.
    fn try_optional(&self, state: &mut State, command: Command, what: &str) -> Result<Option<u32>> {
        match state.admin.run(&self.registers, command) {
            Err(error) if matches!(error.kind(), ErrorKind::Command(_)) => {
                log!(WARN, "{}: {what}: {}", self.name, error.message());
                Ok(None)
            }
            result => result.map(Some).map_err(|error: Error| error.context(what)),
        }
    }

    /// A controller that refuses may still say what it has. With none, its logs can still be read.
    fn ask_for_queues(&self, state: &mut State) -> Result<u16> {
        for command in [Command::set_queue_count(WANTED_QUEUES), Command::get_queue_count()] {
            if let Some(counts) = self.try_optional(state, command, "asking for I/O queues")? {
                return Ok((counts as u16).min((counts >> 16) as u16).saturating_add(1));
            }
        }
        Ok(0)
    }

    /// Each reset takes the buffer away from the controller.
    fn lend_host_buffer(&self, state: &mut State) -> Result<()> {
        let Some(command) = state.host_buffer.as_ref().map(|it| it.command) else { return Ok(()) };
        if self.try_optional(state, command, "lending it host memory")?.is_none() {
            state.host_buffer = None;
        }
        Ok(())
    }

    /// Runs `work` on the admin queue, first restarting a controller that was halted.
    fn with_admin<T>(
        &self,
        state: &mut State,
        work: impl FnOnce(&mut AdminQueue) -> Result<T>,
    ) -> Result<T> {
        if self.is_shared() {
            return work(&mut state.admin).inspect_err(|_| self.outlast_server());
        }
        if !state.running {
            log!(INFO, "starting {} again after a reset", self.name);
            self.start(state)?;
        }
        work(&mut state.admin).inspect_err(|error| {
            if !matches!(error.kind(), ErrorKind::Command(_)) {
                log!(WARN, "resetting {}: an admin command failed: {}", self.name, error.message());
                let _ = self.halt_locked(state);
            }
        })
    }

    /// After a request has failed: if that is because the server has gone, waits until its drive can no
    /// longer reach our memory. Should that not happen, the transport keeps the memory.
    pub(super) fn outlast_server(&self) {
        if self.transport().server().is_some_and(|server| server.check().is_err()) {
            let _ = self.transport().stop_dma();
        }
    }

    /// Whether a server owns its admin queue and its resets.
    pub fn is_shared(&self) -> bool {
        self.transport().server().is_some()
    }

    /// The block device that its server has made of it.
    pub fn export(&self) -> Option<&Export> {
        self.transport().server()?.welcome.export.as_ref()
    }

    /// How often it has been reset.
    pub fn resets(&self) -> u64 {
        self.state.lock().epoch
    }

    pub(super) fn run_locked(&self, state: &mut State, command: Command) -> Result<u32> {
        let result = self.with_admin(state, |admin| admin.run(&self.registers, command))?;
        if matches!(command.opcode, admin::CREATE_CQ | admin::CREATE_SQ) {
            thread::sleep(self.registers.quirks.after_create);
        }
        Ok(result)
    }

    /// Runs any admin command, but for its CID, and returns its completion whatever the status.
    ///
    /// # Safety
    /// The drive will use whatever memory the command names, until this returns.
    pub unsafe fn admin(&self, command: Command, timeout: Duration) -> Result<Completion> {
        let exchange = |admin: &mut AdminQueue| admin.exchange(&self.registers, command, timeout);
        self.with_admin(&mut *crate::wait::lock(&self.state)?, exchange)
    }

    fn fetch(&self, command: impl FnOnce(Prps) -> Command) -> Result<[u8; IDENTIFY_BYTES]> {
        self.with_admin(&mut self.state.lock(), |admin| admin.fetch(&self.registers, command))
    }

    /// One page of identify data.
    pub fn identify(&self, cns: u32, nsid: u32) -> Result<[u8; IDENTIFY_BYTES]> {
        self.fetch(|prps| Command::identify(cns, nsid, prps))
            .map_err(|error| error.context("identify failed"))
    }

    /// The first `bytes` of one of the controller's logs: a multiple of 4, up to a page.
    pub fn log(&self, id: u8, bytes: usize) -> Result<Vec<u8>> {
        let page = self.fetch(|prps| Command::get_log(id, bytes as u32, prps));
        let page =
            page.map_err(|error| error.context(format!("cannot read log {id} of {}", self.name)))?;
        Ok(page[..bytes].to_vec())
    }

    /// Its health log.
    pub fn health(&self) -> Result<Health> {
        self.log(log::HEALTH, log::HEALTH_BYTES).map(|page| Health::decode(&page))
    }

    /// Resets it, which ends all DMA, so that memory which commands name can be reused. Every queue
    /// is lost; its owner creates it again when it is next used.
    pub fn halt(&self) -> Result<()> {
        if self.is_shared() {
            return Err(crate::error!(Usage, "only its server may reset {}", self.name));
        }
        log!(WARN, "resetting {}, which may have commands in flight", self.name);
        self.halt_locked(&mut self.state.lock())
    }

    pub(super) fn halt_locked(&self, state: &mut State) -> Result<()> {
        state.epoch += 1;
        state.running = false;
        state.readiness.forget();
        self.registers.disable().or_else(|_| self.registers.transport.stop_dma())
    }

    /// Shuts the controller down, and says whether its cache reached stable storage.
    pub fn shut_down(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        if !state.running {
            return Ok(());
        }
        let result = self.registers.shut_down(self.data.shutdown_time);
        result.and(self.halt_locked(state)).map_err(|e| e.context(format!("closing {}", self.name)))
    }

    /// An error if the controller has failed or is gone.
    pub fn check_health(&self) -> Result<()> {
        self.registers.check_health()
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The way to it.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.registers.transport
    }

    /// Its CAP register.
    pub fn capabilities(&self) -> &Capabilities {
        &self.registers.capabilities
    }

    /// Its identify data.
    pub fn data(&self) -> &ControllerData {
        &self.data
    }

    /// How many I/O queue pairs it granted, or our share of them.
    pub fn queue_pairs(&self) -> u16 {
        self.queue_pairs
    }

    /// How many of them nobody has reserved.
    pub fn free_queue_pairs(&self) -> u32 {
        u32::from(self.queue_pairs) - self.state.lock().used_ids.len() as u32
    }

    /// The most bytes that one command may move, by MDTS.
    pub fn max_transfer(&self) -> u64 {
        match self.data.mdts {
            shift @ 1..=40 => PAGE << shift,
            _ => u64::MAX,
        }
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        // Whoever cares about the result has called it already.
        let _ = self.shut_down();
    }
}
