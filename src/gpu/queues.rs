//! The host side of the GPU queues: their memory, and its first values.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{
    Buffer, Device, DeviceMemory, DoorbellKind, Ordering, Path, Placement, QueueOptions,
    buffer::{DmaArea, PageTable},
    doorbells::GpuDoorbells,
    geometry::{Geometry, Limits},
    referee::Referee,
    sys,
};
use crate::{
    Result,
    dma::{Contiguity, Layout, Length, Span, prp},
    driver::{Controller, Namespace, QueueSet, RingShape},
    spec::{Command, PAGE, io},
};

/// One way from a drive into a GPU, with nothing left open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub path: Path,
    pub sq: Placement,
    pub ordering: Ordering,
    pub relay: bool,
}

/// Memory of which each id has an equal part.
struct PerId {
    area: DmaArea,
    _table: PageTable,
    descriptor: sys::nvm_buffer,
}

/// The queue pairs on one drive. With `n` members, its pair `k` is queue `k * n` plus its own number.
pub(super) struct Member {
    pub set: QueueSet,
    pub doorbells: GpuDoorbells,
}

/// What only kernels use, in one allocation.
pub(super) struct Tables {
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
        queues: u32,
        pairs: u32,
        completion_pool: u32,
    ) -> Result<Self> {
        let (queues, mut layout) = (u64::from(queues), Layout::default());
        let failure = layout.array::<sys::nvm_failure>(1)?;
        let states = layout.array::<sys::nvm_queue_state>(pairs.into())?;
        let free_cids = layout.array::<u64>(queues * u64::from(geometry.sq_entries))?;
        let marks = layout.carve(queues, u64::from(geometry.mark_bits() / 8), 128)?;
        let records = layout.array::<sys::nvm_record>(queues * u64::from(geometry.ids))?;
        let completion_pool = layout.array::<sys::nvm_completion>(completion_pool.into())?;
        let routes = layout.array::<sys::nvm_queue_route>(pairs.into())?;
        let memory = DeviceMemory::new(device, layout.length())?;
        Ok(Self { memory, states, failure, free_cids, marks, records, completion_pool, routes })
    }
}

/// Queue pairs that a GPU's kernels drive. [`GpuQueues::open`] makes them, and
/// [`GpuQueues::run`] runs a kernel on them.
pub struct GpuQueues {
    // First, so that the drive is done with the memory below before any is freed.
    pub(super) members: Vec<Member>,
    referee: Option<Referee>,
    sq: DmaArea,
    cq: DmaArea,
    bounce: Option<PerId>,
    _lists: Option<PerId>,
    /// For each member, where its ordering reads land, and then their PRP list.
    scratch: Option<DmaArea>,
    pub(super) tables: Tables,
    pub(super) device: Arc<dyn Device>,
    pub(super) namespace: Namespace,
    pub(super) route: Route,
    pub(super) descriptor: sys::nvm_drive,
    /// Each queue's completions before the next launch.
    pub(super) reaped: Vec<u64>,
    pub(super) reason: String,
    pub(super) warnings: Vec<String>,
}

