//! Queue pairs that a GPU's kernels drive: making them, and their descriptor for kernels.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use super::{
    Buffer, DoorbellKind, GpuDoorbells, Path, QueueConfig,
    doorbells::Relay,
    geometry::{Geometry, Limits},
    mapped_file::MappedFile,
    memory::{QueueMemory, Rings},
    route::Route,
    sys,
    timeout::TimeoutMonitor,
};
use crate::{
    Result,
    cuda::Device,
    error,
    nvme::{dma::Length, driver::QueueSet, volume::Volume},
};

/// The bits of a descriptor's owner that its buffers have too. The layout number is above them.
const OWNER_MASK: u32 = (1 << sys::NVM_LAYOUT_SHIFT) - 1;
/// How often a file is mapped again because it changed while that was done.
const MAPPING_ATTEMPTS: u32 = 10;

/// Queue pairs on each member of a volume. [`GpuQueues::open`] makes them.
pub struct GpuQueues {
    pub(super) device: Arc<dyn Device>,
    /// The drives that have the queues.
    pub(super) volume: Volume,
    /// What they read, if that is a file on such a drive.
    pub(super) file: Option<MappedFile>,
    /// Each member's queue pairs, and their doorbells.
    pub(super) sets: Vec<QueueSet>,
    pub(super) doorbells: Vec<GpuDoorbells>,
    pub(super) memory: QueueMemory,
    monitor: Option<TimeoutMonitor>,
    route: Route,
    pub(super) descriptor: sys::nvm_drive,
    access: sys::nvm_byte_access,
    /// Each queue's completions before the current launch.
    pub(super) reaped: Vec<u64>,
    /// The doorbell relays, from `begin` to `end`.
    pub(super) active: Option<Vec<Option<Relay>>>,
    /// Whether the route crosses a PCIe bus, and has yet to be proven.
    pub(super) may_lose_transfers: bool,
    pub(super) reason: String,
    pub(super) warnings: Vec<String>,
}

/// Whether the volume's LBAs are those of one namespace, and no boundary splits a command.
fn is_plain(volume: &Volume) -> bool {
    volume.is_identity() && volume.boundary().is_none()
}

fn staged_defines(volume: &Volume) -> &'static [&'static str] {
    if is_plain(volume) { GpuQueues::STAGED_DEFINES } else { &["NVM_DEEP_COPIES"] }
}

impl GpuQueues {
    /// What [`GpuQueues::defines`] gives for a file or one drive on the staged path.
    pub const STAGED_DEFINES: &[&str] = &["NVM_STAGED_ONLY", "NVM_DEEP_COPIES"];

    pub(super) fn create(
        device: &Arc<dyn Device>,
        (volume, file): (&Volume, Option<MappedFile>),
        config: &QueueConfig,
        route: Route,
    ) -> Result<Self> {
        static OWNERS: AtomicU32 = AtomicU32::new(1);
        let owner = OWNERS.fetch_add(1, Relaxed) & OWNER_MASK;
        let limits = Limits::of(device.info(), volume, config, route);
        let planned = Geometry::plan(config, route.path, &limits)?;
        let pairs = planned.queues + u32::from(route.has_ordering_queue());
        let sets = volume.controllers().map(|controller| QueueSet::reserve(controller, pairs));
        let sets = sets.collect::<Result<Vec<_>>>()?;
        let doorbells = volume.controllers().zip(&sets).map(|(controller, set)| {
            let direct =
                (!route.relay).then(|| GpuDoorbells::direct(&**device, controller, set.first()));
            direct
                .flatten()
                .unwrap_or_else(|| GpuDoorbells::relayed(&**device, controller, set.first(), pairs))
        });
        let doorbells = doorbells.collect::<Result<Vec<_>>>()?;
        let memory = QueueMemory::new(device, volume, route, planned, owner)?;
        let needs_cpu = doorbells.iter().any(|doorbells| doorbells.kind != DoorbellKind::Mmio)
            && !device.info().simulated_time;
        let mut queues = Self {
            monitor: needs_cpu
                .then(|| TimeoutMonitor::start(&**device, config.timeout))
                .transpose()?,
            device: device.clone(),
            volume: volume.clone(),
            descriptor: memory.descriptor(),
            reaped: vec![0; pairs as usize * sets.len()],
            warnings: memory.geometry.shortfall(config, &limits).into_iter().collect(),
            may_lose_transfers: volume.crosses_pcie(),
            reason: String::new(),
            active: None,
            access: sys::nvm_byte_access::default(),
            file,
            sets,
            doorbells,
            memory,
            route,
        };
        queues.descriptor = queues.describe(config, owner);
        Ok(queues)
    }

