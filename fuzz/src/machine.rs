//! A software controller without threads, and a host that talks to it with no driver between.

use std::sync::Arc;

use arbitrary::Arbitrary;
use nvm_gpu::internals::{
    dma::{HostMemory, Length, Mapping},
    soft::{Controller, EmuConfig, Stepper, Window, Workers},
    spec::{
        Command, PAGE, Prps, Status, io,
        registers::{ACQ, AQA, ASQ, CC, CSTS, DOORBELLS, cc},
    },
};
use zerocopy::IntoBytes;

/// The pages of each window.
pub const PAGES: u64 = 16;
/// The windows, of which the last holds the rings.
pub const WINDOWS: u64 = 3;
/// Of the memory behind all windows. Each has a page before and after it that is on no bus.
pub const BYTES: u64 = (WINDOWS * (PAGES + 1) + 1) * PAGE;
const GUARD: u8 = 0xc3;
const RINGS: u64 = WINDOWS - 1;

/// Where a window's page is in the memory.
pub fn place(window: u64, page: u64) -> u64 {
    (window * (PAGES + 1) + 1 + page) * PAGE
}

/// A bus address. Chance would never find a mapped one, so most are given by their page.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Address {
    Page(u8),
    /// Before the end of the page, in list entries.
    End(u8, u8),
    Near(u8, i16),
    Any(u64),
}

/// The host's side of a queue pair.
#[derive(Clone, Copy, Default)]
struct Pair {
    entries: u32,
    tail: u32,
    head: u32,
}

pub struct Machine {
    pub controller: Arc<Controller>,
    pub stepper: Stepper,
    pub memory: Arc<HostMemory>,
    /// The first is scattered. One that has been taken is off the bus.
    pub mappings: Vec<Option<Mapping>>,
    /// The bus address of each page of each window.
    pub pages: Vec<u64>,
    stride: u64,
    pairs: [Pair; 2],
}

impl Machine {
    pub fn new(config: EmuConfig) -> Self {
        let shape = config.shape.clone();
        let stride = shape.doorbell_stride.into();
        let (workers, stepper) = Workers::stepped(config).unwrap();
        let controller = Controller::new(shape, Box::new(workers));
        let memory = Arc::new(HostMemory::anonymous(Length(BYTES).padded(PAGE).unwrap()).unwrap());
        (0..=WINDOWS).for_each(|window| memory.fill(place(window, 0) - PAGE, PAGE, GUARD));
        let map = |number| {
            let address = memory.address() + place(number, 0);
            let window = Window {
                address,
                cpu_address: Some(address),
                bytes: PAGES * PAGE,
                page_shift: PAGE.ilog2(),
                scattered: number == 0,
                peer: number == 1,
                owner: memory.clone(),
            };
            // SAFETY: the window is inside `memory`, which it owns.
            unsafe { controller.map(window, Box::new(())) }.ok()
        };
        let mappings: Vec<_> = (0..WINDOWS).map(map).collect();
        let pages = mappings.iter().flatten().flat_map(Mapping::pages).map(|bus| bus.0).collect();
        Self { controller, stepper, memory, mappings, pages, stride, pairs: Default::default() }
    }

    /// Pages are counted through the first `windows` windows.
    pub fn bus(&self, address: Address, windows: u64) -> u64 {
        let page = |page| self.pages[usize::from(page) % (windows * PAGES) as usize];
        match address {
            Address::Page(number) => page(number),
            Address::End(number, entries) => page(number) + PAGE - 8 * (u64::from(entries) + 1),
            Address::Near(number, offset) => page(number).wrapping_add_signed(offset.into()),
            Address::Any(bus) => bus,
        }
    }

    /// Where a bus address is in the memory, by a search that shares nothing with the controller's.
    pub fn locate(&self, bus: u64) -> Option<u64> {
        let index = self.pages.iter().position(|&page| page == bus - bus % PAGE)? as u64;
        Some(place(index / PAGES, index % PAGES) + bus % PAGE)
    }

