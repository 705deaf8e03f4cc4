//! The lists of a runner: their rings, the kernel that posts them, and the server that answers.

use std::{
    mem::offset_of,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    in_place::row_chunks,
    plan::{Pinned, Plan},
    scratch::{LaunchList, ListRing},
    sys,
    work::Work,
};
use crate::{
    Result,
    cuda::{Device, DeviceMemory, Grid, Kernel, Launch, PinnedMemory, Program},
    engine::{access::PinnedZones, source::Source},
    file::{ListFailures, ListOptions, ListServer, list_sys},
    nvme::{dma::Length, spec::PAGE, volume::Rows},
    wait::{self, Backoff},
};

/// The kernel that reads by list.
pub const LIST_READS: Program = crate::program!(
    nvm_gather_lists,
    "",
    "list_reads.cu",
    ["lists.cuh", "in_place.cuh", "pieces.cuh", "indices.cuh", "kernel.h"]
);
/// The kernel that writes by list.
pub const LIST_WRITES: Program = crate::program!(
    nvm_scatter_lists,
    "",
    "list_writes.cu",
    ["lists.cuh", "in_place.cuh", "pieces.cuh", "indices.cuh", "kernel.h"]
);

/// The most bytes in one entry.
const PIECE_BYTES: u64 = 8 << 10;
/// A batch's first lists each get this much work, which a warp moves in two trips over the link.
const SMALL_LIST: u64 = 8 << 10;
const SMALL_LISTS: u64 = 16;
/// Further ones each get at least this much, so that a ring is not much larger than its batch.
const LARGE_LIST: u64 = 32 << 10;
/// A thread copies this much in the time that it takes to wake another.
const WORK_PER_THREAD: u64 = 128 << 10;
/// Enough lists to keep a thread busy with cached rows. More would only push the ring out of the CPU's caches,
/// and in a divided batch take more rows than slow threads can soon serve.
const LISTS_PER_THREAD: u64 = 8;
/// The warps that read a divided batch's pinned rows, and the chunks that each takes at a time.
const PINNED_WARPS: u32 = 256;
const PINNED_CHUNKS: u64 = 64;
/// The most times that a batch's stream waits for the disk. More would fill CUDA's queue of launches, and so
/// block the caller. The last launch waits on the GPU.
const MOST_ROUNDS: u64 = 256;
/// The disk is expected until this many batches in a row have not needed it.
const CALM_BATCHES: u32 = 16;
/// How long lists that were given up on get to come back, before their ring is replaced.
const RELEASE_TIME: Duration = Duration::from_millis(100);

/// What the host can tell of a batch's size. Only the GPU knows how much of it is cached or repeated.
#[derive(Clone, Copy)]
struct Estimate {
    pieces: u64,
    bytes: u64,
}

impl Estimate {
    fn of(work: &Work, pieces: &sys::nvm_pieces) -> Self {
        Self { pieces: work.most_pieces(pieces), bytes: work.most_bytes }
    }

    /// The CPU's work, as bytes to copy.
    fn work(&self) -> u64 {
        let entries = self.pieces.saturating_mul(list_sys::NVM_LIST_ENTRY_COST.into());
        self.bytes.saturating_add(entries)
    }

    /// How many lists it fills.
    fn full_lists(&self) -> u64 {
        let by_entries = self.pieces.div_ceil(list_sys::NVM_LIST_ENTRIES.into());
        by_entries.max(self.bytes.div_ceil(list_sys::NVM_LIST_PAYLOAD.into()))
    }
}

pub struct Lists {
    kernel: Kernel<sys::nvm_lists_params>,
    pub server: Arc<ListServer>,
    pub zones: PinnedZones,
    device: Arc<dyn Device>,
    threads: u64,
    /// The server's count of misses at the last batch, and how many more batches expect the disk for those.
    known_misses: u64,
    wary_batches: u32,
}

