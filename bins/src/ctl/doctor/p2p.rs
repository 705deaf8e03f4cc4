//! The four peer-to-peer transfers of the direct path, each checked alone. A check reads LBA 0 with
//! everything in host memory and the CPU at the doorbell, but for the one part that it gives to the GPU.

use std::{sync::Arc, time::Duration};

use nvm_gpu::{
    Error, ErrorKind, Result, error,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Program},
        dma::{self, Contiguity, DmaMemory, Length, Memory, Poison, prp},
        driver::QueueSet,
        queue::GpuDoorbells,
        spec::{Command, Completion, PAGE, io},
        volume::Volume,
        wait::Backoff,
    },
    program,
};
use zerocopy::IntoBytes;

use super::sys::nvm_ring_params;

/// The kernel that only rings a doorbell.
pub const RING: Program = program!(nvm_ring, "", "ring.cu", ["ring.h"]);

const DEADLINE: Duration = Duration::from_secs(2);
/// The least that a ring may hold.
const ENTRIES: u32 = 2;
/// Neither zeros nor ones, which is what a fetch from the wrong place brings.
const CID: u16 = 0x1e65;

/// One of the transfers that the direct path is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// The GPU writes the drive's doorbell.
    Doorbell,
    /// The drive reads an SQE from GPU memory.
    CommandFetch,
    /// The drive writes data to GPU memory.
    DataWrite,
    /// The drive writes a CQE to GPU memory.
    CompletionWrite,
}

impl Transfer {
    /// In the order in which a read makes them.
    pub const ALL: [Self; 4] =
        [Self::Doorbell, Self::CommandFetch, Self::DataWrite, Self::CompletionWrite];

