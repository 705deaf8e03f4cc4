//! From the flags and the drive to each queue's work.

use std::{ops::Range, path::Path, time::Duration};

use nvm_gpu::{
    Result, error,
    internals::{
        dma::Length,
        file::OpenFile,
        spec::PAGE,
        units::Bytes,
        volume::{CpuQueue, Volume},
    },
};

use super::{
    cli::{Cli, Random, Unit},
    pinning::Cpus,
};
use crate::{
    guard,
    report::{Amount, FioJob, Flushes, Report, Rw, Workload},
};

const USUAL_DEPTH: u16 = 63;
const USUAL_RANGE: u64 = 1 << 20;
/// The commands of an iteration, where chunks are drawn from a range that no count gave.
const USUAL_DRAWS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A window of commands at a time.
    Latency,
    /// The queue is kept full.
    Bandwidth,
    /// This many commands a second, over all queues.
    Rate(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Sequential,
    Shuffled,
    Uniform,
}

/// Where data goes in the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffers {
    /// Each command id has a slot, so a range of any size needs little memory.
    Slots,
    /// This many copies of the whole range, for when its bytes are wanted together.
    Whole(u64),
}

pub struct QueuePlan {
    pub id: u16,
    pub depth: u32,
    pub chunk_blocks: u64,
    pub on_gpu: bool,
    /// The blocks that its chunks come from. The last chunk may be short.
    pub blocks: Range<u64>,
    /// The commands of an iteration.
    pub commands: u64,
}

impl QueuePlan {
    pub fn chunks(&self) -> u64 {
        (self.blocks.end - self.blocks.start).div_ceil(self.chunk_blocks)
    }

    /// In blocks.
    pub fn largest_chunk(&self) -> u64 {
        self.chunk_blocks.min(self.blocks.end - self.blocks.start)
    }
}

pub struct Plan {
    pub range: Range<u64>,
    pub block_shift: u32,
    pub queues: Vec<QueuePlan>,
    pub mode: Mode,
    pub order: Order,
    pub buffers: Buffers,
    /// Whether each queue has the whole range.
    pub parallel: bool,
    pub seed: u64,
    pub iterations: u64,
    pub duration: Option<Duration>,
    pub warmup: Duration,
    pub timeout: Duration,
    pub verify: bool,
    pub keeps_rows: bool,
    pub cpus: Cpus,
    pub warnings: Vec<String>,
}

fn chunk_blocks(asked: Option<u64>, cli: &Cli, drive: &Volume) -> Result<u64> {
    let (name, block, most) = (drive.name(), drive.block_bytes(), CpuQueue::max_transfer(drive));
    let bytes = asked.unwrap_or(cli.usual_chunk().map_or(most, |usual| usual.max(block)));
    if bytes > most {
        let (bytes, most) = (Bytes(bytes), Bytes(most));
        return Err(error!(
            Invalid,
            "a command of {bytes} is more than the {most} that {name} takes at once"
        ));
    }
    if !bytes.is_multiple_of(block) {
        return Err(error!(
            Invalid,
            "a command of {bytes} bytes is not a whole number of {name}'s {block}-byte blocks"
        ));
    }
    Ok(bytes / block)
}

fn range(cli: &Cli, drive: &Volume, first_chunk_blocks: u64) -> Result<Range<u64>> {
    let (namespace, block) = (&drive, drive.block_bytes());
    let unit = match cli.unit {
        Unit::Blocks => block,
        Unit::Pages => PAGE,
        Unit::Bytes => 1,
        Unit::Commands => first_chunk_blocks * block,
    };
    let offset = Length::product("the offset", &[cli.offset, unit])?.0;
    if !offset.is_multiple_of(block) {
        return Err(error!(
            Invalid,
            "the offset, byte {offset}, is not at the start of a {block}-byte block"
        ));
    }
    let rest = namespace.blocks().saturating_sub(offset / block).max(1);
    let roams =
        cli.duration.is_some() || matches!(cli.random, Some(Random::Auto | Random::Uniform));
    let blocks = match (cli.count, &cli.input) {
        (Some(count), _) => Length::product("the count", &[count, unit])?.0.div_ceil(block),
        (None, Some(input)) => OpenFile::open(input)?.bytes().div_ceil(block),
        (None, None) if roams && cli.output.is_none() && !cli.shared => rest,
        (None, None) => rest.min(USUAL_RANGE / block),
    };
    namespace.check_blocks(offset / block, blocks).map(|()| offset / block..offset / block + blocks)
}

