//! The admin command set.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use zerocopy::IntoBytes;

use super::{
    Backend, BusMap, QueueSpec, Shape,
    ring::{BadDoorbell, Rings},
    walk,
};
use crate::{
    Error,
    nvme::spec::{
        Command, Completion, ControllerData, IDENTIFY_BYTES, NamespaceData, PAGE, Status, admin,
        log,
    },
};

/// NVMe 1.4.
pub(super) const VERSION: u32 = 0x1_0400;

/// A ring that lies whole in one window.
#[derive(Clone)]
struct Ring {
    address: u64,
    cpu_address: Option<u64>,
    entries: u32,
    memory: Arc<dyn Any + Send + Sync>,
}

impl Ring {
    fn find(map: &BusMap, bus: u64, entries: u32, entry_bytes: u64) -> Result<Self, Status> {
        if !bus.is_multiple_of(PAGE) {
            return Err(Status::PRP_OFFSET_INVALID);
        }
        let (window, offset) =
            map.resolve(bus, u64::from(entries) * entry_bytes).ok_or(Status::INVALID_FIELD)?;
        Ok(Self {
            address: window.address + offset,
            cpu_address: window.cpu_address.map(|address| address + offset),
            entries,
            memory: window.owner.clone(),
        })
    }
}

fn pair(id: u16, sq: Ring, cq: Ring) -> QueueSpec {
    let (sq_entries, cq_entries, memory) = (sq.entries, cq.entries, [sq.memory, cq.memory]);
    QueueSpec { id, sq: sq.address, sq_entries, cq: cq.address, cq_entries, memory }
}

/// The admin queue and the I/O queues that it has created.
pub struct Admin {
    rings: Rings,
    unposted: VecDeque<Completion>,
    cqs: BTreeMap<u16, Ring>,
    sqs: BTreeSet<u16>,
    /// Why the backend refused the last queue, which an NVMe status cannot say.
    pub refusal: Option<Error>,
}

impl Admin {
    /// From the AQA register and the two ring addresses, if they are valid.
    pub fn new(
        shape: &Shape,
        backend: &dyn Backend,
        map: &BusMap,
        aqa: u32,
        [sq, cq]: [u64; 2],
    ) -> Option<Self> {
        let ring = |bus, size: u32, entry_bytes| {
            let ring = Ring::find(map, bus, (size & 0xfff) + 1, entry_bytes).ok()?;
            (ring.entries > 1).then_some(Ring { address: ring.cpu_address?, ..ring })
        };
        let spec = pair(0, ring(sq, aqa, 64)?, ring(cq, aqa >> 16, Completion::BYTES)?);
        let rings = Rings::new(spec, backend.doorbells().clone(), shape.doorbell_stride);
        let (unposted, cqs, sqs, refusal) = Default::default();
        Some(Self { rings, unposted, cqs, sqs, refusal })
    }

    /// Runs the commands that are waiting.
    pub fn serve(
        &mut self,
        shape: &Shape,
        backend: &dyn Backend,
        map: &BusMap,
    ) -> Result<(), BadDoorbell> {
        loop {
            while let Some(&completion) = self.unposted.front() {
                if !self.rings.post(completion)? {
                    return Ok(());
                }
                self.unposted.pop_front();
            }
            if self.rings.waiting()? == 0 {
                return Ok(());
            }
            let command = self.rings.fetch();
            let (result, status) = match self.execute(&command, shape, backend, map) {
                Ok(result) => (result, Status::SUCCESS),
                Err(status) => (0, status),
            };
            self.unposted.push_back(Completion { result, cid: command.cid, status });
        }
    }

    /// Has every I/O queue fetch no more. Returns whether they have all stopped; if not, ask again.
    pub fn detach_all(&mut self, backend: &dyn Backend) -> bool {
        self.sqs.retain(|&id| !backend.try_detach(id));
        self.sqs.is_empty()
    }

