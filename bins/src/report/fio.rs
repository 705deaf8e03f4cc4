//! The fio command that does the same job, for a second opinion.

use std::{ops::Range, path::Path, time::Duration};

use super::{Report, Rw};

const FILE_BLOCK: u64 = 512;

/// When a job ends.
#[derive(Clone, Copy)]
pub enum Amount {
    /// After the bytes that the report counts.
    Bytes,
    Time(Duration),
}

/// What fio must know beyond a report's workload.
pub struct FioJob<'a> {
    /// Without one, the command has a placeholder for the drive as Linux's driver names it.
    pub file: Option<&'a Path>,
    /// In bytes.
    pub range: Range<u64>,
    /// Whether each job has its own share of the range.
    pub shares: bool,
    pub amount: Amount,
    /// Whether a job waits for all its commands before it submits more.
    pub in_windows: bool,
    pub rate: Option<u64>,
}

/// Quotes a word for the shell, unless it has only letters, digits and these `marks`.
pub(super) fn quoted(word: &str, marks: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', "'\\''"))
}

/// fio splits a name at `:`, cuts it at `;` and `#`, and expands `$`. It would then read or overwrite
/// another file, so the shell opens one with an unusual name.
fn filename(path: &Path) -> String {
    match quoted(&path.to_string_lossy(), "/._-+") {
        name if name == "-" || name.starts_with('\'') => format!("/dev/fd/3 3<{name}"),
        name => name,
    }
}

impl FioJob<'_> {
    /// Without a file's partial last block, to reach which fio would make the file longer.
    fn length(&self) -> u64 {
        let file = self.file.and_then(|path| path.metadata().ok()).filter(|file| file.is_file());
        let end = file.map_or(u64::MAX, |file| file.len()).min(self.range.end);
        let length = end.saturating_sub(self.range.start).max(1);
        if length < FILE_BLOCK { length } else { length / FILE_BLOCK * FILE_BLOCK }
    }

    /// A job for each queue, with as many commands in flight over all.
    pub fn command(&self, report: &Report) -> String {
        if !report.members.is_empty() {
            return "none: fio does not stripe".into();
        }
        let workload = &report.workload;
        let length = self.length();
        let size = workload.io_size.min(length);
        let jobs = u64::from(workload.queues.unwrap_or(1)).min(if self.shares {
            length / size
        } else {
            u64::MAX
        });
        let wanted = (u64::from(workload.threads) * u64::from(workload.inflight)).div_ceil(jobs);
        let depth = wanted.min(workload.depth.unwrap_or(1).into());
        let share = if self.shares { length / size / jobs * size } else { length };

        let rw = if workload.rw == Rw::Mixed { "rw".into() } else { workload.rw.to_string() };
        let cached = report
            .engine
            .as_deref()
            .is_some_and(|engine| engine.contains("mmap") || engine == "pread");
        let mut words = vec![
            format!(
                "fio --name=nvm --filename={}",
                self.file.map_or("/dev/nvmeXnY".into(), filename)
            ),
            format!("--ioengine=io_uring {}", if cached { "--invalidate=0" } else { "--direct=1" }),
            format!(
                "--rw={}{rw} --bs={size} --numjobs={jobs} --iodepth={depth}",
                if workload.random { "rand" } else { "" }
            ),
            format!("--offset={} --size={share}", self.range.start),
            match self.amount {
                Amount::Bytes => format!("--io_size={}", report.bytes.div_ceil(jobs)),
                Amount::Time(time) => {
                    format!("--time_based --runtime={}ms", time.as_millis().max(1))
                }
            },
        ];
        words.extend((self.shares && jobs > 1).then(|| format!("--offset_increment={share}")));
        words.extend(workload.random.then(|| "--norandommap".into()));
        words.extend((self.in_windows && depth > 1).then(|| {
            format!("--iodepth_batch_submit={depth} --iodepth_batch_complete_min={depth}")
        }));
        words.extend(self.rate.map(|rate| format!("--rate_iops={}", rate.div_ceil(jobs))));
        words.extend((workload.rw == Rw::Read).then(|| "--readonly".into()));
        words.join(" ") + " --group_reporting"
    }
}
