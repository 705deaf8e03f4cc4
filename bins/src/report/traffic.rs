//! Where the bytes of a run on files came from, and went.

use nvm_gpu::internals::{system::Machine, volume::Volume};

use super::{Report, Rw};

/// Below this share of a run's reads, Linux's count shows that some came from elsewhere.
const FETCHED_SHARE: f64 = 0.9;

/// The counters at the start of a run.
pub struct Traffic {
    fetched: Option<u64>,
}

/// The bytes that Linux has fetched from storage for this process.
fn fetched() -> Option<u64> {
    Machine::this().field("/proc/self/io", "read_bytes:")?.parse().ok()
}

impl Traffic {
    pub fn begin(drive: &Volume) -> Self {
        drive.file_sets().for_each(|files| files.usage().forget());
        Self { fetched: fetched() }
    }

    /// Notes in `report` what the run, which has just ended, owes to memory.
    pub fn end(self, drive: &Volume, report: &mut Report) {
        let fetched = self.fetched.zip(fetched()).map(|(before, now)| now - before);
        // A file on a shared drive's export may have been read with no engine.
        let files = || drive.file_sets().filter(|files| files.usage().has_moved_data());
        let reads = files().any(|files| files.usage().has_buffered_reads());
        let writes = files().any(|files| files.usage().has_buffered_writes());
        report.is_buffered = reads || writes;
        let is_mapped = report.engine.as_deref().is_some_and(|engine| engine.contains("mmap"));
        let share = fetched.map(|bytes| bytes as f64 / report.bytes as f64);
        let warning = match files().find_map(|files| files.only_file()?.memory_below()) {
            Some(memory) => {
                format!("it is on {memory}, so this is the rate of memory or of a cache")
            }
            None if is_mapped => "data came from the page cache, not from the disk".into(),
            None if reads => "data may have come from the page cache".into(),
            None if report.workload.rw != Rw::Read || files().next().is_none() => return,
            None => match share.filter(|&share| share < FETCHED_SHARE) {
                Some(share) => format!(
                    "Linux counts only {:.0}% of the bytes as read from storage; the rest may have \
                     come from memory",
                    100.0 * share
                ),
                None => return,
            },
        };
        report.warnings.push(warning);
    }
}
