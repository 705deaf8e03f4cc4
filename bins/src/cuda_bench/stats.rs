//! The `--stats` table, in libnvm's columns.

use std::io::{self, Seek, Write};

use nvm_gpu::{Error, Result};
use tempfile::SpooledTempFile;

use super::sys::bench_round;

const COLUMNS: [&str; 6] = ["disk_lat", "disk_bw", "mem_lat", "mem_bw", "cum_lat", "cum_bw"];

/// Rows wait here until the run is known to be good. A long run's wait in a temporary file.
pub struct StatsTable(SpooledTempFile);

impl StatsTable {
    pub fn new() -> Self {
        Self(tempfile::spooled_tempfile(1 << 20))
    }

    /// Each time runs from the first thread's start to the last one's end, so that a rate is never
    /// more than the truth, however rounds overlap.
    pub fn add(&mut self, rounds: &[bench_round], block_shift: u32) -> Result<()> {
        let mut rows = String::new();
        for round in rounds.iter().filter(|round| round.blocks > 0) {
            let bytes = round.blocks << block_shift;
            let (submit, copy) = (!round.least_submit, !round.least_copy_start);
            rows += &format!("{bytes:>10};");
            for (start, end) in [
                (submit, round.last_completion),
                (copy, round.last_copy_end),
                (submit, round.last_copy_end),
            ] {
                let microseconds = end.saturating_sub(start) as f64 / 1e3;
                // Less than a tick of the GPU's clock gives no rate.
                let rate = if end > start { bytes as f64 / microseconds } else { 0.0 };
                rows += &format!(" {microseconds:>12.3}; {rate:>12.3};");
            }
            rows.push('\n');
        }
        self.0
            .write_all(rows.as_bytes())
            .map_err(|cause| Error::os("cannot keep the --stats table", cause))
    }

    /// Prints the table, if it has rows.
    pub fn print(mut self, to: &mut dyn Write) -> io::Result<()> {
        if self.0.stream_position()? == 0 {
            return Ok(());
        }
        writeln!(to, "#{:>9};{}", "size", COLUMNS.map(|name| format!(" {name:>12};")).concat())?;
        self.0.rewind()?;
        io::copy(&mut self.0, to).and_then(|_| to.flush())
    }
}
