//! The page's plots, as SVG. Every word in them is ours.

use std::ops::Range;

use plotters::prelude::*;

use super::{Report, Rw};

/// A legend has room for this many lines.
const MOST_CURVES: usize = 14;

struct Series {
    name: String,
    colour: RGBColor,
    points: Vec<(f64, f64)>,
}

/// Three of Okabe and Ito's colours, which differ for every kind of colour vision.
fn colour(rw: Rw) -> RGBColor {
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)][rw as usize]
}

/// A sweep's values have an order, so their colours run from light to dark.
fn shade(index: usize, count: usize) -> RGBColor {
    const STOPS: [[f64; 3]; 4] =
        [[240.0, 180.0, 0.0], [50.0, 175.0, 110.0], [40.0, 110.0, 180.0], [68.0, 1.0, 84.0]];
    let place = 3.0 * index as f64 / (count.max(2) - 1) as f64;
    let stop = (place as usize).min(2);
    let (from, to, way) = (STOPS[stop], STOPS[stop + 1], place - stop as f64);
    let [red, green, blue] =
        [0, 1, 2].map(|part| (from[part] + way * (to[part] - from[part])) as u8);
    RGBColor(red, green, blue)
}

/// The reports of each kind that there is, in the order of the run.
fn phases(reports: &[Report]) -> impl Iterator<Item = Vec<&Report>> {
    let of = |rw| reports.iter().filter(|report| report.workload.rw == rw).collect::<Vec<_>>();
    [Rw::Write, Rw::Read, Rw::Mixed].map(of).into_iter().filter(|phase| !phase.is_empty())
}

struct Axis<'a> {
    title: &'a str,
    range: Range<f64>,
    /// The most ticks. They fall on round values.
    ticks: usize,
    label: &'a dyn Fn(&f64) -> String,
}

fn draw(
    series: &[Series],
    x: Axis<'_>,
    y: Axis<'_>,
    marks: bool,
) -> Result<String, Box<dyn std::error::Error>> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (900, 400)).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(15).margin_right(210).x_label_area_size(50).y_label_area_size(90);
        let mut chart = builder.build_cartesian_2d(x.range, y.range)?;
        (chart.configure_mesh().max_light_lines(0).bold_line_style(BLACK.mix(0.1)))
            .label_style(("sans-serif", 17))
            .x_desc(x.title)
            .x_labels(x.ticks)
            .x_label_formatter(x.label)
            .y_desc(y.title)
            .y_labels(y.ticks)
            .y_label_formatter(y.label)
            .draw()?;
        for (index, one) in series.iter().enumerate() {
            let style = one.colour.stroke_width(2);
            chart.draw_series(
                LineSeries::new(one.points.iter().copied(), style.filled())
                    .point_size(3 * u32::from(marks)),
            )?;
            let top = 25 + 22 * index as i32;
            area.draw(&PathElement::new([(705, top), (730, top)], style))?;
            area.draw(&Text::new(&*one.name, (738, top - 7), ("sans-serif", 17)))?;
        }
        area.present()?;
    }
    Ok(svg)
}

fn plot(series: &[Series], x: Axis<'_>, y: Axis<'_>, marks: bool) -> String {
    draw(series, x, y, marks).expect("drawing into a string cannot fail")
}

fn extent(series: &[Series], of: fn(&(f64, f64)) -> f64) -> (f64, f64) {
    let values = series.iter().flat_map(|one| &one.points).map(of);
    values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
}

/// A round time, without the zeros that a measured one has.
fn time(nanoseconds: f64) -> String {
    let text = super::terminal::time(nanoseconds);
    if nanoseconds == 0.0 { "0".into() } else { text.replace(".00 ", " ").replace(".0 ", " ") }
}

/// It ends where the commands run out: a thousand say nothing of p99.99.
fn latency_curve(report: &Report, colour: RGBColor) -> Series {
    let most_nines = (report.latencies.histogram.len() as f64).log10().clamp(0.25, 4.0);
    let point = |step: u32| {
        let nines = most_nines * f64::from(step) / 100.0;
        let latency = report.latencies.at((1e6 * (1.0 - 0.1f64.powf(nines))).round() as u64);
        (nines, (latency.max(1) as f64).log10())
    };
    Series { name: report.label(), colour, points: (0..=100).map(point).collect() }
}

