//! The four legs of the direct path, each tried alone. A trial reads block 0 with everything in
//! host memory and the CPU at the doorbell, but for the one part that its leg gives to the GPU.

use std::{
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
    time::{Duration, Instant},
};

use zerocopy::IntoBytes;

use super::{
    Device, DeviceMemory, Grid, Kernel, Program, device::pause, doorbells::GpuDoorbells, sys,
};
use crate::{
    Error, ErrorKind, Result,
    dma::{Contiguity, Length, Mapping, Region, prp},
    driver::{Namespace, QueueSet},
    error,
    spec::{Command, Completion, PAGE, io},
    transport::{DriveKind, Transport},
};

/// The kernel that only rings a doorbell.
pub const RING: Program = crate::program!(nvm_ring, "", "legs.cu", ["legs.h"]);

const DEADLINE: Duration = Duration::from_secs(2);
/// The least that a ring may hold.
const ENTRIES: u32 = 2;
/// Neither zeros nor ones, which is what a fetch from the wrong place brings.
const COMMAND_ID: u16 = 0x1e65;

/// One of the transfers that the direct path is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// The GPU writes the drive's doorbell.
    Doorbell,
    /// The drive reads a command from GPU memory.
    CommandFetch,
    /// The drive writes data to GPU memory.
    DataWrite,
    /// The drive writes a completion to GPU memory.
    CompletionWrite,
}

impl Leg {
    /// In the order in which a read takes them.
    pub const ALL: [Self; 4] =
        [Self::Doorbell, Self::CommandFetch, Self::DataWrite, Self::CompletionWrite];

    /// What to do if it loses its transfer.
    fn remedy(self) -> &'static str {
        match self {
            Self::Doorbell => {
                "boot with iommu=pt, since the write passes the GPU's IOMMU domain; until then, the \
                 staged path relays doorbells"
            }
            Self::CommandFetch => {
                "some host bridges pass no peer reads: pass --sq=host, or put both under one switch"
            }
            Self::DataWrite | Self::CompletionWrite => {
                "look for IOMMU faults in dmesg, boot with iommu=pt, or put both under one switch; \
                 until then, pass --path=staged"
            }
        }
    }
}

/// Zeroed memory that the drive can reach. The mapping ends first.
enum Area {
    Host(Region),
    Gpu(Mapping, DeviceMemory),
}

impl Area {
    fn new(transport: &dyn Transport, gpu: Option<&Arc<dyn Device>>, bytes: u64) -> Result<Self> {
        let Some(device) = gpu else {
            return transport
                .allocate(Length(bytes).padded(PAGE)?, Contiguity::Any)
                .map(Self::Host);
        };
        if transport.kind() == DriveKind::Pcie && !device.info().peer_dma {
            return Err(error!(Unsupported, "{} has no GPUDirect RDMA", device.info().name));
        }
        let memory = DeviceMemory::new(device, Length(bytes))?;
        Ok(Self::Gpu(transport.map_peer(&memory.as_peer(), Contiguity::Any)?, memory))
    }

    fn mapping(&self) -> &Mapping {
        match self {
            Self::Host(Region { mapping, .. }) | Self::Gpu(mapping, _) => mapping,
        }
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Host(region) => region.memory.write(0, bytes),
            Self::Gpu(_, memory) => memory.upload(0, bytes)?,
        }
        Ok(())
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(region) => region.memory.read(0, bytes),
            Self::Gpu(_, memory) => memory.download(0, bytes)?,
        }
        Ok(())
    }

    /// The first entry of a completion ring, once it is there.
    fn completion(&self) -> Result<Option<Completion>> {
        let last = match self {
            Self::Host(region) => region.memory.word(12).load(Ordering::Relaxed),
            Self::Gpu(_, memory) => memory.to_vec(12, 1)?[0],
        };
        // The data is read only after the entry that announces it.
        fence(Ordering::Acquire);
        Ok((last & Completion::PHASE != 0).then(|| Completion::decode(0, last)))
    }
}

/// Looks until `look` finds something, or the deadline has passed.
fn poll<T>(mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        // Judged before the look, so that time spent descheduled is no timeout.
        let late = start.elapsed() > DEADLINE;
        let found = look()?;
        if found.is_some() || late {
            return Ok(found);
        }
        pause(start);
    }
}

/// A queue pair with one read on it, which has not been announced yet.
struct Trial<'a> {
    // First, so that the drive is done with the memory below before any is freed.
    set: QueueSet,
    namespace: &'a Namespace,
    cq: Area,
    data: Area,
    _commands: [Area; 2],
    bell: Option<(GpuDoorbells, Kernel<sys::nvm_ring_params>)>,
}

