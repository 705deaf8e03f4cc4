//! From the flags and the drive's size to a run that is known to fit.

use std::{ops::Range, path::Path, time::Duration};

use nvm_gpu::{
    Result, error,
    internals::{
        cuda::{Device, DeviceInfo},
        dma::Length,
        queue::{GpuQueues, QueueConfig},
        spec::PAGE,
        units::Bytes,
        volume::Volume,
    },
};
use nvm_gpu_sim::emu_gpu::HEADS_ONLY;

use super::{
    cli::{Chunks, Cli},
    sys,
};
use crate::report::{Amount, FioJob, Flushes, Rw, Workload};

const MOST_THREADS: u32 = 1 << 30;
const LARGEST_CHUNK: u64 = 1 << 30;
const USUAL_CHUNKS: u64 = 32;
/// Data that the host must see passes through a window of this size, or of one round if that is more.
pub const WINDOW_BYTES: u64 = 64 << 20;
/// The most rounds in a launch that keeps times for each.
const STATS_ROUNDS: u64 = 4096;

/// What a plan needs to know of a drive.
pub struct Medium<'a> {
    pub name: &'a str,
    pub bytes: u64,
    pub block_shift: u32,
    pub is_file: bool,
    /// Whether it is `emu-gpu` with `data=head`.
    pub heads_only: bool,
}

impl<'a> Medium<'a> {
    pub fn of(drive: &'a Volume) -> Self {
        let (namespace, is_file) = (&drive, drive.files().next().is_some());
        Self {
            name: drive.name(),
            bytes: drive.bytes(),
            block_shift: namespace.block_shift(),
            is_file,
            heads_only: drive.members()[0].transport().engine().as_deref() == Some(HEADS_ONLY),
        }
    }
}

pub struct Plan {
    pub threads: u32,
    pub inflight: u32,
    pub chunk_bytes: u64,
    pub block_shift: u32,
    /// The blocks that chunks come from. The last chunk may be short.
    pub range: Range<u64>,
    /// Where the drive's bytes end.
    pub end_byte: u64,
    /// Unknown for a timed run.
    pub requests: Option<u64>,
    pub duration: Option<Duration>,
    pub rw: Rw,
    pub random: bool,
    pub seed: u64,
    pub double_buffer: bool,
    pub stats: bool,
    pub verify: bool,
    pub is_file: bool,
    pub heads_only: bool,
    /// Whether the host looks at the data.
    pub keeps_data: bool,
}

fn chunk_bytes(cli: &Cli, medium: &Medium<'_>) -> Result<u64> {
    let block = 1 << medium.block_shift;
    let bytes = match (cli.io_size, cli.pages) {
        (Some(bytes), _) => bytes,
        (None, Some(pages)) => Length::product("a chunk's size", &[pages, PAGE])?.0,
        (None, None) => PAGE.max(block),
    };
    if bytes > LARGEST_CHUNK {
        return Err(error!(
            Usage,
            "a chunk of {} is over the limit of {}",
            Bytes(bytes),
            Bytes(LARGEST_CHUNK)
        ));
    }
    if !bytes.is_multiple_of(block) {
        let name = medium.name;
        return Err(error!(
            Invalid,
            "a chunk of {bytes} bytes is not a whole number of {name}'s {block}-byte blocks"
        ));
    }
    Ok(bytes)
}

impl Plan {
    pub fn queue_config(&self, cli: &Cli) -> QueueConfig {
        QueueConfig {
            threads: self.threads.into(),
            requests_per_thread: self.inflight.into(),
            request_bytes: self.chunk_bytes,
            poison: self.verify,
            ..cli.queue_config()
        }
    }

    pub fn new(cli: &Cli, medium: &Medium<'_>) -> Result<Self> {
        if cli.threads > MOST_THREADS {
            return Err(error!(
                Usage,
                "{} threads is over the limit of {MOST_THREADS}", cli.threads
            ));
        }
        if medium.heads_only && (cli.output.is_some() || cli.stats) {
            return Err(error!(Usage, "data=head moves no whole blocks for --output or --stats"));
        }
        let (threads, chunk_bytes) = (u64::from(cli.threads), chunk_bytes(cli, medium)?);
        let (name, shift) = (medium.name, medium.block_shift);
        let (chunk_blocks, all_blocks) = (chunk_bytes >> shift, medium.bytes.div_ceil(1 << shift));
        let drive = format!("{name}, which has {all_blocks} blocks ({})", Bytes(medium.bytes));
        if cli.offset >= all_blocks {
            return Err(error!(Invalid, "block {} is past the end of {drive}", cli.offset));
        }
        let all_chunks = (all_blocks - cli.offset).div_ceil(chunk_blocks);

        let saves_file = medium.is_file && cli.output.is_some();
        let requests = match cli.chunks {
            _ if cli.duration.is_some() => None,
            Some(Chunks::Count(chunks)) => {
                Length::product("threads x chunks x chunk size", &[threads, chunks, chunk_bytes])?;
                Some(threads * chunks)
            }
            Some(Chunks::All) => Some(all_chunks),
            None if saves_file => Some(all_chunks),
            None if cli.random => Some(threads * USUAL_CHUNKS),
            None => Some(all_chunks.min(threads * USUAL_CHUNKS)),
        };
        let mut range = cli.offset..all_blocks;
        if let Some(requests) = requests.filter(|_| !cli.random) {
            let blocks = requests * chunk_blocks;
            if matches!(cli.chunks, Some(Chunks::Count(_))) && blocks > all_blocks - cli.offset {
                let offset = cli.offset;
                return Err(error!(
                    Invalid,
                    "{blocks} blocks from block {offset} reach past the end of {drive}"
                )
                .with_help(
                    "lower --threads, --chunks or the chunk's size; --chunks=all stops at the end",
                ));
            }
            range.end = all_blocks.min(cli.offset + blocks);
        }
        let verify = cli.verifies();
        Ok(Self {
            threads: cli.threads,
            inflight: cli.inflight.into(),
            chunk_bytes,
            block_shift: shift,
            range,
            end_byte: medium.bytes,
            requests,
            duration: cli.duration,
            rw: cli.rw,
            random: cli.random,
            seed: cli.seed,
            double_buffer: cli.double_buffer,
            stats: cli.stats && cli.block_device.is_none(),
            verify,
            is_file: medium.is_file,
            heads_only: medium.heads_only,
            keeps_data: cli.output.is_some() || (verify && medium.is_file),
        })
    }