    /// What to do if it is lost.
    fn remedy(self) -> &'static str {
        match self {
            Self::Doorbell => {
                "put both under one switch; until then, a CPU thread relays the doorbells"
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

/// The transfer that a GPU takes part in, if any does.
type OnGpu<'a> = Option<(Transfer, &'a Arc<dyn Device>)>;

/// The first CQE of a ring, once it is there.
fn completion(cq: &dyn Memory) -> Result<Option<Completion>> {
    // The second read is whole, since the drive writes a CQE only once.
    let mut last = [0u32; 2];
    last.iter_mut().try_for_each(|word| cq.read(12, word.as_mut_bytes()))?;
    // The data is read only after the CQE that announces it.
    dma::read_barrier();
    Ok((last[0] & Completion::PHASE != 0).then(|| Completion::decode(0, last[1])))
}

/// Reads LBA 0 of a single drive on a queue pair of its own. It waits for the data to be `expected`,
/// or to arrive at all: the data and the CQE may have taken different routes.
fn read(drive: &Volume, on_gpu: OnGpu<'_>, expected: Option<&[u8]>) -> Result<Vec<u8>> {
    let (namespace, bytes) = (&drive.members()[0].namespace, drive.block_bytes());
    let controller = namespace.controller();
    let gpu_for = |part| on_gpu.filter(|(transfer, _)| *transfer == part).map(|(_, gpu)| gpu);
    let allocate = |gpu: Option<_>, bytes| match gpu {
        Some(gpu) => DeviceMemory::mapped(gpu, drive.transports(), Length(bytes), Contiguity::Any)
            .map(DmaMemory::erased),
        None => drive.allocate(Length(bytes), Contiguity::Any).map(DmaMemory::erased),
    };
    let sq = allocate(gpu_for(Transfer::CommandFetch), PAGE)?;
    let cq = allocate(gpu_for(Transfer::CompletionWrite), PAGE)?;
    let (data, list) = (allocate(gpu_for(Transfer::DataWrite), bytes)?, allocate(None, PAGE)?);
    let mut entries = Vec::new();
    let prps = prp::build(&data.mappings[0], 0, bytes, &list.mappings[0], 0, |_, entry| {
        entries.push(entry)
    });
    list.memory.write(0, entries.as_bytes())?;
    sq.memory.write(
        0,
        Command { cid: CID, ..Command::transfer(io::READ, namespace.id(), 0, 1, prps) }.as_bytes(),
    )?;
    let poison = Poison::new(&*data.memory, 0, bytes)?;

    let mut set = QueueSet::reserve(controller, 1)?;
    let ringer = gpu_for(Transfer::Doorbell).map(|gpu| {
        let doorbells =
            GpuDoorbells::direct(&**gpu, controller, set.first()).ok_or_else(|| {
                error!(Unsupported, "sysfs will not map the doorbells, so a CPU thread relays them")
                    .with_help(
                        "run as root on a kernel that is not locked down, or use the helper module",
                    )
            })??;
        Ok::<_, Error>((doorbells, Kernel::load(&**gpu, &RING, &[])?, gpu.lease_stream()?))
    });
    let ringer = ringer.transpose()?;
    // SAFETY: the rings are a page each, and `set` is deleted below, before they are dropped.
    unsafe { set.create(ENTRIES, ENTRIES, |_| (sq.mappings[0].bus(0), cq.mappings[0].bus(0))) }?;
    let run = || {
        match &ringer {
            Some((doorbells, kernel, (stream, _))) => {
                let params = nvm_ring_params { doorbell: doorbells.address };
                // SAFETY: this is the kernel's structure, and the doorbell stays mapped.
                unsafe { kernel.launch(*stream, Grid::covering(1), &params) }?.wait()?;
            }
            // SAFETY: the one SQE names only `data` and `list`.
            None => unsafe {
                controller
                    .transport()
                    .write32(controller.capabilities().sq_doorbell(set.first()), 1)
            },
        }
        let completed =
            || controller.check_health().and_then(|()| completion(&*cq.memory)).transpose();
        let late = || Err(error!(Timeout, "no completion within {DEADLINE:?}"));
        let Completion { cid, status, .. } =
            Backoff::SLEEP.poll(DEADLINE, completed).unwrap_or_else(late)?;
        if cid != CID {
            return Err(error!(Mismatch, "the drive completed a command that we did not write"));
        }
        if !status.is_success() {
            return Err(Error::new(
                ErrorKind::Command(status),
                format!("the read failed: {status}"),
            ));
        }
        let is_expected = |found: &Vec<u8>| expected.is_none_or(|expected| expected == found);
        let arrived =
            || poison.replaced(&*data.memory).map(|found| found.filter(is_expected)).transpose();
        let lost = || Err(error!(Mismatch, "the read succeeded, but its data did not arrive"));
        Backoff::SLEEP.poll(DEADLINE, arrived).unwrap_or_else(lost)
    };
    let result = drive.begin_io().and_then(|()| {
        let (result, ended) = (run(), drive.end_io());
        result.and_then(|block| ended.map(|()| block))
    });
    if result.is_err() {
        // The command may still be running.
        set.abandon();
    }
    set.delete();
    result
}

/// A drive that the CPU can read.
pub struct P2pChecks<'a> {
    drive: &'a Volume,
    block: Vec<u8>,
}

impl<'a> P2pChecks<'a> {
    /// Reads LBA 0 into host memory, for the checks to be compared with.
    pub fn new(drive: &'a Volume) -> Result<Self> {
        // The two reads have different poison, so a byte that the drive did not write differs.
        let block = read(drive, None, None)?;
        read(drive, None, Some(&block)).map(|block| Self { drive, block })
    }

    /// Checks one transfer. [`ErrorKind::Unsupported`] means that it could not even be set up.
    pub fn check(&self, gpu: &Arc<dyn Device>, transfer: Transfer) -> Result<()> {
        read(self.drive, Some((transfer, gpu)), Some(&self.block)).map(drop).map_err(|error| {
            let has_remedy = self.drive.crosses_pcie() && error.help().is_none();
            if has_remedy { error.with_help(transfer.remedy()) } else { error }
        })
    }
}