impl GpuQueues {
    pub(super) fn create(
        device: &Arc<dyn Device>,
        namespace: &Namespace,
        options: &QueueOptions,
        route: Route,
    ) -> Result<Self> {
        static OWNERS: AtomicU32 = AtomicU32::new(1);
        let owner = OWNERS.fetch_add(1, Relaxed);
        let (staged, ordered) = (route.path == Path::Staged, route.ordering == Ordering::Read);
        let least = |of: fn(&Controller) -> u32| {
            namespace.controllers().map(|one| of(one)).fold(u32::MAX, u32::min)
        };
        let (count, striping) = (namespace.members().len() as u32, namespace.striping());
        let limits = Limits {
            members: count,
            queue_pairs: least(|one| one.queue_pairs().into()) - u32::from(ordered),
            useful_queues: least(|one| one.transport().useful_queues()),
            max_entries: least(|one| one.capabilities().max_entries),
            max_transfer: namespace.max_transfer(),
            block_bytes: namespace.block_bytes(),
            resident_threads: device.info().resident_threads,
        };
        let geometry = Geometry::plan(options, route.path, &limits)?;
        let member_pairs = geometry.queues + u32::from(ordered);
        let (queues, pairs) = (geometry.queues * count, member_pairs * count);
        let sets = namespace.controllers().map(|one| QueueSet::reserve(one, member_pairs));
        let sets = sets.collect::<Result<Vec<_>>>()?;

        let area = |placement, length, contiguity| {
            DmaArea::new(device, namespace, placement, length, contiguity)
        };
        let rings = |placement, shape: RingShape| -> Result<_> {
            let length = Length::product("the rings", &[pairs.into(), shape.stride])?;
            let area = area(placement, length, Contiguity::Wanted)?;
            Ok((area.mappings.iter().fold(shape, |shape, view| shape.fit(view, 0, pairs)), area))
        };
        // Completions live with the data, so that both take one route and arrive in order.
        let with_data = if staged { Placement::Host } else { Placement::Gpu };
        let (cq_shape, cq) = rings(with_data, RingShape::completion(geometry.cq_entries))?;
        let (sq_shape, sq) = rings(route.sq, RingShape::submission(geometry.sq_entries))?;
        let geometry = geometry.capped(sq_shape.entries, cq_shape.entries);

        let per_id = |placement, bytes| -> Result<_> {
            let length = Length(u64::from(queues) * u64::from(geometry.ids) * bytes);
            let area = area(placement, length, Contiguity::Any)?;
            let table = PageTable::new(device, &area.mappings, length)?;
            Ok(PerId {
                descriptor: table.describe(area.address, length, owner),
                area,
                _table: table,
            })
        };
        let list_bytes = prp::list_bytes(geometry.command_bytes);
        let lists = geometry.needs_lists().then(|| per_id(route.sq, list_bytes)).transpose()?;
        let bounce = staged.then(|| per_id(Placement::Host, geometry.command_bytes)).transpose()?;
        let scratch = Length(u64::from(count) * (namespace.block_bytes().max(PAGE) + PAGE));
        let scratch =
            ordered.then(|| area(Placement::Gpu, scratch, Contiguity::Any)).transpose()?;

        let member = |(set, controller): (QueueSet, &Arc<Controller>)| {
            let first = set.first();
            let direct = (!route.relay).then(|| GpuDoorbells::direct(&**device, controller, first));
            let relayed = || GpuDoorbells::relayed(&**device, controller, first, member_pairs);
            Ok(Member { set, doorbells: direct.flatten().unwrap_or_else(relayed)? })
        };
        let members = sets.into_iter().zip(namespace.controllers()).map(member);
        let members = members.collect::<Result<Vec<_>>>()?;
        let needs_cpu = members.iter().any(|member| member.doorbells.kind != DoorbellKind::Mmio)
            && !device.info().simulated_time;
        let referee = needs_cpu.then(|| Referee::start(&**device, options.timeout)).transpose()?;
        // Twice as many as can be in use, so that a blocking call finds one at once.
        let completion_pool = (2 * limits.resident_threads).next_power_of_two();
        let tables = Tables::new(device, &geometry, queues, pairs, completion_pool)?;

        let at = |span: Span| tables.memory.address() + span.offset;
        let flag = |on: bool, flag| if on { flag } else { 0 };
        let descriptor = sys::nvm_drive {
            blocks: namespace.blocks(),
            timeout_ns: options.timeout.as_nanos().min(1 << 62) as u64,
            states: at(tables.states),
            free_cids: at(tables.free_cids),
            marks: at(tables.marks),
            records: at(tables.records),
            sq: sq.address,
            cq: cq.address,
            doorbells: members[0].doorbells.address,
            completion_pool: at(tables.completion_pool),
            failure: at(tables.failure),
            timeout_ack: referee.as_ref().map_or(0, Referee::address),
            routes: at(tables.routes),
            reciprocal: (u64::MAX / u64::from(count)).wrapping_add(1),
            lists: lists.as_ref().map(|lists| lists.descriptor).unwrap_or_default(),
            bounce: bounce.as_ref().map(|bounce| bounce.descriptor).unwrap_or_default(),
            block_shift: namespace.block_shift(),
            command_shift: geometry.command_bytes.ilog2() - namespace.block_shift(),
            nsid: namespace.id(),
            flags: flag(namespace.is_writable(), sys::NVM_FLAG_WRITABLE)
                | flag(staged, sys::NVM_FLAG_STAGED)
                | flag(ordered, sys::NVM_FLAG_ORDERING_READ)
                | flag(staged && options.poison, sys::NVM_FLAG_POISON)
                | flag(striping.is_some(), sys::NVM_FLAG_STRIPED),
            owner,
            queues,
            cids: geometry.ids,
            sq_entries: geometry.sq_entries,
            cq_entries: geometry.cq_entries,
            cq_batch: geometry.cq_batch(),
            sq_stride: sq_shape.stride as u32,
            cq_stride: cq_shape.stride as u32,
            doorbell_stride: members[0].doorbells.stride,
            list_bytes: list_bytes as u32,
            pool_mask: completion_pool - 1,
            mark_bits: geometry.mark_bits(),
            members: count,
            member_queues: geometry.queues,
            unit_shift: striping.map_or(0, |it| it.unit.ilog2() - namespace.block_shift()),
            array_serial: 0,
        };
        Ok(Self {
            members,
            referee,
            sq,
            cq,
            bounce,
            _lists: lists,
            scratch,
            tables,
            device: device.clone(),
            namespace: namespace.clone(),
            route,
            descriptor,
            reaped: vec![0; pairs as usize],
            reason: String::new(),
            warnings: geometry.shortfall(options, &limits).into_iter().collect(),
        })
    }

