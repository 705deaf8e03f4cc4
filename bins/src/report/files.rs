//! `--csv` and `--hdr`.

use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::{
    V2DeflateSerializer,
    interval_log::{IntervalLogWriterBuilder, Tag},
};
use serde_json::{Value, json};

use super::Report;

/// Where each column is in the JSON object. Its name is the last part; a latency's has `_ns` added.
const COLUMNS: &str = "ctrl model drive initiator path doorbell engine workload/rw workload/random \
    workload/threads workload/inflight workload/io_size workload/queues workload/depth commands \
    ordering_commands bytes seconds iops bytes_per_second pcie_bytes_per_second latency_ns/p50 \
    latency_ns/p99 latency_ns/p999 latency_ns/p9999 latency_ns/max verified warnings machine/gpu \
    machine/cpu machine/cpus machine/kernel queue_scope";

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet runs what looks like a formula, unless an apostrophe leads it.
        Value::String(text)
            if text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join("; "),
        other => other.to_string(),
    }
}

pub fn csv(reports: &[Report]) -> Vec<u8> {
    let name = |place: &str| match place.split_once('/') {
        Some(("latency_ns", name)) => format!("{name}_ns"),
        parts => parts.map_or(place, |(_, name)| name).to_owned(),
    };
    let row = |report: &Report| {
        let object = json!(report);
        COLUMNS
            .split(' ')
            .map(|place| object.pointer(&format!("/{place}")).map(cell).unwrap_or_default())
            .collect()
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    for record in [COLUMNS.split(' ').map(name).collect::<Vec<_>>()]
        .into_iter()
        .chain(reports.iter().map(row))
    {
        writer.write_record(record).expect("every row has every column");
    }
    writer.into_inner().expect("writing to memory cannot fail")
}

/// One interval for each result, tagged with its label, in nanoseconds.
pub fn hdr_log(tool: &str, reports: &[Report]) -> Vec<u8> {
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let length = |report: &Report| Duration::from_secs_f64(report.seconds);
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment(&format!("[{tool} {}: latency in nanoseconds]", env!("CARGO_PKG_VERSION")))
        .add_comment("[Histogram log format version 1.3]")
        .with_start_time(SystemTime::now() - reports.iter().map(length).sum::<Duration>())
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut log, &mut serializer)
        .expect("writing to memory cannot fail");
    let mut start = Duration::ZERO;
    for report in reports {
        let label = report.label();
        (writer.write_histogram(
            &report.latencies.histogram,
            start,
            length(report),
            Tag::new(&label),
        ))
        .expect("writing to memory cannot fail");
        start += length(report);
    }
    log
}
