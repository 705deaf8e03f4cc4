//! The driver on a controller that says anything of itself. It refuses the namespace, or has limits
//! with which it can build queues and commands.

use std::{sync::Arc, time::Duration};

use arbitrary::Arbitrary;
use nvm_gpu::{
    ErrorKind, Result,
    internals::{
        dma::{BusAddr, Capacity, Contiguity, DmaMemory, HostMemory, Length, Mapping, Peer},
        driver::{Controller, Namespace},
        soft::{EmuConfig, Stepper, Workers},
        spec::{
            PAGE, admin,
            registers::{ASQ, DOORBELLS},
        },
        transport::{Doorbells, DriveKind, SoftTransport, Transport},
        volume::{CpuQueue, Member, Volume},
    },
};
use parking_lot::Mutex;

/// A change to the answer of an admin command.
#[derive(Arbitrary, Debug)]
struct Lie {
    /// The identify structure, by its CNS.
    structure: u8,
    offset: u16,
    bytes: Vec<u8>,
}

/// What to open, and what the controller says.
#[derive(Arbitrary, Debug)]
pub struct Input {
    id: u8,
    writable: bool,
    blocks: u16,
    lies: Vec<Lie>,
}

/// A software controller that serves inside each doorbell write, and whose identify data is changed.
struct Liar {
    inner: Arc<SoftTransport>,
    stepper: Stepper,
    lies: Vec<Lie>,
    regions: Mutex<Vec<(Vec<BusAddr>, Arc<HostMemory>)>>,
    admin_tail: Mutex<u32>,
}

impl Liar {
    fn locate(&self, bus: u64) -> (Arc<HostMemory>, u64) {
        let find = |(pages, memory): &(Vec<BusAddr>, Arc<HostMemory>)| {
            let page = pages.iter().position(|page| page.0 == bus - bus % PAGE)?;
            Some((memory.clone(), page as u64 * PAGE + bus % PAGE))
        };
        self.regions.lock().iter().find_map(find).expect("the driver names its own memory")
    }

    fn falsify(&self, slot: u32) {
        let ring = u64::from(self.read32(ASQ + 4)) << 32 | u64::from(self.read32(ASQ));
        let ((memory, at), mut command) = (self.locate(ring + 64 * u64::from(slot)), [0; 64]);
        memory.read(at, &mut command);
        if command[0] != admin::IDENTIFY {
            return;
        }
        let (memory, page) = self.locate(u64::from_le_bytes(command[24..32].try_into().unwrap()));
        for lie in self.lies.iter().filter(|lie| lie.structure % 3 == command[40]) {
            let offset = u64::from(lie.offset) % PAGE;
            memory
                .write(page + offset, &lie.bytes[..lie.bytes.len().min((PAGE - offset) as usize)]);
        }
    }
}

impl Transport for Liar {
    fn kind(&self) -> DriveKind {
        self.inner.kind()
    }

    fn read32(&self, offset: u64) -> u32 {
        self.inner.read32(offset)
    }

    unsafe fn write32(&self, offset: u64, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.inner.write32(offset, value) };
        self.stepper.step(0);
        match offset {
            ASQ => *self.admin_tail.lock() = 0,
            DOORBELLS => self.falsify(std::mem::replace(&mut self.admin_tail.lock(), value)),
            _ => {}
        }
    }

    fn doorbells(&self) -> Doorbells {
        Doorbells::Relayed
    }

    fn allocate(&self, capacity: Capacity, contiguity: Contiguity) -> Result<DmaMemory> {
        let region = self.inner.allocate(capacity, contiguity)?;
        self.regions.lock().push((region.mappings[0].pages().to_vec(), region.memory.clone()));
        Ok(region)
    }

    fn map_peer(&self, peer: &Peer, contiguity: Contiguity) -> Result<Mapping> {
        self.inner.map_peer(peer, contiguity)
    }

    fn stop_dma(&self) -> Result<()> {
        self.inner.stop_dma()
    }
}

/// Opens the namespace, and reads its last blocks.
pub fn check(Input { id, writable, blocks, lies }: Input) {
    const BUFFER: u64 = 256 << 10;
    let config = EmuConfig::parse("").unwrap();
    let (shape, (workers, stepper)) = (config.shape.clone(), Workers::stepped(config).unwrap());
    let inner = SoftTransport::new(DriveKind::Emu, shape, Box::new(workers));
    let (regions, admin_tail) = Default::default();
    let transport = Arc::new(Liar { inner, stepper, lies, regions, admin_tail });
    let Ok(controller) = Controller::open("liar", transport.clone()) else { return };
    assert!(Namespace::active(&controller).map_or(true, |ids| ids.len() <= 1024));
    let Ok(namespace) = Namespace::open(&controller, id.into(), writable) else { return };

    let (all, most) = (namespace.blocks(), namespace.max_transfer());
    assert!(all > 0 && all.checked_mul(namespace.block_bytes()).is_some());
    assert!(most.is_power_of_two() && most >= namespace.block_bytes());
    let volume = Volume::from(Member::of(namespace.clone()));
    assert!(volume.check_blocks(all, 1).is_err());
    let blocks = u64::from(blocks).clamp(1, all.min(BUFFER >> namespace.block_shift()));
    let data = transport.allocate(Length(BUFFER).padded(PAGE).unwrap(), Contiguity::Any).unwrap();
    let mut queue = CpuQueue::new(&volume, 4, Duration::from_secs(60)).unwrap();
    if let Err(error) = queue.read(all - blocks, blocks, &data.mappings, 0) {
        assert!(
            matches!(error.kind(), ErrorKind::Command(_)),
            "only the drive may refuse: {error}"
        );
    }
}