    /// Whether no reset has removed any of the queues.
    pub(super) fn is_live(&self) -> bool {
        self.members.iter().all(|member| member.set.is_live())
    }

    /// Creates the queues on the controller, if they are new or a reset has removed them.
    pub(super) fn revive(&mut self) -> Result<()> {
        if self.is_live() {
            return Ok(());
        }
        // The members start afresh together, so those that were not reset give up their queues.
        self.members.iter_mut().for_each(|member| member.set.delete());
        let (drive, tables) = (&self.descriptor, &self.tables);
        // The 32-bit counters start two laps before they wrap, so that every run tests the wrap.
        let origin = (2 * drive.cq_entries.max(drive.mark_bits)).wrapping_neg();
        let reaper = u64::from(origin) << 1;
        let state = sys::nvm_queue_state {
            tickets: origin,
            doorbell_shadow: u64::from(origin) << 32 | u64::from(origin),
            reaper,
            ..Default::default()
        };
        // The first tickets have their ids. The other slots name a ticket that is past.
        let free_cids = (0..drive.sq_entries).map(|slot| {
            let ticket = origin + slot - if slot < drive.cids { 0 } else { drive.sq_entries };
            u64::from(ticket) << 32 | u64::from(slot)
        });
        let queues = drive.queues as usize;
        tables.memory.fill(0, tables.memory.length().0, 0)?;
        tables.memory.upload(tables.states.offset, &vec![state; queues][..])?;
        tables
            .memory
            .upload(tables.free_cids.offset, &free_cids.collect::<Vec<_>>().repeat(queues)[..])?;
        self.reaped.fill(0);
        self.reaped[..queues].fill(origin.into());
        self.cq.clear()?;
        self.members.iter().for_each(|member| member.doorbells.clear());
        tables.memory.upload(tables.routes.offset, &self.routes()[..])?;
        self.referee.iter().for_each(Referee::clear);
        self.write_ordering_reads()?;

        for (number, member) in self.members.iter_mut().enumerate() {
            let ring = |area: &DmaArea, pair: u32, stride: u32| {
                let index = u64::from(pair * drive.members) + number as u64;
                area.mappings[number].bus(index * u64::from(stride))
            };
            member.set.create(drive.sq_entries, drive.cq_entries, |pair| {
                (ring(&self.sq, pair, drive.sq_stride), ring(&self.cq, pair, drive.cq_stride))
            })?;
        }
        Ok(())
    }

