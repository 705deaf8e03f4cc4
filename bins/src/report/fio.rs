//! The fio command that does the same job, for a second opinion.

use std::{ffi::OsStr, ops::Range, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use super::{Report, Rw};

const FILE_BLOCK: u64 = 512;

/// When a job ends.
#[derive(Clone, Copy)]
pub enum Amount {
    /// After the bytes that the report counts.
    Bytes,
    Time(Duration),
}

/// When writes are flushed within the run's time.
#[derive(Clone, Copy)]
pub enum Flushes {
    Never,
    AtEnd,
    /// After this many commands of a job, and at the end.
    Every(u64),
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
    pub flushes: Flushes,
}

/// Quotes a word for the shell, unless it has only letters, digits and these `marks`. `printf` makes the
/// bytes that are no text, or that a terminal would obey.
pub(super) fn quoted(word: &OsStr, marks: &str) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || marks.as_bytes().contains(byte);
    if !word.is_empty() && word.as_bytes().iter().all(is_plain) {
        return word.to_string_lossy().into();
    }
    let octal = |bytes: &[u8]| -> String {
        bytes.iter().map(|byte| format!(r#"'"$(printf '\{byte:03o}')"'"#)).collect()
    };
    let escape = |character: char| match character {
        '\'' => r"'\''".into(),
        // The shell would drop a newline that a command printed.
        _ if character.is_control() && character != '\n' => octal(character.to_string().as_bytes()),
        _ => character.to_string(),
    };
    let chunks = word.as_bytes().utf8_chunks();
    let parts = chunks.flat_map(|it| it.valid().chars().map(escape).chain([octal(it.invalid())]));
    format!("'{}'", parts.collect::<String>())
}

/// fio splits a name at `:`, cuts it at `;` and `#`, and expands `$`. It would then read or overwrite
/// another file, so the shell opens one with an unusual name.
fn filename(path: &Path) -> String {
    match quoted(path.as_os_str(), "/._-+") {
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
        let cached = report.is_buffered;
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
        words.extend(match self.flushes {
            _ if workload.rw == Rw::Read => None,
            Flushes::Never => None,
            Flushes::AtEnd => Some("--end_fsync=1".into()),
            Flushes::Every(commands) => Some(format!("--fdatasync={commands} --end_fsync=1")),
        });
        words.extend((workload.rw == Rw::Read).then(|| "--readonly".into()));
        words.join(" ") + " --group_reporting"
    }
}
