//! libnvm's samples: a window, an iteration, or an iteration of all queues.

use std::{
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    time::Duration,
};

use nvm_gpu::{Error, Result};
use tempfile::SpooledTempFile;
use zerocopy::IntoBytes;

use crate::report::Latencies;

/// Over an hour.
const LONGEST_PS: u64 = 1 << 52;

/// How much a sample moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub commands: u64,
    pub blocks: u64,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.commands += other.commands;
        self.blocks += other.blocks;
    }
}

/// Every column of a table follows from a sample's commands, blocks and time. So histograms of the
/// time for each command and for each block hold any number of samples.
pub struct Samples {
    /// The queue's id. The aggregate has none.
    pub queue: Option<u16>,
    /// In picoseconds.
    pub per_command: Latencies,
    pub per_block: Latencies,
    /// For `--stats`, each sample in turn: in memory at first, then in a temporary file.
    rows: Option<BufWriter<SpooledTempFile>>,
}

impl Samples {
    pub fn new(queue: Option<u16>, keeps_rows: bool) -> Self {
        let rows = keeps_rows.then(|| BufWriter::new(tempfile::spooled_tempfile(64 << 10)));
        let [per_command, per_block] = [(); 2].map(|()| Latencies::up_to(LONGEST_PS));
        Self { queue, per_command, per_block, rows }
    }

    #[inline]
    pub fn record(&mut self, work: Work, time: Duration) -> Result<()> {
        let nanoseconds = (time.as_nanos() as u64).max(1);
        let picoseconds = nanoseconds as f64 * 1e3;
        self.per_command.record((picoseconds / work.commands as f64).ceil() as u64, 1);
        self.per_block.record((picoseconds / work.blocks as f64).ceil() as u64, 1);
        let Some(rows) = &mut self.rows else { return Ok(()) };
        (rows.write_all([work.commands, work.blocks, nanoseconds].as_bytes()))
            .map_err(|cause| Error::os("cannot keep the rows of --stats", cause))
    }

    pub fn count(&self) -> u64 {
        self.per_command.histogram.len()
    }

    /// Gives up its rows, if it keeps any.
    pub fn take_rows(&mut self) -> Option<SampleRows> {
        Some(SampleRows { queue: self.queue, count: self.count(), file: self.rows.take()? })
    }
}

/// Every sample of a queue, or of the aggregate.
pub struct SampleRows {
    pub queue: Option<u16>,
    count: u64,
    file: BufWriter<SpooledTempFile>,
}

impl SampleRows {
    /// Calls `visit` with each sample's work and microseconds, in the order that they were taken.
    pub fn replay(self, mut visit: impl FnMut(Work, f64) -> io::Result<()>) -> io::Result<()> {
        let mut rows = BufReader::new(self.file.into_inner()?);
        rows.rewind()?;
        (0..self.count).try_for_each(|_| {
            let mut row = [0u64; 3];
            rows.read_exact(row.as_mut_bytes())?;
            visit(Work { commands: row[0], blocks: row[1] }, row[2] as f64 / 1e3)
        })
    }
}
