//! The flags.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgAction, ArgMatches, Parser, ValueEnum};
use nvm_gpu::{
    Result, error,
    internals::{file::Engine, spec::PAGE},
};

use super::{pinning::Cpus, queue_spec::QueueSpec};
use crate::{
    arguments,
    flags::{self, Gpu},
    output::Output,
    report::{Axis, Point, ResultFlags},
};

const AFTER_HELP: &str = "\
A queue is no=ID[,cmds=DEPTH][,prps=PAGES|size=BYTES][,location=local|gpu]. It has 63 commands in
flight of the largest size, or of one page with --random, unless it says otherwise.
Sizes take 4096, 0x1000 or 4K; times take 80us, 5ms or 2s.

Examples:
  nvm-latency-bench
  nvm-latency-bench --ctrl=/dev/libnvm0 --blocks=1000 --queue=no=1,cmds=32,prps=1 --bw
  nvm-latency-bench --ctrl=05:00.0 --random --rate=100000 --duration=30s --report=drive.html
  nvm-latency-bench --ctrl=data.bin --random --bw --duration=2s --sweep=depth=1..64";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    #[default]
    Blocks,
    Pages,
    Bytes,
    Commands,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Random {
    /// shuffle if there is a count, otherwise uniform
    Auto,
    /// Each chunk once, in a random order
    Shuffle,
    /// Each chunk drawn anew from the whole range
    Uniform,
}

/// CPU threads, one for each queue, read or write an NVMe drive or a file, and report latency and
/// bandwidth.
#[derive(Clone, Parser)]
#[command(name = "nvm-latency-bench", version, after_help = AFTER_HELP)]
#[command(infer_long_args = true, args_override_self = true)]
pub struct Cli {
    /// The drive: /dev/libnvmN, a PCI address, a file, a block device, emu[:k=v,...], emu-gpu[:k=v,...] or stripe:FILE. Repeat it to stripe several [default: emu, verified]
    #[arg(short = 'd', long, visible_aliases = ["disk", "dev"], value_name = "DRIVE", action = ArgAction::Append)]
    pub ctrl: Vec<OsString>,

    /// The namespace
    #[arg(short, long, visible_alias = "ns", value_name = "ID", default_value = "1", value_parser = flags::positive::<u32>)]
    pub namespace: u32,

    /// Add a queue pair, with a thread [default: no=1,prps=1, and cmds=1 for latency]
    #[arg(short, long, value_name = "SPEC", value_parser = QueueSpec::parse, action = ArgAction::Append)]
    pub queue: Vec<QueueSpec>,

    /// Put the data on this GPU; cpu is the CPU simulator [default: host memory]
    #[arg(short, long, value_name = "INDEX", value_parser = Gpu::parse)]
    pub gpu: Option<Gpu>,

    /// Pin the threads to these CPUs, as in 0,2-5, or to none [default: those near a PCIe drive]
    #[arg(long, value_name = "LIST", value_parser = Cpus::parse)]
    pub cpus: Option<Cpus>,

    /// How long a command may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = flags::time)]
    pub timeout: Duration,

    /// How a file is read: auto, mmap, io_uring or pread
    #[arg(long, default_value = "auto")]
    pub engine: Engine,

    /// The length of the range [default: 1 MiB; that of --input; to the end with --random or --duration]
    #[arg(short, long, visible_alias = "size", value_parser = flags::positive::<u64>, help_heading = "Range")]
    pub count: Option<u64>,

    /// Count in blocks, which is the default
    #[arg(short, long, visible_alias = "blks", value_name = "COUNT", value_parser = flags::positive::<u64>, help_heading = "Range")]
    blocks: Option<Option<u64>>,

    /// Count in 4 KiB pages
    #[arg(long, visible_alias = "prps", value_name = "COUNT", value_parser = flags::positive::<u64>, help_heading = "Range")]
    pages: Option<Option<u64>>,

