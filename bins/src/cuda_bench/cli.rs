//! The flags.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgAction, Parser, ValueEnum};
use nvm_gpu::{
    Result, error,
    internals::{
        file::Engine,
        queue::{Ordering, Path, Placement, QueueConfig},
    },
};

use super::scope::Scope;
use crate::{
    flags::{self, Gpu},
    output::Output,
    report::{Axis, Point, ResultFlags, Rw},
};

const AFTER_HELP: &str = "\
Sizes take 4096, 0x1000 or 4K; times take 80us, 5ms or 2s.

Examples:
  nvm-cuda-bench
  nvm-cuda-bench --ctrl=model.bin --threads=4096 --io-size=64K --output=copy.bin
  nvm-cuda-bench --ctrl=data.bin --threads=32K --random --duration=5s --json
  nvm-cuda-bench --ctrl=emu:latency=80us --threads=4096 --inflight=4 --rw=mixed --verify";

/// The value of `--chunks`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunks {
    Count(u64),
    All,
}

fn chunks(text: &str) -> std::result::Result<Chunks, String> {
    if text == "all" { Ok(Chunks::All) } else { flags::positive(text).map(Chunks::Count) }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum PathFlag {
    Auto,
    Direct,
    Staged,
}

#[derive(Clone, Copy, ValueEnum)]
enum SqFlag {
    Gpu,
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OrderingFlag {
    Auto,
    Native,
    Read,
}

/// GPU threads read or write an NVMe drive or a file, and report how fast.
///
/// In round r, thread t moves chunk r * threads + t.
#[derive(Clone, Parser)]
#[command(name = "nvm-cuda-bench", version, after_help = AFTER_HELP)]
#[command(infer_long_args = true, args_override_self = true)]
pub struct Cli {
    /// The drive: a PCI address, /dev/libnvmN, a file, a block device, emu[:k=v,...], emu-gpu[:k=v,...] or stripe:FILE. Repeat it to stripe several [default: emu, verified]
    #[arg(short, long, value_name = "DRIVE", action = ArgAction::Append)]
    pub ctrl: Vec<OsString>,

    /// Measure the usual way instead: the CPU copies each round from a mapping to the GPU
    #[arg(short, long, value_name = "PATH", conflicts_with_all = [
        "ctrl", "rw", "random", "duration", "inflight", "queues", "depth", "queue_scope", "path", "sq", "ordering", "engine",
    ])]
    pub block_device: Option<PathBuf>,

    /// The GPU's index, or cpu for the CPU simulator [default: 0]
    #[arg(short, long, value_name = "INDEX", value_parser = Gpu::parse)]
    pub gpu: Option<Gpu>,

    /// The namespace
    #[arg(short = 'i', long, value_name = "ID", default_value = "1", value_parser = flags::positive::<u32>)]
    pub namespace: u32,

    /// GPU threads
    #[arg(short, long, value_name = "COUNT", default_value = "32", value_parser = flags::positive::<u32>, help_heading = "Workload")]
    pub threads: u32,

    /// Chunks a thread, or all to reach the end [default: 32, or what fits; all when saving a file]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = chunks, help_heading = "Workload")]
    pub chunks: Option<Chunks>,

    /// Run for this long instead, going round the drive
    #[arg(long, value_name = "TIME", value_parser = flags::time, conflicts_with = "chunks", help_heading = "Workload")]
    pub duration: Option<Duration>,

    /// 4 KiB pages in a chunk [default: 1]
    #[arg(short, long, value_name = "COUNT", value_parser = flags::positive::<u64>, help_heading = "Workload")]
    pub pages: Option<u64>,

    /// Bytes in a chunk instead: any number of blocks
    #[arg(long, value_name = "SIZE", value_parser = flags::positive::<u64>, conflicts_with = "pages", help_heading = "Workload")]
    pub io_size: Option<u64>,

    /// The first block
    #[arg(short = 's', long, value_name = "BLOCKS", default_value = "0", value_parser = flags::number::<u64>, help_heading = "Workload")]
    pub offset: u64,

    /// Draw each chunk at random, from the first block to the end of the drive
    #[arg(long, help_heading = "Workload")]
    pub random: bool,

    /// The seed of --random and --rw=mixed
    #[arg(long, value_name = "NUMBER", default_value = "0", value_parser = flags::number::<u64>, help_heading = "Workload")]
    pub seed: u64,

    /// Requests that a thread keeps in flight
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = flags::positive::<u16>, help_heading = "Workload")]
    pub inflight: u16,

    /// Read, write the test pattern, or do each to half of the chunks
    #[arg(long, value_enum, default_value = "read", help_heading = "Workload")]
    pub rw: Rw,

    /// Write even over data that is neither zeros nor the test pattern
    #[arg(long, help_heading = "Workload")]
    pub force: bool,

    /// Copy each chunk onward while the next is being read
    #[arg(short = 'B', long, value_name = "BOOL", num_args = 0..=1, default_value = "false", default_missing_value = "true",
        hide_default_value = true, action = ArgAction::Set, value_parser = flags::boolean, help_heading = "Workload")]
    pub double_buffer: bool,

    /// How data reaches GPU memory
    #[arg(long, value_enum, default_value = "auto", help_heading = "Queues")]
    path: PathFlag,

    /// Queue pairs [default: to suit the drive and the threads]
    #[arg(long, value_name = "COUNT", value_parser = flags::positive::<u32>, help_heading = "Queues")]
    queues: Option<u32>,

    /// Commands in flight on each [default: to suit the threads, up to 1023]
    #[arg(long, value_name = "COUNT", value_parser = flags::positive::<u32>, help_heading = "Queues")]
    depth: Option<u32>,

    /// Who shares a queue: one block's threads, or all of the GPU's. auto is the faster for the run
    #[arg(long, value_enum, value_name = "SCOPE", default_value = "auto", help_heading = "Queues")]
    pub(super) queue_scope: Scope,

    /// Where the direct path keeps submission queues [default: host for reads through a host bridge, otherwise gpu]
    #[arg(long, value_enum, help_heading = "Queues")]
    sq: Option<SqFlag>,

    /// How the direct path knows that data has landed
    #[arg(long, value_enum, default_value = "auto", help_heading = "Queues")]
    ordering: OrderingFlag,

    /// How long a command may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = flags::time, help_heading = "Queues")]
    pub timeout: Duration,

    /// How a file is read: auto, mmap, io_uring or pread
    #[arg(long, default_value = "auto", help_heading = "Queues")]
    pub engine: Engine,

    /// Check the data: a file's against the file, a drive's against the test pattern
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = flags::boolean, help_heading = "Results")]
    verify: Option<bool>,

    /// Save all data read, in disk order
    #[arg(short, long, value_name = "PATH", conflicts_with_all = ["random", "duration"], help_heading = "Results")]
    pub output: Option<PathBuf>,

    /// Print a table with a row for each round
    #[arg(short = 'r', long, value_name = "BOOL", num_args = 0..=1, default_value = "false", default_missing_value = "true",
        hide_default_value = true, action = ArgAction::Set, value_parser = flags::boolean, help_heading = "Results")]
    pub stats: bool,

    #[command(flatten)]
    pub results: ResultFlags,
}

