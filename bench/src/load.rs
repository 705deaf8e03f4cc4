//! One kernel on one drive, and how fast it goes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use nvm_gpu::{
    Buffer, Queues, Result, error,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Program},
        dma::Length,
        queue::{Outcome, QueueConfig, sys::nvm_completion},
        volume::{Blocks, Target, Volume},
    },
};
use nvm_gpu_sim::emu_gpu;

use crate::{
    cpu::Cost,
    kernels::{BLOCK_READER, IN_ORDER, LOCK_STEP, OVERLAP, READER, sys::load_params},
};

/// Each figure is the median of this many runs.
pub const RUNS: usize = 3;

pub fn median(measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    median_cost(measure).map(|cost| cost.rate)
}

pub fn median_cost(mut measure: impl FnMut() -> Result<f64>) -> Result<Cost> {
    Ok(Cost::middle((0..RUNS).map(|_| Cost::of(&mut measure)).collect::<Result<_>>()?))
}

/// The device, and how long a run on it takes.
pub struct Bench {
    pub device: Arc<dyn Device>,
    pub duration: Duration,
}

/// What to run.
#[derive(Clone)]
pub struct Shape {
    pub program: Program,
    pub ctrl: String,
    /// How many such drives are striped.
    pub drives: usize,
    /// The drive is read as a file with this many extents of uneven lengths, unless it is zero.
    pub extents: usize,
    /// Whether it is compiled as users' kernels are, and not for these queues alone.
    pub has_no_macro: bool,
    pub options: QueueConfig,
}

impl Shape {
    /// Random reads of `bytes` by the plain read kernel.
    pub fn reader(ctrl: &str, queues: Option<u32>, threads: u32, bytes: u32) -> Self {
        let (threads, request_bytes) = (threads.into(), bytes.into());
        let options = QueueConfig { queues, threads, request_bytes, ..QueueConfig::default() };
        Self {
            program: READER,
            ctrl: ctrl.into(),
            drives: 1,
            extents: 0,
            has_no_macro: false,
            options,
        }
    }

    #[must_use]
    pub fn by(&self, program: Program) -> Self {
        Self { program, ..self.clone() }
    }

    #[must_use]
    pub fn with_depth(mut self, depth: u32) -> Self {
        self.options.depth = Some(depth);
        self
    }

    fn is(&self, program: Program) -> bool {
        self.program.entry == program.entry
    }
}

/// Each extent leads to its own blocks, so that the pattern can be checked. A lookup costs the same.
fn as_file(drive: &Volume, extents: usize) -> Volume {
    let (mut random, pages) = (fastrand::Rng::with_seed(1), drive.blocks() / 8);
    let mut ends: BTreeSet<_> = (1..extents).map(|_| 8 * random.u64(1..pages)).collect();
    ends.extend([0, drive.blocks()]);
    let extents = ends.iter().zip(ends.iter().skip(1));
    nvm_gpu_sim::behind_extents(
        drive,
        extents.map(|(&start, &end)| (start..end, Blocks::At(start))).collect(),
    )
}

/// A kernel that is ready to run.
pub struct Load {
    queues: Queues<()>,
    buffer: Buffer<()>,
    drive: Volume,
    tables: DeviceMemory,
    kernel: Kernel<load_params>,
    grid: Grid,
    pub params: load_params,
}

impl Bench {
    pub fn is_simulator(&self) -> bool {
        self.device.info().is_simulator()
    }

    /// Commands a second.
    pub fn rate(&self, shape: &Shape) -> Result<f64> {
        let mut load = self.open(shape, &[])?;
        median(|| load.rate())
    }

    /// `defines` go to the compiler. The CPU simulator only tests this code, so it gets few threads.
    pub fn open(&self, shape: &Shape, defines: &[&str]) -> Result<Load> {
        let (device, mut options) = (&self.device, shape.options.clone());
        if self.is_simulator() {
            options.queues = options.queues.map(|queues| queues.min(2));
            options.threads = options.threads.min(32 * u64::from(options.queues.unwrap_or(1)));
        }
        let for_device = nvm_gpu_sim::volume_options(Some(device));
        let drive =
            Volume::open(&Target::parse_all(&vec![&shape.ctrl; shape.drives])?, &for_device)?;
        let drive = if shape.extents > 0 { as_file(&drive, shape.extents) } else { drive };
        let queues = Queues::open(device, &drive, &options)?;
        let kernel = match shape.has_no_macro {
            true => Kernel::load(&**device, &shape.program, defines)?,
            false => queues.load(&shape.program, defines)?,
        };

        let (threads, bytes) = (options.threads, options.request_bytes);
        let chunks = drive.bytes() / bytes;
        let places =
            if shape.is(IN_ORDER) { chunks } else { threads * (1 + u64::from(shape.is(OVERLAP))) };
        let buffer = queues.buffer((places * bytes) as usize)?;
        // The count of wrong reads and the starting time take the place of one completion.
        let cell = size_of::<nvm_completion>() as u64;
        let tables = DeviceMemory::new(device, Length((threads + 1) * cell))?;
        let moved = if shape.ctrl.contains("data=head") { emu_gpu::HEAD_BYTES } else { bytes };
        let params = load_params {
            drive: queues.descriptor(),
            buffer: buffer.descriptor(),
            wrong: tables.address(),
            started: tables.address() + 8,
            completions: tables.address() + cell,
            threads: threads as u32,
            bytes: bytes as u32,
            chunks: chunks.min(u32::MAX.into()) as u32,
            last: moved as u32 - 16,
            duration_ns: self.duration.as_nanos() as u32,
            ..Default::default()
        };
        let grid = if shape.is(LOCK_STEP) {
            let (blocks, width) = (params.drive.queues, params.threads / params.drive.queues);
            assert!(width <= params.drive.cids, "lock step needs an id for each thread");
            Grid { blocks, block_threads: width.next_multiple_of(32), resident: false }
        } else if shape.is(BLOCK_READER) {
            Grid::spread(params.threads, params.drive.member_queues)
        } else {
            Grid::covering(params.threads)
        };
        Ok(Load { queues, buffer, drive, tables, kernel, grid, params })
    }
}

impl Load {
    /// One launch, on other chunks than the last. It fails if any read had the wrong bytes.
    pub fn run(&mut self) -> Result<Outcome> {
        self.params.seed += 1;
        self.tables.fill(8, 4, 0)?;
        // SAFETY: every kernel of ours takes this structure, and `self` owns all that it names.
        let outcome = unsafe { self.queues.run(&self.kernel, self.grid, &self.params, None) }?;
        match self.tables.to_vec::<u64>(0, 1)?[0] {
            0 => Ok(outcome),
            wrong => {
                Err(error!(Mismatch, "{wrong} reads of {} had wrong bytes", self.drive.name()))
            }
        }
    }

    /// The commands a second of one launch.
    pub fn rate(&mut self) -> Result<f64> {
        self.run().map(|outcome| outcome.commands as f64 / outcome.elapsed.as_secs_f64())
    }

    pub fn registers(&self) -> Option<u32> {
        self.kernel.registers()
    }

    /// Wipes the buffer, so that a run cannot pass on what the last one read.
    pub fn clear(&self) -> Result<()> {
        self.buffer.with_memory(|memory| memory.fill(0, self.buffer.size(), 0))
    }
}