impl Lists {
    pub fn program(writes: bool) -> &'static Program {
        if writes { &LIST_WRITES } else { &LIST_READS }
    }

    pub fn open(
        source: &Source,
        device: &Arc<dyn Device>,
        writes: bool,
        failures: &Arc<ListFailures>,
    ) -> Result<Self> {
        let (storage, threads) = (source.storage(), source.options.threads);
        let in_flight = source.options.in_flight;
        let options = ListOptions { writes, threads, in_flight, timeout: storage.timeout() };
        let files = storage.files().expect("only files are served by list");
        let lists = Self {
            kernel: Kernel::load(&**device, Self::program(writes), &[])?,
            server: Arc::new(ListServer::new(files, options, failures)),
            zones: PinnedZones::new(device, source.coherence.pins().filter(|_| !writes))?,
            device: device.clone(),
            threads: threads as u64,
            known_misses: 0,
            wary_batches: 0,
        };
        source.note_lists(device.info());
        Ok(lists)
    }

    /// Whether any of the last few batches has needed the disk. Each batch asks once.
    pub fn has_missed_lately(&mut self) -> bool {
        let misses = self.server.misses();
        self.wary_batches = self.wary_batches.saturating_sub(1);
        if misses != self.known_misses {
            (self.known_misses, self.wary_batches) = (misses, CALM_BATCHES);
        }
        self.wary_batches > 0
    }

    /// How `rows` are cut into entries. Longer rows and ranges are cut between pages, so that no two lists
    /// have to read one.
    pub fn pieces(rows: &Rows, is_ranges: bool) -> sys::nvm_pieces {
        let alignment = if is_ranges || rows.row_bytes > PIECE_BYTES { PAGE } else { 1 };
        // Even a row of no bytes has a piece, which checks its index.
        let per_row = rows.widest_span(alignment).div_ceil(PIECE_BYTES).max(1);
        sys::nvm_pieces { bytes: PIECE_BYTES, alignment, per_row }
    }

    /// How many warps get a list.
    fn list_warps(&self, plan: &Plan, estimate: Estimate) -> u32 {
        let work = estimate.work();
        let for_work = work.div_ceil(SMALL_LIST).min(SMALL_LISTS + work / LARGE_LIST);
        // The caller serves lists too.
        let for_threads = LISTS_PER_THREAD * (self.threads + 1);
        let wanted = match plan.pinned {
            _ if plan.is_divided => for_threads,
            Pinned::Never if plan.expects_disk => for_work,
            Pinned::Never => for_work.min(for_threads),
            // A warp copies its pinned pieces one after another.
            Pinned::Partly | Pinned::Wholly => estimate.pieces,
        };
        // Further warps would only wait for room on the GPU.
        let most = list_sys::NVM_RING_LISTS.min(self.device.info().resident_threads / 32);
        wanted.clamp(1, most.into()) as u32
    }

    /// How often the stream waits for the disk between two launches.
    fn rounds(&self, plan: &Plan, estimate: Estimate, warps: u32) -> u64 {
        let rounds = estimate.full_lists().div_ceil(warps.into());
        match (self.device.info().watchdog, plan.expects_disk) {
            _ if plan.is_divided => 0,
            (true, _) => rounds,
            (false, true) => rounds.min(MOST_ROUNDS),
            (false, false) => 0,
        }
    }

    /// The scratch memory's ring, with at least this many `lists`.
    fn ring<'a>(&self, list: &'a mut LaunchList, lists: u32, plan: &Plan) -> Result<&'a ListRing> {
        let rings = &mut list.scratch.rings;
        if let Some(ring) = rings.last()
            && !Backoff::SLEEP.until(RELEASE_TIME, || !ring.open.has_stuck_lists())
        {
            rings.give_up_last();
        }
        // A stream's ring grows by a factor of four, and the smaller ones stay.
        let room = if plan.is_captured {
            lists
        } else {
            1 << lists.next_power_of_two().ilog2().next_multiple_of(2)
        };
        rings.reserve(Length(room.into()), |_| {
            let memory = PinnedMemory::new(&*self.device, Length(ListServer::ring_bytes(room)))?;
            let state_bytes =
                size_of::<sys::nvm_ring_state>() + room as usize * size_of::<sys::nvm_list_warp>();
            let state = DeviceMemory::small(&self.device, Length(state_bytes as u64))?;
            let open = self.server.open_ring(Arc::clone(&memory), room, plan.is_captured);
            Ok(ListRing { open, memory, state })
        })
    }

    /// Puts the lists of `work` on a stream.
    ///
    /// # Safety
    /// The stream must be a live stream of the device. Until the launches have ended, all that `work` names
    /// must stay allocated, and no other batch may use the scratch memory.
    pub unsafe fn launch(&self, work: &Work, plan: &Plan, list: &mut LaunchList) -> Result<()> {
        let pieces = Self::pieces(work.rows, plan.is_ranges);
        let estimate = Estimate::of(work, &pieces);
        let list_warps = self.list_warps(plan, estimate);
        let ring = self.ring(list, list_warps, plan)?;
        let mut params = sys::nvm_lists_params {
            batch: work.batch,
            pieces,
            ring: ring.memory.device_address(),
            state: ring.state.address(),
            list_warps,
            least_bytes: if plan.pinned == Pinned::Never { SMALL_LIST as u32 } else { 0 },
            // A GPU with a display ends a kernel that runs for seconds.
            most_posts: if self.device.info().watchdog { 1 } else { u32::MAX },
            expects_disk: plan.expects_disk.into(),
            is_in_graph: plan.is_captured.into(),
            ..Default::default()
        };
        if plan.is_divided && work.batch.order != 0 {
            params.chunks = row_chunks(work.rows);
            params.pinned_warps = PINNED_WARPS;
            params.pinned_rows = (PINNED_CHUNKS / params.chunks.per_row).max(1) as u32;
        }
        let listed = self.server.expect_batch(&ring.open);
        // SAFETY: the caller's promise.
        let launched = listed.and_then(|()| unsafe {
            self.launch_rounds(params, self.rounds(plan, estimate, list_warps), list)
        });
        if launched.is_err() {
            // The ring's state is that of half a batch.
            list.scratch.rings.give_up_last();
        }
        let needs_all = !plan.has_cache && (plan.pinned == Pinned::Never || plan.is_divided);
        let threads =
            if needs_all && !plan.is_captured { estimate.work() / WORK_PER_THREAD } else { 1 };
        self.server.wake(threads.min(self.threads) as usize);
        launched
    }

    /// # Safety
    /// As for `launch`, and `params` must name a ring of the scratch memory.
    unsafe fn launch_rounds(
        &self,
        params: sys::nvm_lists_params,
        rounds: u64,
        list: &mut LaunchList,
    ) -> Result<()> {
        let grid = Grid::covering(32 * (params.list_warps + params.pinned_warps));
        let waiting = params.ring + offset_of!(list_sys::nvm_list_ring, waiting) as u64;
        let is_alone = (rounds == 0 && params.pinned_warps == 0).into();
        let last = sys::nvm_lists_params { is_last: 1, is_alone, most_posts: u32::MAX, ..params };
        // SAFETY: the caller's promise, and this is the kernel's structure.
        unsafe {
            for _ in 0..rounds {
                list.enqueue(&self.kernel, grid, &params)?;
                // Where a stream cannot wait, the last launch does.
                let Ok(wait) = self.device.wait_for_zero(list.stream, waiting) else { break };
                list.launches.push(wait);
            }
            list.enqueue_timed(&self.kernel, grid, &last)
        }
    }

    /// Waits for `launches`. An interrupt fails all lists until they have ended.
    pub fn supervise(&self, mut launches: Vec<Box<dyn Launch>>) -> Result<()> {
        let (start, mut interrupted) = (Instant::now(), Ok(()));
        while let Some(last) = launches.last_mut() {
            if last.poll()?.is_some() {
                launches.pop();
                continue;
            }
            interrupted = interrupted.and_then(|()| wait::check_interrupt());
            if let Err(error) = &interrupted {
                self.server.abandon(error);
            }
            Backoff::SLEEP.pause(start.elapsed());
        }
        interrupted
    }
}
