//! The software controller in the guise of a PCIe drive, behind a transport that sees every command
//! and can change what the drive says.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use nvm_gpu::{
    Result,
    internals::{
        dma::{Capacity, Contiguity, DmaMemory, Mapping, Peer},
        soft::{EmuConfig, Workers},
        spec::{
            Command, Completion, IDENTIFY_BYTES, PAGE, admin,
            registers::{ACQ, AQA, ASQ, CC, DOORBELLS, cc},
        },
        system::{PciAddress, PciId},
        transport::{Doorbells, DriveKind, SoftTransport, Transport},
        volume::{Volume, VolumeOptions},
        wait::Backoff,
    },
};
use parking_lot::Mutex;

use crate::rig;

/// What becomes of a command. One that is changed must be alone on its queue.
pub enum Action {
    Pass,
    /// It does not run, and completes with this status field.
    Fail(u16),
    /// It does not run, and succeeds with this result.
    Answer(u32),
    /// It runs, and then this changes its page of data.
    Edit(fn(&mut [u8; IDENTIFY_BYTES])),
}

/// A command as the drive got it.
#[derive(Clone, Copy)]
pub struct Seen {
    pub queue: u16,
    pub command: Command,
    /// Whether PRP1 names GPU memory.
    pub is_peer: bool,
}

impl Seen {
    pub fn is_admin(&self, opcode: u8) -> bool {
        self.queue == 0 && self.command.opcode == opcode
    }

    pub fn is_io(&self, opcode: u8) -> bool {
        self.queue != 0 && self.command.opcode == opcode
    }
}

/// How the drive differs from `emu`.
pub struct Oddities {
    pub id: PciId,
    pub register_bytes: u64,
    /// Changes the value of the register at an offset.
    pub read: fn(u64, u32) -> u32,
    /// Whether memory is never contiguous on the bus.
    pub is_scattered: bool,
    pub decide: Box<dyn FnMut(&Seen) -> Action + Send>,
}

impl Default for Oddities {
    fn default() -> Self {
        let (read, decide) = (|_, value| value, Box::new(|_: &Seen| Action::Pass));
        Self { id: PciId(1, 1), register_bytes: u64::MAX, read, is_scattered: false, decide }
    }
}

#[derive(Clone, Copy, Default)]
struct Ring {
    bus: u64,
    entries: u64,
}

#[derive(Default)]
struct Pair {
    sq: Ring,
    cq: Ring,
    submitted: u64,
}

#[derive(Default)]
struct State {
    /// By bus address: where each page is for the CPU, and whether it is the GPU's.
    pages: BTreeMap<u64, (u64, bool)>,
    pairs: BTreeMap<u16, Pair>,
    seen: Vec<Seen>,
}

impl State {
    fn note(&mut self, mapping: &Mapping, address: u64, is_peer: bool) {
        let pages = (0..mapping.bytes()).step_by(PAGE as usize);
        self.pages.extend(pages.map(|at| (mapping.bus(at).0, (address + at, is_peer))));
    }

    fn pointer<T>(&self, bus: u64) -> *mut T {
        (self.pages[&(bus / PAGE * PAGE)].0 + bus % PAGE) as *mut T
    }

    fn follow_queues(&mut self, command: &Command) {
        let ring = Ring { bus: command.prps.first, entries: u64::from(command.cdw10 >> 16) + 1 };
        let id = command.cdw10 as u16;
        match command.opcode {
            admin::CREATE_CQ if id > 0 => {
                _ = self.pairs.insert(id, Pair { cq: ring, ..Pair::default() })
            }
            admin::CREATE_SQ if id > 0 => self.pairs.entry(id).or_default().sq = ring,
            _ => {}
        }
    }
}

pub struct Interposer {
    inner: Arc<SoftTransport>,
    address: PciAddress,
    doorbell_stride: u64,
    oddities: Mutex<Oddities>,
    state: Mutex<State>,
    /// How often the controller has been enabled.
    pub starts: AtomicU32,
}

impl Interposer {
    /// `keys` are those of `emu`.
    pub fn new(keys: &str, oddities: Oddities) -> Arc<Self> {
        static DOMAINS: AtomicU32 = AtomicU32::new(0xf000);
        let mut config = EmuConfig::parse(keys).unwrap();
        config.shape.writable = true;
        let (shape, workers) = (config.shape.clone(), Workers::emulate(config, 1).unwrap());
        let inner = SoftTransport::new(DriveKind::Emu, shape, Box::new(workers));
        Arc::new(Self {
            address: PciAddress::parse(&format!("{:x}:00:00.0", DOMAINS.fetch_add(1, Relaxed)))
                .unwrap(),
            doorbell_stride: 4 << (inner.read32(4) & 0xf),
            inner,
            oddities: Mutex::new(oddities),
            state: Mutex::default(),
            starts: AtomicU32::new(0),
        })
    }

    pub fn deciding(decide: impl FnMut(&Seen) -> Action + Send + 'static) -> Arc<Self> {
        Self::new("", Oddities { decide: Box::new(decide), ..Oddities::default() })
    }

