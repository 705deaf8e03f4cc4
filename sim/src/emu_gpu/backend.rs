//! The host's side of `emu-gpu`: its memory, and starting and stopping its kernel.

use std::{
    collections::BTreeMap,
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use nvm_gpu::{
    Result, error,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Launch, PinnedMemory, Program, Stream},
        dma::{Guard, HostMemory, Layout, Length, Peer, Span},
        soft::{Backend, BusMap, Condition, EmuConfig, Faults, QueueSpec, WINDOW_SHIFT, WINDOWS},
        spec::PAGE,
        wait::Backoff,
    },
    program,
};
use parking_lot::Mutex;

use super::connections::Connection;
use crate::sys;

const _: () =
    assert!(sys::NVM_EMU_WINDOW_SHIFT == WINDOW_SHIFT && sys::NVM_EMU_WINDOWS as usize == WINDOWS);

/// The resident kernel.
pub const CONTROLLER: Program = program!(
    nvm_emu_controller,
    "",
    "controller.cu",
    ["emu.h", "execute.cuh", "media.cuh", "schedule.cuh", "walk.cuh"]
);

/// The engine's name under `data=head`, and the bytes that a command then moves.
pub const HEADS_ONLY: &str = "kernel, data=head";
/// See [`HEADS_ONLY`].
pub const HEAD_BYTES: u64 = 16;

/// Each queue has a warp, and all must fit beside the kernel that they serve.
const MOST_QUEUES: u16 = 1024;
/// A table entry has 40 bits for a block number.
const MOST_BLOCKS: u64 = 1 << 39;
const MOST_TABLE_ENTRIES: u64 = 1 << 24;
/// Room for written blocks that are not the test pattern.
const POOL_BYTES: u64 = 64 << 20;
const START_TIMEOUT: Duration = Duration::from_secs(10);

struct Queue {
    state: sys::nvm_emu_queue,
    _spec: QueueSpec,
}

/// The kernel, with the mappings and queues that it was started on.
struct Running {
    launch: Box<dyn Launch>,
    _map: Arc<BusMap>,
    ids: Vec<u16>,
}

#[derive(Default)]
struct State {
    map: Arc<BusMap>,
    queues: BTreeMap<u16, Queue>,
    /// Each queue id's commands that are held back. A reset frees none of it: the free would wait
    /// for the kernels of a stripe's other members.
    held: BTreeMap<u16, DeviceMemory>,
    users: u32,
    running: Option<Running>,
}

/// The backend.
pub struct EmuGpu {
    state: Mutex<State>,
    device: Arc<dyn Device>,
    kernel: Kernel<sys::nvm_emu>,
    stream: (Stream, Guard),
    _connection: Connection,
    params: sys::nvm_emu,
    memory: DeviceMemory,
    queues: Span,
    windows: Span,
    counters: Span,
    doorbells: PinnedMemory,
    control: PinnedMemory,
}

fn describe(faults: &Faults) -> sys::nvm_emu_faults {
    let or_never = |number: Option<u64>| number.unwrap_or(u64::MAX);
    sys::nvm_emu_faults {
        error_block: or_never(faults.error_block),
        corrupt_block: or_never(faults.corrupt_block),
        drop: or_never(faults.drop),
        late: or_never(faults.late),
        lateness_ns: faults.lateness.as_nanos() as u64,
        stray: or_never(faults.stray),
        fatal: or_never(faults.fatal),
        vanish: or_never(faults.vanish),
        lose: or_never(faults.lose),
        lazy_data: faults.lazy_data.into(),
        any: faults.any().into(),
    }
}