    pub fn chunk_blocks(&self) -> u64 {
        self.chunk_bytes >> self.block_shift
    }

    /// The chunks in the range.
    pub fn chunks(&self) -> u64 {
        (self.range.end - self.range.start).div_ceil(self.chunk_blocks())
    }

    pub fn rounds(&self) -> Option<u64> {
        self.requests.map(|requests| requests.div_ceil(self.threads.into()))
    }

    /// The blocks that will be moved, where that is known.
    pub fn blocks(&self) -> Option<u64> {
        let in_range = self.range.end - self.range.start;
        self.requests
            .map(|requests| if self.random { requests * self.chunk_blocks() } else { in_range })
    }

    /// Each thread's chunks in the buffer.
    pub fn slots(&self) -> u64 {
        u64::from(self.inflight) + u64::from(self.double_buffer)
    }

    /// A chunk for each thread. The limits on both keep it from overflowing.
    pub fn round_bytes(&self) -> u64 {
        u64::from(self.threads) * self.chunk_bytes
    }

    /// The most rounds in one launch, if there is a limit.
    pub fn launch_rounds(&self) -> Option<u64> {
        let by_window = self.keeps_data.then(|| (WINDOW_BYTES / self.round_bytes()).max(1));
        let limit = by_window.into_iter().chain(self.stats.then_some(STATS_ROUNDS)).min()?;
        Some(limit.min(self.rounds().unwrap_or(limit)))
    }

    /// The rounds that the window holds. Data is copied there only when something asks for that.
    pub fn window_rounds(&self) -> u64 {
        match self.launch_rounds() {
            Some(rounds) if self.keeps_data => rounds,
            _ => (self.stats || self.double_buffer).into(),
        }
    }

    /// Refuses a run whose buffers cannot fit, before anything is allocated.
    pub fn check_memory(&self, device: &dyn Device) -> Result<()> {
        let per_chunk = self.chunk_bytes + u64::from(sys::BENCH_SAVED_BYTES) + 16;
        let chunks = self.slots() + self.window_rounds();
        let needed =
            Length::product("the buffers' size", &[self.threads.into(), chunks, per_chunk])?;
        let free = device.free_memory()?;
        if needed.0 <= free {
            return Ok(());
        }
        let (threads, size, name) = (self.threads, Bytes(self.chunk_bytes), &device.info().name);
        let what = format!("{threads} threads x {chunks} x {size} need {needed}");
        Err(error!(OutOfMemory, "{what}, and {name} has {} of memory free", Bytes(free))
            .with_help("lower --threads, --inflight or the chunk's size"))
    }

    /// What a reader must know of this kind of run.
    pub fn warnings(&self, device: &DeviceInfo) -> impl Iterator<Item = String> {
        let one_timed_launch =
            self.duration.is_some() && self.launch_rounds().is_none() && !device.watchdog;
        let crowded = one_timed_launch && self.threads > device.resident_threads;
        let warnings = [
            (
                self.rw != Rw::Read,
                "the time leaves out the flush, so writes may have reached only a cache",
            ),
            (
                crowded,
                "not all threads fit the GPU at once; those that had to wait made no request",
            ),
            (
                device.watchdog,
                "the GPU has a display's watchdog, so launches were short and the timeout at most 1s",
            ),
        ];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned())
    }

    pub fn fio_job<'a>(&self, file: Option<&'a Path>) -> FioJob<'a> {
        let range = self.range.start << self.block_shift..self.range.end << self.block_shift;
        let amount = self.duration.map_or(Amount::Bytes, Amount::Time);
        FioJob {
            file,
            range,
            shares: !self.random,
            amount,
            in_windows: false,
            rate: None,
            flushes: Flushes::Never,
        }
    }

    pub fn workload(&self, queues: Option<&GpuQueues>) -> Workload {
        let Self { rw, random, threads, inflight, chunk_bytes: io_size, .. } = *self;
        let drive = queues.map(GpuQueues::descriptor);
        let (queues, depth) = (drive.map(|drive| drive.queues), drive.map(|drive| drive.cids));
        Workload { rw, random, threads, inflight, io_size, queues, depth }
    }
}
