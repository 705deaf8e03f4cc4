//! The page's plots, as SVG. Every word in them is ours.

use std::ops::Range;

use plotters::prelude::*;

use super::{Report, Rw};

/// Okabe and Ito's colours, which differ for every kind of colour vision.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

struct Series {
    name: String,
    points: Vec<(f64, f64)>,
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
            // After each round of the colours, lines get thicker.
            let style =
                COLOURS[index % COLOURS.len()].stroke_width(2 + 2 * (index / COLOURS.len()) as u32);
            chart.draw_series(
                LineSeries::new(one.points.iter().copied(), style.filled())
                    .point_size(3 * u32::from(marks)),
            )?;
            let top = 25 + (360 / series.len()).min(22) as i32 * index as i32;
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

/// Latency over percentile: each step to the right is another nine, and each step up ten times.
pub fn latency(reports: &[Report]) -> Option<String> {
    let curve = |report: &Report| {
        let point = |step: u32| {
            let nines = f64::from(step) / 25.0;
            let latency = report.latencies.at((1e6 * (1.0 - 0.1f64.powf(nines))).round() as u64);
            (nines, (latency.max(1) as f64).log10())
        };
        Series { name: report.label(), points: (0..=100).map(point).collect() }
    };
    let series: Vec<_> =
        reports.iter().filter(|report| report.latency_ns.is_some()).map(curve).collect();
    series.first()?;
    let (low, high) = extent(&series, |point| point.1);
    let decades = low.floor()..high.floor() + 1.0;
    let percent =
        |nines: &f64| ["0%", "90%", "99%", "99.9%", "99.99%"][nines.round() as usize].to_owned();
    let x = Axis { title: "percentile", range: 0.0..4.0, ticks: 5, label: &percent };
    let ticks = (decades.end - decades.start) as usize + 1;
    let y = Axis { title: "latency", range: decades, ticks, label: &|log| time(10f64.powf(*log)) };
    Some(plot(&series, x, y, false))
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
            Series { name: report.label(), points: points.collect() }
        };
        let series: Vec<_> = reports.iter().map(steps).collect();
        let range = 0.0..extent(&series, |point| point.0).1.max(1e-6);
        let x = Axis { title: "time", range, ticks: 8, label: &|seconds| time(seconds * 1e9) };
        return plot(&series, x, y(&series), false);
    };
    let phase = |rw: Rw| reports.iter().filter(move |report| report.workload.rw == rw);
    let curve = |rw: Rw| {
        let points = (0..)
            .zip(phase(rw))
            .map(|(index, report)| (f64::from(index), rate(report.iops, report.bytes_per_second)));
        Series { name: rw.to_string(), points: points.collect() }
    };
    let series: Vec<_> = [Rw::Read, Rw::Write, Rw::Mixed]
        .map(curve)
        .into_iter()
        .filter(|one| !one.points.is_empty())
        .collect();
    let values: Vec<_> = phase(reports[0].workload.rw).filter_map(|report| report.point).collect();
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