    pub fn set_address(&self, register: u64, bus: u64) {
        self.controller.write(register, bus as u32);
        self.controller.write(register + 4, (bus >> 32) as u32);
    }

    pub fn ring(&self, doorbell: u64, value: u32) {
        self.controller.write(DOORBELLS + doorbell * self.stride, value);
    }

    /// Resets and enables the controller, and asks for I/O queue pair 1. Rings have up to 64 entries.
    pub fn start(&mut self, admin_entries: u32, entries: u32) {
        let [asq, acq, sq, cq] =
            [0, 1, 2, 3].map(|page| self.pages[(RINGS * PAGES + page) as usize]);
        self.controller.write(CC, 0);
        self.memory.fill(place(RINGS, 0), 4 * PAGE, 0);
        self.pairs = [admin_entries, entries].map(|entries| Pair { entries, tail: 0, head: 0 });
        self.controller.write(AQA, (admin_entries - 1) * 0x1_0001);
        self.set_address(ASQ, asq);
        self.set_address(ACQ, acq);
        self.controller.write(CC, cc::STANDARD_ENTRIES | cc::EN);
        for command in [Command::create_cq(1, entries, cq), Command::create_sq(1, entries, sq)] {
            self.submit(0, command);
            let status = self.reap(0);
            assert!(status == Some(Status::SUCCESS) || !self.is_whole(), "{status:?}");
        }
    }

    /// Whether a reset must bring the controller back: it is on the bus, and so are its rings.
    pub fn is_whole(&self) -> bool {
        self.mappings[RINGS as usize].is_some() && self.controller.read(CSTS) != u32::MAX
    }

    /// Puts a command on the admin queue (0) or the I/O queue (1), full or not.
    pub fn submit(&mut self, queue: u64, command: Command) {
        let pair = &mut self.pairs[queue as usize];
        self.memory.write(place(RINGS, 2 * queue) + 64 * u64::from(pair.tail), command.as_bytes());
        pair.tail = (pair.tail + 1) % pair.entries.max(1);
        let tail = pair.tail;
        self.ring(2 * queue, tail);
    }

    /// Takes the next completion, if there is one. A taken entry is zeroed, so no phase is needed.
    pub fn reap(&mut self, queue: u64) -> Option<Status> {
        let pair = &mut self.pairs[queue as usize];
        let at = place(RINGS, 2 * queue + 1) + 16 * u64::from(pair.head);
        let mut entry = [0u32; 4];
        self.memory.read(at, entry.as_mut_bytes());
        if entry == [0; 4] && !Self::may_be_blank(queue) {
            return None;
        }
        self.memory.fill(at, 16, 0);
        pair.head = (pair.head + 1) % pair.entries.max(1);
        let head = pair.head;
        self.ring(2 * queue + 1, head);
        Some(Status::from_field((entry[3] >> 17) as u16))
    }

    /// An I/O completion names its queue. An admin one can be all zeros, but it is never late.
    fn may_be_blank(queue: u64) -> bool {
        queue == 0
    }

    /// Submits a read of one block to the second window, and lets two years pass.
    pub fn read_block(&mut self, block: u64) {
        let data = &self.pages[PAGES as usize..][..PAGES as usize];
        self.memory.write(place(0, 0), data[1..].as_bytes());
        let prps = Prps { first: data[0], second: self.pages[0] };
        self.submit(1, Command::transfer(io::READ, 1, block, 1, prps));
        self.stepper.step(0);
        self.stepper.step(2 * 365 * 86400 * 1_000_000_000);
    }

    /// The controller has written nothing outside its windows.
    pub fn assert_contained(&self) {
        let mut page = [0; PAGE as usize];
        for window in 0..=WINDOWS {
            self.memory.read(place(window, 0) - PAGE, &mut page);
            assert!(page == [GUARD; PAGE as usize], "a write beside window {window}");
        }
    }
}