    pub fn open(self: &Arc<Self>, options: &VolumeOptions) -> Result<Volume> {
        rig::on_transport("odd", self.clone(), options)
    }

    /// The commands so far that `is_wanted`.
    pub fn seen(&self, is_wanted: impl Fn(&Seen) -> bool) -> Vec<Command> {
        self.state.lock().seen.iter().filter(|it| is_wanted(it)).map(|it| it.command).collect()
    }

    fn contiguity(&self, wanted: Contiguity) -> Contiguity {
        if self.oddities.lock().is_scattered { Contiguity::Any } else { wanted }
    }

    /// Passes the next SQE of `queue` to the controller.
    ///
    /// # Safety
    /// The driver must have announced it, so that its rings and data are alive.
    unsafe fn pass_next(&self, state: &mut State, queue: u16, doorbell: u64) {
        const NO_OPCODE: u8 = 0xfc;
        let Pair { sq, cq, submitted } = state.pairs[&queue];
        state.pairs.entry(queue).or_default().submitted += 1;
        let sqe = state.pointer::<Command>(sq.bus + submitted % sq.entries * 64);
        let cqe = state.pointer::<u32>(cq.bus + submitted % cq.entries * Completion::BYTES);
        // SAFETY: the caller's promise, here and below.
        let command = unsafe { sqe.read() };
        let is_peer = state.pages.get(&(command.prps.first / PAGE * PAGE)).is_some_and(|it| it.1);
        let seen = Seen { queue, command, is_peer };
        let action = (self.oddities.lock().decide)(&seen);
        state.seen.push(seen);
        if let Action::Fail(_) | Action::Answer(_) = action {
            // SAFETY: as above.
            unsafe { sqe.write(Command { opcode: NO_OPCODE, ..command }) };
        } else if queue == 0 {
            state.follow_queues(&command);
        }
        // SAFETY: as above.
        unsafe { self.inner.write32(doorbell, ((submitted + 1) % sq.entries) as u32) };
        if let Action::Pass = action {
            return;
        }
        let phase = if submitted / cq.entries % 2 == 0 { Completion::PHASE } else { 0 };
        // SAFETY: as above.
        let posted =
            || (unsafe { cqe.add(3).read_volatile() } & Completion::PHASE == phase).then_some(());
        Backoff::SLEEP.poll(Duration::from_secs(30), posted).unwrap();
        let last_dword = |field: u16| u32::from(field) << 17 | phase | u32::from(command.cid);
        // SAFETY: as above.
        unsafe {
            match action {
                Action::Pass => {}
                Action::Fail(field) => cqe.add(3).write_volatile(last_dword(field)),
                Action::Answer(result) => {
                    cqe.write_volatile(result);
                    cqe.add(3).write_volatile(last_dword(0));
                }
                Action::Edit(edit) => edit(&mut *state.pointer(command.prps.first)),
            }
        }
    }
}

impl Transport for Interposer {
    fn kind(&self) -> DriveKind {
        DriveKind::Pcie
    }

    fn read32(&self, offset: u64) -> u32 {
        (self.oddities.lock().read)(offset, self.inner.read32(offset))
    }

    unsafe fn write32(&self, offset: u64, value: u32) {
        let state = &mut *self.state.lock();
        let doorbell = offset.checked_sub(DOORBELLS).map(|at| at / self.doorbell_stride);
        if let Some(queue) = doorbell.filter(|index| index % 2 == 0).map(|index| (index / 2) as u16)
        {
            while state.pairs[&queue].submitted % state.pairs[&queue].sq.entries != u64::from(value)
            {
                // SAFETY: the caller's promise.
                unsafe { self.pass_next(state, queue, offset) };
            }
            return;
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.write32(offset, value) };
        if offset == CC && value & (cc::EN | cc::SHN) == cc::EN {
            self.starts.fetch_add(1, Relaxed);
            let read = |at| u64::from(self.inner.read32(at));
            let ring =
                |at| Ring { bus: read(at + 4) << 32 | read(at), entries: (read(AQA) & 0xfff) + 1 };
            state.pairs = [(0, Pair { sq: ring(ASQ), cq: ring(ACQ), submitted: 0 })].into();
        }
    }

    fn register_bytes(&self) -> u64 {
        self.oddities.lock().register_bytes
    }

    fn doorbells(&self) -> Doorbells {
        Doorbells::Relayed
    }

    fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory> {
        let dma = self.inner.allocate(capacity, self.contiguity(contiguity))?;
        self.state.lock().note(&dma.mappings[0], dma.memory.address(), false);
        Ok(dma)
    }

    fn map_peer(&self, peer: &Peer, contiguity: Contiguity) -> Result<Mapping> {
        let mapping = self.inner.map_peer(peer, self.contiguity(contiguity))?;
        self.state.lock().note(&mapping, peer.address(), true);
        Ok(mapping)
    }

    fn stop_dma(&self) -> Result<()> {
        self.inner.stop_dma()
    }

    fn pci_address(&self) -> Option<PciAddress> {
        Some(self.address)
    }

    fn pci_id(&self) -> Option<PciId> {
        Some(self.oddities.lock().id)
    }
}