impl Cli {
    /// The flags of one run, which may be a point of a sweep.
    pub(super) fn at(&self, point: Option<Point>) -> Result<Self> {
        let mut cli = self.clone();
        match point {
            None => {}
            Some(Point { axis: Axis::Size, value }) => cli.io_size = Some(value.into()),
            Some(Point { axis: Axis::Depth, value }) => cli.depth = Some(value),
            Some(Point { axis: Axis::Queues, value }) => cli.queues = Some(value),
            Some(Point { axis: Axis::Threads, value }) => cli.threads = value,
        }
        cli.check().map(|()| cli)
    }

    /// What no output may be.
    pub(super) fn inputs(&self) -> Vec<PathBuf> {
        flags::drive_paths(&self.ctrl).into_iter().chain(self.block_device.clone()).collect()
    }

    pub(super) fn create_output(&self) -> Result<Option<Output>> {
        self.output.as_deref().map(|path| Output::create(path, &self.inputs())).transpose()
    }

    /// The rules between flags that depend on their values.
    fn check(&self) -> Result<()> {
        if self.block_device.is_some() && self.depth.or(self.queues).is_some() {
            return Err(error!(Usage, "--block-device has no queues"));
        }
        if self.block_device.is_some() && self.double_buffer {
            return Err(error!(Usage, "--block-device has no double buffering"));
        }
        let for_reads = [
            ("--output", self.output.is_some()),
            ("--stats", self.stats),
            ("--double-buffer", self.double_buffer),
        ];
        match for_reads.iter().find(|(_, given)| *given && self.writes()) {
            Some((flag, _)) => {
                Err(error!(Usage, "{flag} is about data that was read; it needs --rw=read"))
            }
            None => Ok(()),
        }
    }

    pub fn writes(&self) -> bool {
        self.rw != Rw::Read
    }

    /// A first run, with no drive named, shows that the data is right.
    pub fn verifies(&self) -> bool {
        self.verify.unwrap_or(self.ctrl.is_empty() && self.block_device.is_none())
    }

    /// The choices that need no drive to be worked out.
    pub(super) fn queue_config(&self) -> QueueConfig {
        QueueConfig {
            leave_room: false,
            path: match self.path {
                PathFlag::Auto => None,
                PathFlag::Direct => Some(Path::Direct),
                PathFlag::Staged => Some(Path::Staged),
            },
            sq: self.sq.map(|sq| match sq {
                SqFlag::Gpu => Placement::Gpu,
                SqFlag::Host => Placement::Host,
            }),
            ordering: match self.ordering {
                OrderingFlag::Auto => None,
                OrderingFlag::Native => Some(Ordering::Native),
                OrderingFlag::Read => Some(Ordering::Read),
            },
            queues: self.queues,
            depth: self.depth,
            timeout: self.timeout,
            ..QueueConfig::default()
        }
    }
}