impl EmuGpu {
    /// Loads the kernel and allocates the drive's memory.
    pub fn new(
        device: &Arc<dyn Device>,
        EmuConfig { shape, timing, faults, heads_only, origin }: &EmuConfig,
    ) -> Result<Self> {
        if *heads_only && shape.writable {
            return Err(error!(Usage, "emu-gpu cannot be written with data=head"));
        }
        if shape.queues > MOST_QUEUES {
            return Err(error!(Usage, "emu-gpu has at most {MOST_QUEUES} queues"));
        }
        if shape.blocks >= MOST_BLOCKS {
            return Err(error!(Usage, "emu-gpu has fewer than 2^39 blocks"));
        }
        let (_connection, stream) = (Connection::take(device.info())?, device.lease_stream()?);
        let kernel = Kernel::load(&**device, &CONTROLLER, &[])?;
        let writable = u64::from(shape.writable);
        // Racing first writes of one block each count against the table, so it has room to spare.
        let entries =
            writable * (4 * shape.blocks + 65536).next_power_of_two().min(MOST_TABLE_ENTRIES);
        let pool_blocks = writable * (POOL_BYTES >> shape.block_shift).min(2 * shape.blocks + 1024);
        let mut layout = Layout::default();
        let counters = layout.array::<sys::nvm_emu_counters>(1)?;
        let queues = layout.array::<sys::nvm_emu_queue>(shape.queues.into())?;
        let windows = layout.array::<sys::nvm_emu_window>(WINDOWS as u64)?;
        let withheld = layout.array::<sys::nvm_emu_command>(32)?;
        let table = layout.array::<u64>(entries)?;
        let pool = layout.carve(pool_blocks, 1 << shape.block_shift, PAGE)?;
        let memory = DeviceMemory::new(device, layout.length())?;
        let doorbells = PinnedMemory::pin(&**device, shape.allocate_doorbells()?)?;
        let control = PinnedMemory::new(&**device, Length(PAGE))?;

        let at = |span: Span| memory.address() + span.offset;
        let params = sys::nvm_emu {
            queues: at(queues),
            windows: at(windows),
            doorbells: doorbells.device_address(),
            control: control.device_address(),
            counters: at(counters),
            table: writable * at(table),
            pool: at(pool),
            withheld: at(withheld),
            faults: describe(faults),
            blocks: shape.blocks,
            latency_ns: timing.latency.as_nanos() as u64,
            tail_ns: timing.tail.as_nanos() as u64,
            tail_threshold: (timing.tail_share * u64::MAX as f64) as u64,
            jitter_ns: timing.jitter().as_nanos() as u64,
            interval: timing.interval(),
            pattern_first: origin.first,
            pattern_gap: origin.gap,
            pattern_unit_shift: origin.unit_shift,
            padding: 0,
            seed: timing.seed,
            max_bytes: shape.max_transfer.unwrap_or(u32::MAX.into()),
            queue_count: 0,
            block_shift: shape.block_shift,
            doorbell_stride: shape.doorbell_stride,
            table_mask: entries.saturating_sub(1) as u32,
            pool_blocks: pool_blocks as u32,
            host_memory: 0,
            heads_only: (*heads_only).into(),
            holds: (!timing.is_immediate() || faults.any()).into(),
        };
        let (state, device) = (Mutex::default(), device.clone());
        Ok(Self {
            state,
            device,
            kernel,
            stream,
            params,
            memory,
            queues,
            windows,
            counters,
            _connection,
            doorbells,
            control,
        })
    }

    fn control(&self, field: usize) -> &AtomicU32 {
        self.control.word(field as u64)
    }

    /// If this fails the context is lost, and the kernel with it.
    fn order(&self, order: sys::nvm_emu_order) -> Result<()> {
        self.memory
            .upload(self.counters.offset + offset_of!(sys::nvm_emu_counters, order) as u64, &order)
    }

    fn start(&self, state: &mut State) -> Result<()> {
        let windows: Vec<_> = (0..WINDOWS)
            .map(|number| {
                state.map.window(number).map_or_else(Default::default, |window| {
                    sys::nvm_emu_window {
                        address: window.address,
                        bytes: window.bytes,
                        page_shift: window.page_shift,
                        scattered: window.scattered.into(),
                    }
                })
            })
            .collect();
        let queues: Vec<_> = state.queues.values().map(|queue| queue.state).collect();
        self.memory.upload(self.windows.offset, &windows[..])?;
        self.memory.upload(self.queues.offset, &queues[..])?;
        // The order is to stand by, and the warps and the cap's clock count from zero.
        // What was written stays.
        self.memory
            .upload(self.counters.offset, &[0u8; offset_of!(sys::nvm_emu_counters, stored)])?;
        let all_running = self.control(offset_of!(sys::nvm_emu_control, all_running));
        all_running.store(0, Ordering::Relaxed);

        let in_host = |queue: &sys::nvm_emu_queue| {
            let mut windows = (0..WINDOWS).filter_map(|number| state.map.window(number));
            windows
                .any(|window| !window.peer && queue.cq.wrapping_sub(window.address) < window.bytes)
        };
        let (queue_count, host_memory) = (queues.len() as u32, queues.iter().any(in_host).into());
        let params = sys::nvm_emu { queue_count, host_memory, ..self.params };
        let grid = Grid { blocks: queue_count, block_threads: 32, resident: true };
        // SAFETY: this is the kernel's structure. `self` owns the stream and what it names, or holds the map and
        // the queues that do, until `stop` has ended the launch.
        let mut launch = unsafe { self.kernel.launch(self.stream.0, grid, &params) }?;
        let started = Backoff::SLEEP.poll(START_TIMEOUT, || match launch.poll() {
            Ok(None) => (all_running.load(Ordering::Relaxed) == 1).then_some(Ok(true)),
            ended => Some(ended.map(|_| false)),
        });
        let ready = started.unwrap_or(Ok(false));
        if !matches!(ready, Ok(true)) {
            ready.and(self.order(sys::NVM_EMU_LEAVE))?;
            return Err(error!(Gpu, "emu-gpu's kernel cannot run beside another").with_help(
                "it does not work under a debugger, a sanitizer or CUDA_LAUNCH_BLOCKING; emu does",
            ));
        }
        self.order(sys::NVM_EMU_SERVE)?;
        let ids = state.queues.keys().copied().collect();
        state.running = Some(Running { launch, _map: state.map.clone(), ids });
        Ok(())
    }