impl Plan {
    pub fn new(cli: &Cli, drive: &Volume) -> Result<Self> {
        let sizes = cli.queue.iter().map(|queue| chunk_blocks(queue.chunk_bytes, cli, drive));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let (range, count) = (range(cli, drive, sizes[0])?, sizes.len() as u64);
        let (parallel, whole) =
            (cli.parallel || cli.shared, cli.shared || cli.input.is_some() || cli.output.is_some());
        let order = match cli.random {
            None => Order::Sequential,
            Some(Random::Uniform) if whole => {
                return Err(error!(
                    Usage,
                    "--random=uniform may miss chunks, so it excludes --input, --output and --shared"
                ));
            }
            Some(Random::Uniform) => Order::Uniform,
            Some(Random::Auto) if cli.count.is_none() && !whole => Order::Uniform,
            Some(Random::Auto | Random::Shuffle) => Order::Shuffled,
        };
        let blocks = range.end - range.start;
        if blocks < count && !parallel {
            return Err(error!(Invalid, "{count} queues cannot share {blocks} blocks")
                .with_help("raise the count, or pass --parallel"));
        }
        // Shares start on a page where they can, since a drive is slower off one.
        let (share, page) = (blocks / count, (PAGE >> drive.block_shift()).max(1));
        let share = if share >= page { share / page * page } else { share };

        let mut queues = Vec::new();
        for (index, (spec, chunk_blocks)) in (0..).zip(cli.queue.iter().zip(sizes)) {
            let start = range.start + index * share;
            let own = start..if index + 1 == count { range.end } else { start + share };
            let (id, depth, on_gpu) =
                (spec.id, spec.depth.unwrap_or(USUAL_DEPTH).into(), spec.on_gpu);
            let blocks = if parallel { range.clone() } else { own };
            let mut queue = QueuePlan { id, depth, chunk_blocks, on_gpu, blocks, commands: 0 };
            let drawn = order == Order::Uniform && cli.count.is_none();
            let list =
                if drawn { USUAL_DRAWS.next_multiple_of(depth.into()) } else { queue.chunks() };
            queue.commands = Length::product("chunks x repeats", &[list, cli.repeat.into()])?.0;
            Length::product(
                "commands x iterations",
                &[
                    queue.commands,
                    if cli.duration.is_some() { 4 } else { 4 * u64::from(cli.iterations) },
                ],
            )?;
            queues.push(queue);
        }
        let copies = if cli.parallel && !cli.shared { count } else { 1 };
        Ok(Self {
            range,
            block_shift: drive.block_shift(),
            queues,
            mode: cli
                .rate
                .map_or(if cli.bandwidth { Mode::Bandwidth } else { Mode::Latency }, Mode::Rate),
            order,
            buffers: if whole { Buffers::Whole(copies) } else { Buffers::Slots },
            parallel,
            seed: cli.seed,
            iterations: cli.iterations.into(),
            duration: cli.duration,
            warmup: cli.warmup.unwrap_or_default(),
            timeout: cli.timeout,
            verify: cli.verifies(),
            keeps_rows: cli.stats.is_some(),
            cpus: Cpus::choose(cli.cpus.as_ref(), drive)?,
            warnings: Vec::new(),
        })
    }

    /// The range in bytes.
    pub fn bytes(&self) -> Range<u64> {
        self.range.start << self.block_shift..self.range.end << self.block_shift
    }

    /// Whether queues run from start to end without a pause between iterations.
    pub fn is_continuous(&self) -> bool {
        matches!((self.mode, self.duration), (Mode::Rate(_), _) | (Mode::Bandwidth, Some(_)))
    }

    /// A queue drains between iterations, so a short list never fills it.
    pub fn most_in_flight(&self, queue: &QueuePlan) -> u32 {
        if self.is_continuous() {
            queue.depth
        } else {
            queue.commands.min(queue.depth.into()) as u32
        }
    }

    pub fn open_input(&mut self, path: &Path, drive: &Volume) -> Result<OpenFile> {
        let (input, range) = (guard::open_input(path, drive)?, self.bytes());
        if input.bytes() < range.end - range.start {
            let (name, has, needed) = (path.display(), input.bytes(), range.end - range.start);
            self.warnings.push(format!("{name} has {has} of the range's {needed} bytes; the rest is written as zeros, or not verified"));
        }
        Ok(input)
    }

    /// A warning if the drive fell behind the arrival rate.
    pub fn shortfall(&self, report: &Report) -> Option<String> {
        let Mode::Rate(rate) = self.mode else { return None };
        let warning = "the drive did not keep up with --rate, so latency is mostly time spent waiting for a turn";
        (report.iops < 0.9 * f64::from(rate)).then(|| warning.into())
    }

    pub fn workload(&self, rw: Rw) -> Workload {
        let threads = self.queues.len() as u32;
        let depth = self.queues.iter().map(|queue| queue.depth).max().unwrap_or(0);
        let inflight =
            self.queues.iter().map(|queue| self.most_in_flight(queue)).max().unwrap_or(0);
        let io_size =
            self.queues.iter().map(QueuePlan::largest_chunk).max().unwrap_or(0) << self.block_shift;
        let random = self.order != Order::Sequential;
        Workload {
            rw,
            random,
            threads,
            inflight,
            io_size,
            queues: Some(threads),
            depth: Some(depth),
        }
    }

    pub fn fio_job<'a>(&self, file: Option<&'a Path>) -> FioJob<'a> {
        FioJob {
            file,
            range: self.bytes(),
            shares: !self.parallel,
            amount: self.duration.map_or(Amount::Bytes, Amount::Time),
            in_windows: self.mode == Mode::Latency,
            rate: if let Mode::Rate(rate) = self.mode { Some(rate.into()) } else { None },
            flushes: if self.is_continuous() {
                Flushes::AtEnd
            } else {
                Flushes::Every(self.queues[0].commands)
            },
        }
    }
}