    /// Count in bytes, rounded up to blocks
    #[arg(long, value_name = "COUNT", value_parser = flags::positive::<u64>, help_heading = "Range")]
    bytes: Option<Option<u64>>,

    /// Count in commands of the first queue
    #[arg(short = 'C', long, visible_alias = "cmds", value_name = "COUNT", value_parser = flags::positive::<u64>, help_heading = "Range")]
    commands: Option<Option<u64>>,

    #[arg(skip)]
    pub unit: Unit,

    /// The start of the range, in the same unit
    #[arg(short, long, visible_aliases = ["offs", "off"], default_value = "0", value_parser = flags::number::<u64>, help_heading = "Range")]
    pub offset: u64,

    /// Give each queue the whole range, not a share
    #[arg(short, long, help_heading = "Range")]
    pub parallel: bool,

    /// The same, with one buffer for all
    #[arg(short = 'P', long, help_heading = "Range")]
    pub shared: bool,

    /// Keep each queue full, instead of timing one window of commands at a time
    #[arg(short = 'B', long, visible_alias = "bw", help_heading = "Workload")]
    pub bandwidth: bool,

    /// Start this many commands a second, and time each from when it was due
    #[arg(long, value_name = "COUNT", value_parser = flags::positive::<u32>, conflicts_with = "bandwidth", help_heading = "Workload")]
    pub rate: Option<u32>,

    /// Take chunks in random order
    #[arg(short, long, value_name = "HOW", value_enum, num_args = 0..=1, require_equals = true, default_missing_value = "auto", help_heading = "Workload")]
    pub random: Option<Random>,

    /// The seed of --random
    #[arg(long, value_name = "NUMBER", default_value = "0", value_parser = flags::number::<u64>, help_heading = "Workload")]
    pub seed: u64,

    /// Passes over the list of commands
    #[arg(short, long, visible_aliases = ["outer", "loops"], value_name = "COUNT", default_value = "1000", value_parser = flags::positive::<u32>, help_heading = "Workload")]
    pub iterations: u32,

    /// Run for this long instead
    #[arg(long, value_name = "TIME", value_parser = flags::time, conflicts_with = "iterations", help_heading = "Workload")]
    pub duration: Option<Duration>,

    /// Copies of the range in the list
    #[arg(short = 'I', long, visible_alias = "inner", value_name = "COUNT", default_value = "1", value_parser = flags::positive::<u32>, help_heading = "Workload")]
    pub repeat: u32,

    /// Run unmeasured for this long first
    #[arg(long, value_name = "TIME", value_parser = flags::time_or_zero, help_heading = "Workload")]
    pub warmup: Option<Duration>,

    /// Time writes of --input or the test pattern first. This destroys data
    #[arg(short, long, help_heading = "Workload")]
    pub write: bool,

    /// Write even over data that is neither zeros nor the test pattern
    #[arg(long, help_heading = "Workload")]
    pub force: bool,

    /// What to write, and what to verify against
    #[arg(short = 'W', long, visible_aliases = ["infile", "if"], value_name = "PATH", conflicts_with = "sweep", help_heading = "Workload")]
    pub input: Option<PathBuf>,

    /// Check the data against --input; without one, a file's against the file and a drive's against the test pattern
    #[arg(short, long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = flags::boolean, help_heading = "Results")]
    verify: Option<bool>,

    /// Save the data read; with --parallel, to PATH-ID for each queue
    #[arg(short = 'R', long, visible_aliases = ["outfile", "of"], value_name = "PATH", help_heading = "Results")]
    pub output: Option<PathBuf>,

    /// Write a row for each sample, to a file or stdout
    #[arg(
        short = 'S',
        long,
        visible_alias = "statistics",
        value_name = "PATH",
        help_heading = "Results"
    )]
    pub stats: Option<Option<PathBuf>>,

    /// Describe the set-up, also in the --stats output
    #[arg(short = 't', long, help_heading = "Results")]
    pub info: bool,

    /// No queue was given.
    #[arg(skip)]
    one_page_default: bool,

    #[command(flatten)]
    pub results: ResultFlags,
}