    fn describe(&self, config: &QueueConfig, owner: u32) -> sys::nvm_drive {
        let (volume, route, geometry) = (&self.volume, self.route, &self.memory.geometry);
        let (members, block_shift) = (self.sets.len() as u32, volume.block_shift());
        let unit = volume.striping().map(|striping| striping.unit).or(volume.boundary());
        let flag = |on: bool, flag| if on { flag } else { 0 };
        sys::nvm_drive {
            blocks: self.volume().blocks(),
            timeout_ns: config.timeout.as_nanos().min(1 << 62) as u64,
            timeout_ack: self.monitor.as_ref().map_or(0, TimeoutMonitor::address),
            doorbells: self.doorbells[0].address,
            doorbell_stride: self.doorbells[0].stride,
            reciprocal: (u64::MAX / u64::from(members)).wrapping_add(1),
            block_shift,
            command_shift: geometry.command_bytes.ilog2() - block_shift,
            nsid: volume.members()[0].namespace.id(),
            flags: flag(volume.is_writable(), sys::NVM_FLAG_WRITABLE)
                | flag(route.is_staged(), sys::NVM_FLAG_STAGED)
                | flag(route.has_ordering_queue(), sys::NVM_FLAG_ORDERING_READ)
                | flag(route.is_staged() && config.poison, sys::NVM_FLAG_POISON)
                | flag(volume.striping().is_some(), sys::NVM_FLAG_STRIPED)
                | flag(volume.boundary().is_some(), sys::NVM_FLAG_BOUNDARY)
                | flag(self.file.is_some(), sys::NVM_FLAG_MAPPED),
            owner: sys::NVM_LAYOUT << sys::NVM_LAYOUT_SHIFT | owner,
            queues: geometry.queues * members,
            members,
            unit_shift: unit.map_or(0, |unit| unit.ilog2() - block_shift),
            ..self.memory.descriptor()
        }
    }

    /// Whether no reset has removed any of the queues, and their file is as it was mapped.
    pub fn is_live(&self) -> bool {
        self.sets.iter().all(QueueSet::is_live) && self.check_file().is_ok()
    }