impl<'a> Trial<'a> {
    /// `poison` is what the data's place holds until the drive writes it.
    fn new(
        namespace: &'a Namespace,
        gpu: Option<(Leg, &Arc<dyn Device>)>,
        poison: &[u8],
    ) -> Result<Self> {
        let (controller, bytes) = (namespace.controller(), namespace.block_bytes());
        let gpu_for = |part| gpu.filter(|(leg, _)| *leg == part).map(|(_, device)| device);
        let area = |gpu, bytes| Area::new(&**controller.transport(), gpu, bytes);
        let sq = area(gpu_for(Leg::CommandFetch), PAGE)?;
        let cq = area(gpu_for(Leg::CompletionWrite), PAGE)?;
        let (data, list) = (area(gpu_for(Leg::DataWrite), bytes)?, area(None, PAGE)?);

        let mut entries = Vec::new();
        let prps =
            prp::build(data.mapping(), 0, bytes, list.mapping(), 0, |_, it| entries.push(it));
        let read = Command::transfer(io::READ, namespace.id(), 0, 1, prps);
        list.write(entries.as_bytes())?;
        sq.write(Command { id: COMMAND_ID, ..read }.as_bytes())?;
        data.write(poison)?;

        let mut set = QueueSet::reserve(controller, 1)?;
        let bell = gpu_for(Leg::Doorbell).map(|device| {
            let doorbells =
                GpuDoorbells::direct(&**device, controller, set.first()).ok_or_else(|| {
                    error!(
                        Unsupported,
                        "sysfs will not map the doorbells, so a CPU thread relays them"
                    )
                    .with_help(
                        "run as root on a kernel that is not locked down, or use the helper module",
                    )
                })??;
            Ok((doorbells, Kernel::load(&**device, &RING, &[])?))
        });
        let bell = bell.transpose()?;
        set.create(ENTRIES, ENTRIES, |_| (sq.mapping().bus(0), cq.mapping().bus(0)))?;
        Ok(Self { set, namespace, cq, data, _commands: [sq, list], bell })
    }

    fn ring_and_wait(&self) -> Result<()> {
        let controller = self.namespace.controller();
        if let Some((doorbells, kernel)) = &self.bell {
            let params = sys::nvm_ring_params { doorbell: doorbells.address };
            // SAFETY: this is the kernel's structure, and `self` keeps the doorbell mapped.
            unsafe { kernel.launch(Grid::covering(1), &params) }?.wait()?;
        } else {
            let doorbell = controller.capabilities().sq_doorbell(self.set.first());
            controller.transport().write32(doorbell, 1);
        }
        let look = || controller.check_health().and_then(|()| self.cq.completion());
        match poll(look)? {
            None => Err(error!(Timeout, "no completion within {DEADLINE:?}")),
            Some(Completion { id, .. }) if id != COMMAND_ID => {
                Err(error!(Mismatch, "the drive completed a command that we did not write"))
            }
            Some(Completion { status, .. }) if !status.is_success() => {
                Err(Error::new(ErrorKind::Command(status), format!("the read failed: {status}")))
            }
            Some(_) => Ok(()),
        }
    }

    /// Runs the read, and returns the data. If that is `expected`, it waits for it: data and
    /// completion may have taken different routes.
    fn run(self, expected: Option<&[u8]>) -> Result<Vec<u8>> {
        let controller = self.namespace.controller();
        let mut block = vec![0; self.namespace.block_bytes() as usize];
        let arrived = || {
            self.data.read(&mut block)?;
            Ok(expected.is_none_or(|expected| expected == block).then_some(()))
        };
        controller.transport().begin_io()?;
        let result = self.ring_and_wait().and_then(|()| {
            poll(arrived)?
                .ok_or_else(|| error!(Mismatch, "the read succeeded, but its data did not arrive"))
        });
        let result = result.and(controller.transport().end_io());
        if result.is_err() {
            // The command may still be running. The error to report is the first.
            let _ = controller.halt();
        }
        result.map(|()| block)
    }
}

/// A drive that has passed the trial in which no GPU takes part.
pub struct Legs<'a> {
    namespace: &'a Namespace,
    block: Vec<u8>,
}

impl<'a> Legs<'a> {
    /// Reads block 0 into host memory, for the legs to be compared with.
    pub fn new(namespace: &'a Namespace) -> Result<Self> {
        let poisoned =
            |poison| Trial::new(namespace, None, &vec![poison; namespace.block_bytes() as usize]);
        // A byte that the drive did not write differs between the two.
        let block = poisoned(0xa5)?.run(None)?;
        poisoned(0x5a)?.run(Some(&block))?;
        Ok(Self { namespace, block })
    }

    /// Tries one leg. [`ErrorKind::Unsupported`] means that it could not even be set up.
    pub fn try_leg(&self, device: &Arc<dyn Device>, leg: Leg) -> Result<()> {
        let poison: Vec<u8> = self.block.iter().map(|byte| !byte).collect();
        let trial = Trial::new(self.namespace, Some((leg, device)), &poison)?;
        let on_pcie = self.namespace.controller().transport().kind() == DriveKind::Pcie;
        trial.run(Some(&self.block)).map(drop).map_err(|error| {
            if on_pcie && error.help().is_none() { error.with_help(leg.remedy()) } else { error }
        })
    }
}
