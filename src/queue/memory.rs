//! The memory of GPU queues, and its first values.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::{Placement, buffer::Described, geometry::Geometry, route::Route, sys};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, PinnedMemory},
    nvme::{
        dma::{Contiguity, DmaMemory, Layout, Length, Memory, Span, prp},
        driver::RingShape,
        spec::{Command, PAGE, io},
        volume::{MOST_MEMBERS, Volume},
    },
};

// A block's shared memory has room for the counters of this many members.
const _: () = assert!(MOST_MEMBERS == sys::NVM_MOST_MEMBERS as usize);

/// Zeroed memory, in the GPU or pinned in the host, that both kernels and drives can reach.
fn allocate(
    (device, volume): (&Arc<dyn Device>, &Volume),
    placement: Placement,
    length: Length,
    contiguity: Contiguity,
) -> Result<DmaMemory<dyn Memory>> {
    if placement == Placement::Gpu {
        return Ok(DeviceMemory::mapped(device, volume.transports(), length, contiguity)?.erased());
    }
    let DmaMemory { mappings, memory } = volume.allocate(length, contiguity)?;
    Ok(DmaMemory { mappings, memory: Arc::new(PinnedMemory::pin(&**device, memory)?) })
}

/// The SQs or the CQs of all queue pairs.
pub struct Rings {
    pub dma: DmaMemory<dyn Memory>,
    pub shape: RingShape,
}

impl Rings {
    /// `count` rings of this shape, or smaller ones if only those are contiguous on the bus.
    fn new(
        ends: (&Arc<dyn Device>, &Volume),
        placement: Placement,
        shape: RingShape,
        count: u32,
    ) -> Result<Self> {
        let length = Length::product("the rings", &[count.into(), shape.stride])?;
        let dma = allocate(ends, placement, length, Contiguity::Wanted)?;
        Ok(Self {
            shape: dma.mappings.iter().fold(shape, |shape, view| shape.fit(view, 0, count)),
            dma,
        })
    }
}

/// What only kernels use, in one allocation.
pub struct Tables {
    pub memory: DeviceMemory,
    pub states: Span,
    pub failure: Span,
    free_cids: Span,
    marks: Span,
    records: Span,
    completion_pool: Span,
    routes: Span,
}

impl Tables {
    fn new(
        device: &Arc<dyn Device>,
        geometry: &Geometry,
        queues: u64,
        pairs: u64,
        pool: u32,
    ) -> Result<Self> {
        let mut layout = Layout::default();
        Ok(Self {
            failure: layout.array::<sys::nvm_drive_state>(1)?,
            states: layout.array::<sys::nvm_queue_state>(pairs)?,
            free_cids: layout.array::<u64>(queues * u64::from(geometry.sq_entries))?,
            marks: layout.carve(queues, u64::from(geometry.mark_bits() / 8), 128)?,
            records: layout.array::<sys::nvm_record>(queues * u64::from(geometry.cids))?,
            completion_pool: layout.array::<sys::nvm_completion>(pool.into())?,
            routes: layout.array::<sys::nvm_queue_route>(pairs)?,
            memory: DeviceMemory::new(device, layout.length())?,
        })
    }
}

/// With `n` members, a member's pair `k` is queue `k * n` plus its own index. Ordering queues come
/// after all others.
pub struct QueueMemory {
    /// What was planned, capped by the rings that could be had.
    pub geometry: Geometry,
    pub sq: Rings,
    pub cq: Rings,
    pub tables: Tables,
    /// A PRP list for each CID.
    lists: Option<Described<dyn Memory>>,
    /// On the staged path, the largest command's data for each CID.
    bounce: Option<Described<dyn Memory>>,
    /// For each member, where its ordering reads land, and then their PRP list.
    scratch: Option<DmaMemory<dyn Memory>>,
    pool: u32,
}

impl QueueMemory {
    pub fn new(
        device: &Arc<dyn Device>,
        volume: &Volume,
        route: Route,
        geometry: Geometry,
        owner: u32,
    ) -> Result<Self> {
        let (ends, members) = ((device, volume), volume.members().len() as u32);
        let queues = geometry.queues * members;
        let pairs = queues + u32::from(route.has_ordering_queue()) * members;
        // CQEs live with the data, so that both take one route and arrive in order.
        let with_data = if route.is_staged() { Placement::Host } else { Placement::Gpu };
        let cq = Rings::new(ends, with_data, RingShape::completion(geometry.cq_entries), pairs)?;
        let sq = Rings::new(ends, route.sq, RingShape::submission(geometry.sq_entries), pairs)?;
        let geometry = geometry.capped(sq.shape.entries, cq.shape.entries);

        let per_cid = |placement, bytes| {
            let length = Length(u64::from(queues) * u64::from(geometry.cids) * bytes);
            Described::new(
                device,
                allocate(ends, placement, length, Contiguity::Any)?,
                length,
                owner,
            )
        };
        let lists = geometry
            .needs_lists()
            .then(|| per_cid(route.sq, prp::list_bytes(geometry.command_bytes)));
        let bounce = || route.is_staged().then(|| per_cid(Placement::Host, geometry.command_bytes));
        let scratch = Length(u64::from(members) * (volume.block_bytes().max(PAGE) + PAGE));
        let scratch = || {
            route
                .has_ordering_queue()
                .then(|| allocate(ends, Placement::Gpu, scratch, Contiguity::Any))
        };
        // Twice as many as can be in use, so that a blocking call finds one at once.
        let pool = (2 * device.info().resident_threads).next_power_of_two();
        Ok(Self {
            lists: lists.transpose()?,
            bounce: bounce().transpose()?,
            scratch: scratch().transpose()?,
            tables: Tables::new(device, &geometry, queues.into(), pairs.into(), pool)?,
            geometry,
            sq,
            cq,
            pool,
        })
    }