    /// An error if they read a file from its drive, and that has changed since it was mapped.
    pub fn check_file(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.check(&self.sets[0]))
    }

    /// Creates the queues and maps their file, unless they are live.
    pub(super) fn ensure_created(&mut self) -> Result<()> {
        if self.is_live() {
            return Ok(());
        }
        // Queues with no true table must not pass for live.
        self.create_and_map().inspect_err(|_| self.sets.iter_mut().for_each(QueueSet::delete))
    }

    fn create_and_map(&mut self) -> Result<()> {
        for _ in 0..MAPPING_ATTEMPTS {
            self.create_queues()?;
            let Some(file) = &mut self.file else { return Ok(()) };
            if let Some(extents) = file.lease(&self.sets[0])? {
                let (tables, field) =
                    (&self.memory.tables, offset_of!(sys::nvm_drive_state, table));
                let table = file.upload(&self.device, &extents)?;
                return tables.memory.upload(tables.failure.offset + field as u64, &table);
            }
        }
        Err(error!(Invalid, "cannot map {}: it keeps changing", self.volume().name())
            .with_help("wait for its writer, or use the staged path"))
    }

    fn create_queues(&mut self) -> Result<()> {
        // The members start afresh together, so those that were not reset give up their queues.
        self.sets.iter_mut().for_each(QueueSet::delete);
        let (drive, members) = (&self.descriptor, self.sets.len());
        let routes = (0..self.reaped.len()).map(|queue| {
            let (pair, member) = ((queue / members) as u64, queue % members);
            let GpuDoorbells { address, stride, .. } = self.doorbells[member];
            sys::nvm_queue_route {
                doorbells: [0, 1].map(|which| address + (2 * pair + which) * u64::from(stride)),
                member: member as u64,
                nsid: self.volume.members()[member].namespace.id().into(),
            }
        });
        let origin = self.memory.reset(&self.volume, &Vec::from_iter(routes))?;
        self.upload_access()?;
        self.reaped.fill(0);
        self.reaped[..drive.queues as usize].fill(origin.into());
        self.doorbells.iter().for_each(GpuDoorbells::clear);
        self.monitor.iter().for_each(TimeoutMonitor::clear);
        for (member, set) in self.sets.iter_mut().enumerate() {
            let ring = |rings: &Rings, pair: u32| {
                let queue = u64::from(pair * drive.members) + member as u64;
                rings.dma.mappings[member].bus(queue * rings.shape.stride)
            };
            let rings = |pair| (ring(&self.memory.sq, pair), ring(&self.memory.cq, pair));
            // SAFETY: these are our rings, and `drop` deletes the queues before they are freed.
            unsafe { set.create(drive.sq_entries, drive.cq_entries, rings) }?;
        }
        Ok(())
    }

    /// Sets how kernels read bytes. It must come before anyone takes the descriptor.
    pub fn set_access(&mut self, access: sys::nvm_byte_access) -> Result<()> {
        self.access = access;
        self.descriptor.flags |= if access.file == 0 { 0 } else { sys::NVM_FLAG_IN_PLACE };
        self.upload_access()
    }

    fn upload_access(&self) -> Result<()> {
        let (tables, field) = (&self.memory.tables, offset_of!(sys::nvm_drive_state, access));
        tables.memory.upload(tables.failure.offset + field as u64, &self.access)
    }

    /// Allocates a zeroed buffer that requests on these queues may name.
    pub fn buffer(&self, length: Length) -> Result<Buffer> {
        let writer = (!self.route.is_staged()).then_some(&self.volume);
        Buffer::new(&self.device, writer, length, self.descriptor.owner & OWNER_MASK)
    }

    /// What a kernel takes as an `nvm::Drive`.
    pub fn descriptor(&self) -> sys::nvm_drive {
        self.descriptor
    }

    /// The macros that compile a kernel for these queues alone.
    pub fn defines(&self) -> &'static [&'static str] {
        let is_direct_only =
            is_plain(&self.volume) && !self.route.has_ordering_queue() && self.access.file == 0;
        match (self.route.is_staged(), is_direct_only, self.file.is_some()) {
            (true, ..) => staged_defines(&self.volume),
            (false, true, false) => &["NVM_DIRECT_ONLY"],
            (false, true, true) => &["NVM_DIRECT_ONLY", "NVM_MAPPED_ONLY"],
            (false, false, _) => &[],
        }
    }

    /// What [`GpuQueues::defines`] will give for queues on `volume`, if only the staged path can take its
    /// data to a GPU.
    pub fn defines_for(volume: &Volume) -> Option<&'static [&'static str]> {
        (!volume.writes_gpu_memory()).then(|| staged_defines(volume))
    }

    /// The device whose kernels drive them.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// The volume that they read.
    pub fn volume(&self) -> &Volume {
        self.file.as_ref().map_or(&self.volume, |file| &file.volume)
    }

    /// The path in use.
    pub fn path(&self) -> Path {
        self.route.path
    }

    /// The whole route.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Why it is that one.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// How doorbells reach the controllers: relayed, if any member's are.
    pub fn doorbell(&self) -> DoorbellKind {
        let mut kinds = self.doorbells.iter().map(|doorbells| doorbells.kind);
        kinds.find(|&kind| kind == DoorbellKind::Relayed).unwrap_or(self.doorbells[0].kind)
    }

    /// What is not as it was asked for.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Drop for GpuQueues {
    /// The drives must be done with the memory before any is freed.
    fn drop(&mut self) {
        if self.active.take().is_some() {
            let _ = self.volume.end_io();
        }
        self.sets.iter_mut().for_each(QueueSet::delete);
    }
}