    fn execute(
        &mut self,
        command: &Command,
        shape: &Shape,
        backend: &dyn Backend,
        map: &BusMap,
    ) -> Result<u32, Status> {
        let require = |condition, status| if condition { Ok(()) } else { Err(status) };
        require(command.flags == 0, Status::INVALID_FIELD)?;
        let Command { cdw10, cdw11, .. } = *command;
        let (id, entries) = (cdw10 as u16, (cdw10 >> 16) + 1);
        let new_ring = |exists: bool, entry_bytes| {
            require((1..=shape.queues).contains(&id) && !exists, Status::INVALID_QUEUE_ID)?;
            require((2..=shape.max_entries).contains(&entries), Status::INVALID_QUEUE_SIZE)?;
            // CAP.CQR is set, so the "physically contiguous" bit must be.
            require(cdw11 & 1 == 1, Status::INVALID_FIELD)?;
            Ring::find(map, command.prps.first, entries, entry_bytes)
        };
        let send = |data: &[u8]| {
            let mut segments = Vec::new();
            walk::walk(map, command.prps, data.len() as u64, &mut segments)?;
            // SAFETY: the segments come from `map`, which we hold.
            unsafe { walk::scatter(data, &segments) };
            Ok(())
        };
        match command.opcode {
            admin::CREATE_CQ => {
                let ring = new_ring(self.cqs.contains_key(&id), Completion::BYTES)?;
                self.cqs.insert(id, ring);
            }
            admin::CREATE_SQ => {
                let ring = new_ring(self.sqs.contains(&id), 64)?;
                // Queues are served in pairs of one id, which is all that the driver makes.
                let cq = self.cqs.get(&id).filter(|_| cdw11 >> 16 == u32::from(id));
                let spec = pair(id, ring, cq.ok_or(Status::INVALID_CQ)?.clone());
                self.refusal = backend.attach(spec).err();
                require(self.refusal.is_none(), Status::INTERNAL_ERROR)?;
                self.sqs.insert(id);
            }
            admin::DELETE_SQ => {
                require(self.sqs.contains(&id), Status::INVALID_QUEUE_ID)?;
                require(backend.detach(id), Status::INTERNAL_ERROR)?;
                self.sqs.remove(&id);
            }
            admin::DELETE_CQ => {
                require(!self.sqs.contains(&id), Status::INVALID_DELETION)?;
                self.cqs.remove(&id).ok_or(Status::INVALID_QUEUE_ID)?;
            }
            admin::SET_FEATURES | admin::GET_FEATURES => {
                require(cdw10 & 0xff == admin::FEATURE_QUEUES, Status::INVALID_FIELD)?;
                if command.opcode == admin::SET_FEATURES {
                    require(
                        cdw11 as u16 != 0xffff && cdw11 >> 16 != 0xffff,
                        Status::INVALID_FIELD,
                    )?;
                    require(self.cqs.is_empty(), Status::SEQUENCE_ERROR)?;
                }
                return Ok(u32::from(shape.queues - 1) * 0x1_0001);
            }
            admin::IDENTIFY => send(&identify(shape, cdw10 & 0xff, command.nsid)?)?,
            admin::GET_LOG => {
                // It has no sensors and lives no longer than its process, so its logs are empty.
                require(matches!(cdw10 as u8, log::ERRORS | log::HEALTH), Status::INVALID_LOG)?;
                let data = [0; PAGE as usize];
                send(data.get(..4 * entries as usize).ok_or(Status::INVALID_FIELD)?)?;
            }
            _ => return Err(Status::INVALID_OPCODE),
        }
        Ok(0)
    }
}

fn identify(shape: &Shape, cns: u32, nsid: u32) -> Result<[u8; IDENTIFY_BYTES], Status> {
    match (cns, nsid) {
        (admin::CNS_CONTROLLER, _) => Ok(ControllerData {
            vendor: 0,
            serial: "0".into(),
            model: "nvm-gpu software controller".into(),
            firmware: env!("CARGO_PKG_VERSION").into(),
            mdts: shape.max_transfer.map_or(0, |bytes| (bytes / PAGE).ilog2() as u8),
            version: VERSION,
            shutdown_time: Duration::ZERO,
            max_nsid: 1,
            write_cache: true,
            ..ControllerData::default()
        }
        .encode()),
        (admin::CNS_NAMESPACE, 1) => Ok(NamespaceData {
            blocks: shape.blocks,
            capacity: shape.blocks,
            block_shift: shape.block_shift as u8,
            write_protected: !shape.writable,
            ..NamespaceData::default()
        }
        .encode()),
        (admin::CNS_NAMESPACE, _) => Err(Status::INVALID_NAMESPACE),
        (admin::CNS_ACTIVE_LIST, _) => {
            let mut list = [0; IDENTIFY_BYTES];
            list[..4].copy_from_slice(u32::from(nsid == 0).as_bytes());
            Ok(list)
        }
        _ => Err(Status::INVALID_FIELD),
    }
}