/// Latency over percentile. A sweep has a plot for each phase, and more if it is long.
pub fn latency(reports: &[Report]) -> Option<String> {
    reports[0].latency_ns?;
    if reports[0].point.is_none() {
        let curve = |report: &Report| latency_curve(report, colour(report.workload.rw));
        return Some(latency_plot(&reports.iter().map(curve).collect::<Vec<_>>()));
    }
    let mut plots = String::new();
    for phase in phases(reports) {
        for part in phase.chunks(phase.len().div_ceil(phase.len().div_ceil(MOST_CURVES))) {
            let curve = |index| latency_curve(part[index], shade(index, part.len()));
            plots += &latency_plot(&(0..part.len()).map(curve).collect::<Vec<_>>());
        }
    }
    Some(plots)
}

/// Each step to the right is another nine, and each step up ten times.
fn latency_plot(series: &[Series]) -> String {
    let (low, high) = extent(series, |point| point.1);
    let decades = low.floor()..high.floor() + 1.0;
    let percent =
        |nines: &f64| ["0%", "90%", "99%", "99.9%", "99.99%"][nines.round() as usize].to_owned();
    let x = Axis { title: "percentile", range: 0.0..4.0, ticks: 5, label: &percent };
    let ticks = (decades.end - decades.start) as usize + 1;
    let y = Axis { title: "latency", range: decades, ticks, label: &|log| time(10f64.powf(*log)) };
    plot(series, x, y, false)
}

fn count(value: &f64) -> String {
    let (scale, unit) = [(1e9, " G"), (1e6, " M"), (1e3, " k")]
        .into_iter()
        .find(|unit| *value >= unit.0)
        .unwrap_or((1.0, ""));
    format!("{}{unit}", (value / scale * 1e3).round() / 1e3)
}

/// A rate over a sweep's values, or else over time. `rate` chooses from commands and bytes a second.
pub fn throughput(reports: &[Report], title: &str, rate: fn(f64, f64) -> f64) -> String {
    let y = |series: &[Series]| Axis {
        title,
        range: 0.0..1.1 * extent(series, |point| point.1).1.max(1.0),
        ticks: 7,
        label: &count,
    };
    let Some(first) = reports[0].point else {
        let steps = |report: &Report| {
            let starts =
                [0.0].into_iter().chain(report.timeline.iter().map(|interval| interval.seconds));
            let points = starts.zip(&report.timeline).flat_map(|(start, interval)| {
                [start, interval.seconds]
                    .map(|time| (time, rate(interval.iops, interval.bytes_per_second)))
            });
            Series {
                name: report.label(),
                colour: colour(report.workload.rw),
                points: points.collect(),
            }
        };
        let series: Vec<_> = reports.iter().map(steps).collect();
        let range = 0.0..extent(&series, |point| point.0).1.max(1e-6);
        let x = Axis { title: "time", range, ticks: 8, label: &|seconds| time(seconds * 1e9) };
        return plot(&series, x, y(&series), false);
    };
    let curve = |phase: Vec<&Report>| {
        let rates = phase.iter().map(|report| rate(report.iops, report.bytes_per_second));
        let (rw, points) = (phase[0].workload.rw, (0..).map(f64::from).zip(rates).collect());
        Series { name: rw.to_string(), colour: colour(rw), points }
    };
    let series: Vec<_> = phases(reports).map(curve).collect();
    let values: Vec<_> =
        phases(reports).take(1).flatten().filter_map(|report| report.point).collect();
    let label = |index: &f64| {
        values.get(index.round() as usize).map_or(String::new(), |point| point.short_value())
    };
    let (title, range) = (first.axis.to_string(), -0.2..values.len() as f64 - 0.8);
    plot(
        &series,
        Axis { title: &title, range, ticks: values.len().min(12), label: &label },
        y(&series),
        true,
    )
}