impl Cli {
    /// Parses the command line, or exits.
    pub(super) fn read() -> Self {
        let (mut cli, matches) = arguments::parse::<Self>();
        cli.settle_range(&matches);
        cli
    }

    /// The last unit wins, and so does the last count.
    fn settle_range(&mut self, matches: &ArgMatches) {
        let units = [
            ("blocks", Unit::Blocks, self.blocks),
            ("pages", Unit::Pages, self.pages),
            ("bytes", Unit::Bytes, self.bytes),
            ("commands", Unit::Commands, self.commands),
        ];
        // Ids come in the order of each flag's last use.
        for id in matches.ids() {
            if id == "count" {
                self.count = matches.get_one("count").copied();
            } else if let Some(&(_, unit, Some(count))) = units.iter().find(|unit| id == unit.0) {
                (self.unit, self.count) = (unit, count.or(self.count));
            }
        }
    }

    /// The flags of one run, which may be a point of a sweep, with its queues in the order of their ids.
    pub(super) fn at(&self, point: Option<Point>) -> Result<Self> {
        let mut cli = self.clone();
        if cli.queue.is_empty() {
            let depth = (!cli.bandwidth && cli.rate.is_none()).then_some(1);
            cli.queue.push(QueueSpec { id: 1, depth, chunk_bytes: None, on_gpu: false });
            cli.one_page_default = true;
        }
        cli.queue.sort_by_key(|queue| queue.id);
        if let Some(pair) = cli.queue.windows(2).find(|pair| pair[0].id == pair[1].id) {
            return Err(error!(Usage, "two queues have the id {}", pair[0].id));
        }
        let Some(Point { axis, value }) = point else { return Ok(cli) };
        let small = u16::try_from(value).map_err(|_| error!(Usage, "it must be at most 65535"));
        match axis {
            Axis::Size => {
                cli.queue.iter_mut().for_each(|queue| queue.chunk_bytes = Some(value.into()))
            }
            Axis::Depth => {
                let depth = Some(small?);
                cli.queue.iter_mut().for_each(|queue| queue.depth = depth);
            }
            Axis::Queues | Axis::Threads => {
                cli.queue = (1..=small?).map(|id| QueueSpec { id, ..cli.queue[0] }).collect()
            }
        }
        Ok(cli)
    }

    /// The size of a command where its queue does not say: one page, or else the largest.
    pub(super) fn usual_chunk(&self) -> Option<u64> {
        (self.one_page_default || self.random.is_some()).then_some(PAGE)
    }

    /// A first run, with no drive named, shows that the data is right.
    pub(super) fn verifies(&self) -> bool {
        self.verify.unwrap_or(self.ctrl.is_empty())
    }

    /// What no output may be.
    pub(super) fn inputs(&self) -> Vec<PathBuf> {
        flags::drive_paths(&self.ctrl).into_iter().chain(self.input.clone()).collect()
    }

    /// A file for each copy of the range.
    pub(super) fn create_outputs(
        &self,
        queue_ids: impl Iterator<Item = u16>,
    ) -> Result<Vec<Output>> {
        let Some(path) = &self.output else { return Ok(Vec::new()) };
        let create = |id: Option<u16>| {
            let mut path = path.clone().into_os_string();
            path.extend(id.map(|id| OsString::from(format!("-{id}"))));
            Output::create(path.as_ref(), &self.inputs())
        };
        if self.parallel && !self.shared {
            return queue_ids.map(Some).map(create).collect();
        }
        Ok(vec![create(None)?])
    }

    pub(super) fn create_stats_file(&self) -> Result<Option<Output>> {
        self.stats
            .iter()
            .flatten()
            .next()
            .map(|path| Output::create(path, &self.inputs()))
            .transpose()
    }
}