    fn stop(&self, state: &mut State) -> Result<()> {
        let Some(Running { mut launch, _map, ids }) = state.running.take() else { return Ok(()) };
        self.order(sys::NVM_EMU_LEAVE)?;
        launch.wait()?;
        for (id, saved) in ids.iter().zip(self.memory.to_vec(self.queues.offset, ids.len())?) {
            state.queues.get_mut(id).expect("detaching stops the kernel first").state = saved;
        }
        Ok(())
    }
}

impl Backend for EmuGpu {
    fn doorbells(&self) -> &Arc<HostMemory> {
        &self.doorbells
    }

    fn expose(&self, memory: &Arc<HostMemory>) -> Result<(u64, Guard)> {
        self.device.share(memory).map(|shared| (shared.address, shared.guard))
    }

    fn reaches(&self, _: &Peer) -> bool {
        true
    }

    fn writes_gpu_memory(&self) -> bool {
        true
    }

    /// It takes effect when the kernel next starts, as do new queues.
    fn remap(&self, map: &Arc<BusMap>) {
        self.state.lock().map = map.clone();
    }

    fn attach(&self, spec: QueueSpec) -> Result<()> {
        let params = &self.params;
        let length = Length(u64::from(spec.sq_entries) * size_of::<sys::nvm_emu_command>() as u64);
        let all = &mut *self.state.lock();
        if params.holds != 0 && all.held.get(&spec.id).is_none_or(|old| old.length().0 < length.0) {
            all.held.insert(spec.id, DeviceMemory::new(&self.device, length)?);
        }
        let stride = u64::from(params.doorbell_stride);
        self.doorbells.fill(2 * u64::from(spec.id) * stride, 2 * stride, 0);
        let state = sys::nvm_emu_queue {
            sq: spec.sq,
            cq: spec.cq,
            held: all.held.get(&spec.id).map_or(0, DeviceMemory::address),
            id: spec.id.into(),
            sq_entries: spec.sq_entries,
            cq_entries: spec.cq_entries,
            phase: 1,
            ..Default::default()
        };
        all.queues.insert(spec.id, Queue { state, _spec: spec });
        Ok(())
    }

    fn detach(&self, id: u16) -> bool {
        let state = &mut *self.state.lock();
        // Whether it left or failed, the kernel has ended.
        let _ = self.stop(state);
        state.queues.remove(&id);
        true
    }

    fn condition(&self) -> Condition {
        let is_set = |field| self.control(field).load(Ordering::Relaxed) != 0;
        if is_set(offset_of!(sys::nvm_emu_control, gone)) {
            Condition::Gone
        } else if is_set(offset_of!(sys::nvm_emu_control, fatal)) {
            Condition::Fatal
        } else {
            Condition::Working
        }
    }

    fn reset(&self) {
        self.control(offset_of!(sys::nvm_emu_control, fatal)).store(0, Ordering::Relaxed);
    }

    fn begin_io(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        if state.running.is_none() {
            self.start(state)?;
        }
        state.users += 1;
        Ok(())
    }

    fn end_io(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        state.users -= 1;
        if state.users == 0 { self.stop(state) } else { Ok(()) }
    }

    fn engine(&self) -> String {
        if self.params.heads_only == 0 { "kernel" } else { HEADS_ONLY }.into()
    }

    fn useful_queues(&self) -> u32 {
        if self.device.info().is_simulator() { 2 } else { 128 }
    }
}

impl Drop for EmuGpu {
    /// The kernel must have ended before its memory is freed.
    fn drop(&mut self) {
        let _ = self.stop(&mut self.state.lock());
    }
}
