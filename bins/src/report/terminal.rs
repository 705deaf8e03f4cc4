//! Results as lines on stderr.

use std::{collections::BTreeSet, fmt::Display, slice};

use super::{Latencies, Report};
use crate::stderr::say;

const HISTOGRAM_ROWS: usize = 12;
const BAR_WIDTH: f64 = 40.0;

/// Prints a summary line, in libnvm's layout.
pub fn line(label: &str, value: impl Display) {
    say(format_args!("{label:<22}: {value}"));
}

/// A latency to three digits, in the unit that suits it.
pub(super) fn time(nanoseconds: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (scale, unit) =
        units.into_iter().find(|(scale, _)| nanoseconds >= 0.9995 * scale).unwrap_or((1.0, "ns"));
    let value = nanoseconds / scale;
    let decimals = if scale == 1.0 || value >= 99.95 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$} {unit}")
}

/// Rows of equal ratio from the least latency to the most. A row that has any shows a mark.
fn histogram(latencies: &Latencies) {
    let (low, high) = (latencies.min.max(1) as f64, latencies.max.max(1) as f64);
    let rows = if high > low * 1.1 { HISTOGRAM_ROWS } else { 1 };
    let ratio = (high / low).powf(1.0 / rows as f64);
    let mut counts = vec![0; rows];
    for (value, count) in latencies.counts() {
        counts[((value as f64 / low).log(ratio) as usize).min(rows - 1)] += count;
    }
    let most = counts.iter().copied().max().unwrap_or(1) as f64;
    for (row, count) in (1..).zip(counts) {
        let bar = "#".repeat((count as f64 / most * BAR_WIDTH).ceil() as usize);
        say(format!("  up to {:>8} {count:>12} {bar}", time(low * ratio.powi(row))).trim_end());
    }
}

fn timeline(report: &Report) {
    for interval in &report.timeline {
        let rate = format!(
            "{:>12.0} per second {:>12.3} MB/s",
            interval.iops,
            interval.bytes_per_second / 1e6
        );
        let heat = interval.celsius.map(|celsius| format!(", {celsius} °C")).unwrap_or_default();
        let throttling = interval.throttle_count.zip(interval.throttle_seconds);
        let throttling = throttling
            .map(|(count, seconds)| format!(", throttled {count} times for {seconds} s in all"));
        say(format_args!(
            "  to {:>8.1} s {rate}{heat}{}",
            interval.seconds,
            throttling.unwrap_or_default()
        ));
    }
}

/// Each warning of these reports, once.
pub fn warnings(reports: &[Report]) {
    let mut seen = BTreeSet::new();
    for warning in
        reports.iter().flat_map(|report| &report.warnings).filter(|warning| seen.insert(*warning))
    {
        say(format_args!("warning: {warning}"));
    }
}

fn measured_on(report: &Report) {
    let drive = report
        .model
        .iter()
        .chain([&report.drive])
        .chain(report.engine.iter().filter(|_| report.drive == "file"));
    let drive = drive.map(String::as_str).collect::<Vec<_>>().join(", ");
    let drive = if drive == report.ctrl { drive } else { format!("{} ({drive})", report.ctrl) };
    let machine = report.machine.gpu.iter().chain(&report.machine.cpu).map(String::as_str);
    line("Measured on", [&*drive].into_iter().chain(machine).collect::<Vec<_>>().join("; "));
}

/// The link's ceiling, and how near the fastest of these results came.
pub(super) fn ceiling(reports: &[Report]) -> Option<String> {
    let ceiling = reports[0].pcie_bytes_per_second? as f64;
    let best = reports.iter().map(|report| report.bytes_per_second).fold(0.0, f64::max);
    let (which, share) = (if reports.len() > 1 { "the best" } else { "this" }, best / ceiling);
    Some(format!("{:.3} MB/s each way, of which {which} is {:.0}%", ceiling / 1e6, 100.0 * share))
}

/// What both benchmarks say of a result.
pub fn details(report: &Report) {
    measured_on(report);
    line("Same job with fio", &report.fio);
    line("Verified", if report.verified { "yes" } else { "no" });
    let rates = format!("{:.0} per second, {:.3} MB/s", report.iops, report.bytes_per_second / 1e6);
    line("Commands", format!("{} ({rates})", report.commands));
    for member in &report.members {
        line(
            &format!("  {}", member.ctrl),
            format!("{} ({:.0} per second)", member.commands, member.iops),
        );
    }
    if report.timeline.len() > 1 {
        timeline(report);
    }
    if report.ordering_commands > 0 {
        line("Ordering reads", report.ordering_commands);
    }
    if let Some(ceiling) = ceiling(slice::from_ref(report)) {
        line("PCIe ceiling", ceiling);
    }
    if let Some(latency) = report.latency_ns {
        let parts = [
            ("p50", latency.p50),
            ("p99", latency.p99),
            ("p99.9", latency.p999),
            ("p99.99", latency.p9999),
            ("max", latency.max),
        ];
        line("Latency", parts.map(|(name, ns)| format!("{name} {}", time(ns as f64))).join(", "));
        histogram(&report.latencies);
    }
}

/// The heads of [`row`].
pub(super) const HEADS: [&str; 8] =
    ["run", "commands/s", "MB/s", "p50", "p99", "p99.9", "p99.99", "max"];

/// A result as the cells of a table.
pub(super) fn row(report: &Report) -> Vec<String> {
    let latency = report
        .latency_ns
        .map(|of| [of.p50, of.p99, of.p999, of.p9999, of.max].map(|ns| time(ns as f64)));
    let rates = [
        report.label(),
        format!("{:.0}", report.iops),
        format!("{:.1}", report.bytes_per_second / 1e6),
    ];
    rates.into_iter().chain(latency.unwrap_or_default()).collect()
}

pub(super) fn sweep_table(reports: &[Report]) {
    say("The same jobs with fio:");
    reports.iter().for_each(|report| line(&format!("  {}", report.label()), &report.fio));
    warnings(reports);
    measured_on(&reports[0]);
    line("Verified", if reports[0].verified { "yes" } else { "no" });
    if let Some(ceiling) = ceiling(reports) {
        line("PCIe ceiling", ceiling);
    }
    for cells in [HEADS.map(String::from).into()].into_iter().chain(reports.iter().map(row)) {
        let cells: Vec<String> = cells;
        let rest: String = cells[1..].iter().map(|cell| format!("{cell:>11}")).collect();
        say(format_args!("{:<20}{rest}", cells[0]));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_have_three_digits() {
        let shown = [0.0, 999.0, 1234.0, 80_049.0, 999_600.0, 5e6, 2.5e11].map(super::time);
        assert_eq!(shown, ["0 ns", "999 ns", "1.23 µs", "80.0 µs", "1.00 ms", "5.00 ms", "250 s"]);
    }
}