    /// Where each queue routes, the ordering queues too.
    fn routes(&self) -> Vec<sys::nvm_queue_route> {
        let lead = |index: usize| {
            let (pair, member) = (index / self.members.len(), index % self.members.len());
            let GpuDoorbells { address, stride, .. } = self.members[member].doorbells;
            sys::nvm_queue_route {
                doorbells: [0, 1]
                    .map(|which| address + (2 * pair as u64 + which) * u64::from(stride)),
                member: member as u64,
                nsid: self.namespace.members()[member].id().into(),
            }
        };
        (0..self.reaped.len()).map(lead).collect()
    }

    /// Fills each ordering queue's ring with reads of block 0, so that a kernel need only ring.
    fn write_ordering_reads(&self) -> Result<()> {
        let Some(scratch) = &self.scratch else { return Ok(()) };
        let (drive, bytes) = (&self.descriptor, self.namespace.block_bytes());
        for ((number, member), view) in (0..).zip(self.namespace.members()).zip(&scratch.mappings) {
            let start = number * (bytes.max(PAGE) + PAGE);
            let (list_offset, mut list) = (start + bytes.max(PAGE), Vec::new());
            let prps =
                prp::build(view, start, bytes, view, list_offset, |_, entry| list.push(entry));
            scratch.write(list_offset, &list)?;
            let read = Command::transfer(io::READ, member.id(), 0, 1, prps);
            let ring = (u64::from(drive.queues) + number) * u64::from(drive.sq_stride);
            self.sq.write(ring, &vec![read; drive.sq_entries as usize])?;
        }
        Ok(())
    }

    /// Sets the bounce space of each member's first two ids, which its first two commands get, to
    /// `poison`.
    pub(super) fn poison_first_ids(&self, poison: u8) -> Result<()> {
        let Some(bounce) = &self.bounce else { return Ok(()) };
        let drive = &self.descriptor;
        let of_ids = |ids: u32| u64::from(ids) << (drive.command_shift + drive.block_shift);
        let two = vec![poison; of_ids(drive.cids.min(2)) as usize];
        (0..drive.members).try_for_each(|queue| bounce.area.write(of_ids(queue * drive.cids), &two))
    }

    /// Allocates a zeroed buffer that requests on these queues may name.
    pub fn buffer(&self, length: Length) -> Result<Buffer> {
        let writer = (self.route.path == Path::Direct).then_some(&self.namespace);
        Buffer::new(&self.device, writer, length, self.descriptor.owner)
    }

    /// What a kernel takes as an `nvm::Drive`.
    pub fn descriptor(&self) -> sys::nvm_drive {
        self.descriptor
    }

    /// The macros that compile a kernel for these queues alone.
    pub fn defines(&self) -> &'static [&'static str] {
        let plain = self.route.path == Path::Direct
            && self.route.ordering == Ordering::Native
            && self.members.len() == 1;
        if plain { &["NVM_DIRECT_ONLY"] } else { &[] }
    }

    /// The device whose kernels drive them.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// The path in use.
    pub fn path(&self) -> Path {
        self.route.path
    }

    /// Why it is that one.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// How doorbells reach the controller: relayed, if any member's are.
    pub fn doorbell(&self) -> DoorbellKind {
        let mut kinds = self.members.iter().map(|member| member.doorbells.kind);
        kinds.find(|&kind| kind == DoorbellKind::Relayed).unwrap_or(self.members[0].doorbells.kind)
    }

    /// What is not as it was asked for.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