    pub fn bounce(&self) -> Option<&dyn Memory> {
        self.bounce.as_ref().map(|bounce| &*bounce.dma.memory)
    }

    /// The fields of an `nvm::Drive` that describe this memory.
    pub fn descriptor(&self) -> sys::nvm_drive {
        let (tables, geometry) = (&self.tables, &self.geometry);
        let at = |span: Span| tables.memory.address() + span.offset;
        sys::nvm_drive {
            states: at(tables.states),
            free_cids: at(tables.free_cids),
            marks: at(tables.marks),
            records: at(tables.records),
            completion_pool: at(tables.completion_pool),
            failure: at(tables.failure),
            routes: at(tables.routes),
            sq: self.sq.dma.memory.address(),
            cq: self.cq.dma.memory.address(),
            lists: self.lists.as_ref().map(|lists| lists.descriptor).unwrap_or_default(),
            bounce: self.bounce.as_ref().map(|bounce| bounce.descriptor).unwrap_or_default(),
            cids: geometry.cids,
            sq_entries: geometry.sq_entries,
            cq_entries: geometry.cq_entries,
            cq_batch: geometry.cq_batch(),
            sq_stride: self.sq.shape.stride as u32,
            cq_stride: self.cq.shape.stride as u32,
            list_bytes: prp::list_bytes(geometry.command_bytes) as u32,
            pool_mask: self.pool - 1,
            mark_bits: geometry.mark_bits(),
            member_queues: geometry.queues,
            ..Default::default()
        }
    }

    /// Makes it all as new, for queues with these `routes`. Returns the counters' first value.
    pub fn reset(&self, volume: &Volume, routes: &[sys::nvm_queue_route]) -> Result<u32> {
        let (Geometry { cids, sq_entries, cq_entries, .. }, tables) = (self.geometry, &self.tables);
        // The 32-bit counters start two laps before they wrap, so that every run tests the wrap.
        let origin = (2 * cq_entries.max(self.geometry.mark_bits())).wrapping_neg();
        let state = sys::nvm_queue_state {
            tickets: origin,
            doorbell_shadow: u64::from(origin) << 32 | u64::from(origin),
            reaper: u64::from(origin) << 1,
            ..Default::default()
        };
        // The first tickets have their CIDs. The other slots name a ticket that is past.
        let free_cids = (0..sq_entries).map(|slot| {
            let ticket = origin + slot - if slot < cids { 0 } else { sq_entries };
            u64::from(ticket) << 32 | u64::from(slot)
        });
        let queues = self.geometry.queues as usize * volume.members().len();
        tables.memory.fill(0, tables.memory.length().0, 0)?;
        // Each ordering read also rings the CQ doorbell for the previous one. The first has no
        // previous one, so its queue starts as if the last CQ doorbell had been one entry behind.
        let ordering = sys::nvm_queue_state { cq_rung: cq_entries - 1, ..Default::default() };
        let mut states = vec![state; queues];
        states.resize(routes.len(), ordering);
        tables.memory.upload(tables.states.offset, &states[..])?;
        tables
            .memory
            .upload(tables.free_cids.offset, &Vec::from_iter(free_cids).repeat(queues)[..])?;
        tables.memory.upload(tables.routes.offset, routes)?;
        self.cq.dma.memory.write(0, &vec![0; routes.len() * self.cq.shape.stride as usize])?;
        self.write_ordering_reads(volume, queues as u64).map(|()| origin)
    }

    /// Fills each ordering queue's SQ with reads of LBA 0, so that a kernel need only ring.
    fn write_ordering_reads(&self, volume: &Volume, first_queue: u64) -> Result<()> {
        let Some(scratch) = &self.scratch else { return Ok(()) };
        let bytes = volume.block_bytes();
        for ((index, member), view) in (0..).zip(volume.members()).zip(&scratch.mappings) {
            let start = index * (bytes.max(PAGE) + PAGE);
            let (list_offset, mut list) = (start + bytes.max(PAGE), Vec::new());
            let prps =
                prp::build(view, start, bytes, view, list_offset, |_, entry| list.push(entry));
            scratch.memory.write(list_offset, list.as_bytes())?;
            let read = Command::transfer(io::READ, member.namespace.id(), 0, 1, prps);
            let reads = vec![read; self.geometry.sq_entries as usize];
            self.sq
                .dma
                .memory
                .write((first_queue + index) * self.sq.shape.stride, reads.as_bytes())?;
        }
        Ok(())
    }
}
