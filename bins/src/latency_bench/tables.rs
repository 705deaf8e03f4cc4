//! libnvm's percentile tables and stats file.

use std::io::{self, BufWriter, Write};

use nvm_gpu::internals::spec::PAGE;

use super::samples::{SampleRows, Samples, Work};
use crate::{
    report::{Latencies, Rw},
    stderr::say,
};

const PERCENTS: [u64; 10] = [99, 97, 95, 90, 75, 50, 25, 10, 5, 1];

/// A sample's figures, from its work and its microseconds.
struct Figures {
    commands: f64,
    blocks: f64,
    pages: f64,
    bytes: f64,
    time: f64,
}

impl Figures {
    fn of(work: Work, time: f64, block_shift: u32) -> Self {
        let bytes = (work.blocks << block_shift) as f64;
        Self {
            commands: work.commands as f64,
            blocks: work.blocks as f64,
            pages: bytes / PAGE as f64,
            bytes,
            time,
        }
    }
}

type StatsColumn = (&'static str, fn(&Figures) -> f64);

const STATS: [StatsColumn; 11] = [
    ("time", |f| f.time),
    ("blocks", |f| f.blocks),
    ("prps", |f| f.pages),
    ("size", |f| f.bytes),
    ("cmd-latency", |f| f.time / f.commands),
    ("blk-latency", |f| f.time / f.blocks),
    ("prp-latency", |f| f.time / f.pages),
    ("bandwidth", |f| f.bytes / f.time),
    ("iops", |f| 1e6 * f.commands / f.time),
    ("blks-per-sec", |f| 1e6 * f.blocks / f.time),
    ("prps-per-sec", |f| 1e6 * f.pages / f.time),
];

/// A heading, and a function of the microseconds for one command or for one block.
type Percentiles<'a> = (&'a str, &'a Latencies, &'a dyn Fn(f64) -> f64);

/// Each column is sorted by itself, so a row is not one sample.
fn table(samples: &Samples, block_shift: u32) {
    let (block, page) = (f64::from(1 << block_shift), PAGE as f64);
    let columns: [Percentiles<'_>; 4] = [
        ("bandwidth", &samples.per_block, &|time| block / time),
        ("adj iops", &samples.per_block, &|time| 1e6 * block / page / time),
        ("cmd latency", &samples.per_command, &|time| time),
        ("prp latency", &samples.per_block, &|time| time * page / block),
    ];
    say(format_args!("       {}", columns.map(|(name, ..)| format!("{name:>14}")).join(", ")));
    let cells = columns.map(|(_, times, of)| {
        let of = |picoseconds: u64| of(picoseconds as f64 / 1e6);
        let mut values: Vec<_> = times.counts().map(|(time, count)| (of(time), count)).collect();
        values.sort_by(|a, b| a.0.total_cmp(&b.0));
        let at = |percent: u64| {
            Latencies::nearest_rank(values.iter().copied(), samples.count(), percent * 10_000)
        };
        let (one, other) = (of(times.min), of(times.max));
        [one.max(other)]
            .into_iter()
            .chain(PERCENTS.into_iter().filter_map(at))
            .chain([one.min(other)])
            .collect::<Vec<_>>()
    });
    let labels = ["max".into()]
        .into_iter()
        .chain(PERCENTS.map(|percent| format!("0.{percent:02}")))
        .chain(["min".into()]);
    for (row, label) in labels.enumerate() {
        say(format_args!(
            "{label:>5}: {}",
            cells.each_ref().map(|column| format!("{:>14.3}", column[row])).join(", ")
        ));
    }
}

pub fn percentiles(rw: Rw, all: &[Samples], block_shift: u32) {
    say("Calculating percentiles...");
    for samples in all.iter().filter(|samples| samples.count() > 0) {
        let whose = samples.queue.map_or("Aggregated".into(), |id| format!("Queue #{id:02}"));
        say(format_args!("{whose} {rw} percentiles ({} samples)", samples.count()));
        table(samples, block_shift);
    }
    say("End percentiles");
}

/// Rows go queue by queue, writes before reads, and aggregates last.
pub fn write_rows(
    to: &mut dyn Write,
    comments: &[String],
    mut all: Vec<(Rw, SampleRows)>,
    block_shift: u32,
) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    comments.iter().try_for_each(|comment| writeln!(to, "{comment}"))?;
    let names = STATS.map(|(name, _)| format!(" {name:>12};")).concat();
    writeln!(to, "#{:>5}; {:>5}; {:>8};{names}", "queue", "rd/wr", "commands")?;
    all.sort_by_key(|(_, samples)| samples.queue.map_or(u32::MAX, u32::from));
    for (rw, samples) in all {
        let (queue, rw) =
            (samples.queue.map_or("aggr".into(), |id| format!("{id:x}")), rw.to_string());
        samples.replay(|work, time| {
            write!(to, "{queue:>6}; {rw:>5}; {:>8};", work.commands)?;
            let figures = Figures::of(work, time, block_shift);
            for (name, of) in STATS {
                let value = of(&figures);
                let decimals = if matches!(name, "blocks" | "prps" | "size") && value.fract() == 0.0
                {
                    0
                } else {
                    3
                };
                write!(to, " {value:>12.decimals$};")?;
            }
            writeln!(to)
        })?;
    }
    to.flush()
}
