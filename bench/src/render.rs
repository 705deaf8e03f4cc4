//! Results as Markdown tables and SVG plots, and their place in a page.

use std::{fs, path::Path};

use nvm_gpu::{Error, Result, error};
use plotters::prelude::*;

use crate::results::{Plot, Quantity, Results, Row, rounded};

pub fn table(rows: &[Row]) -> String {
    let on = |cores: Option<f64>| cores.map_or(String::new(), |it| format!(" on {it:.1} cores"));
    let lines = rows.iter().map(|row| {
        let baselines = row.baselines.iter().map(|baseline| {
            let (name, value, cores) = (&baseline.name, baseline.value, on(baseline.cores));
            format!("{name} {value}{cores} ({:.2} x)", row.ours.value() / value.value())
        });
        let baselines = baselines.collect::<Vec<_>>().join("; ");
        format!("| {} | **{}**{} | {baselines} |\n", row.what, row.ours, on(row.cores))
    });
    format!("| | Ours | Beside |\n|---|---|---|\n{}", lines.collect::<String>())
}

fn svg(plot: &Plot) -> std::result::Result<String, Box<dyn std::error::Error>> {
    const COLOURS: [RGBColor; 3] =
        [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];
    let points = || plot.lines.iter().flat_map(|(_, points)| points);
    let (left, right) = (points().map(|point| point.0).min(), points().map(|point| point.0).max());
    let (left, right) = left.zip(right).ok_or("it has no points")?;
    let top = points().map(|point| point.1 / 1e6).fold(0.0, f64::max);
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (640, 340)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(&plot.title, ("sans-serif", 18))
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(0..right.max(left + 1), 0.0..top * 1.1)?;
        chart
            .configure_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 14))
            .x_labels(8)
            .x_desc(&plot.x)
            .y_desc("million reads a second")
            .y_label_formatter(&|value| rounded(*value))
            .draw()?;
        for ((label, points), colour) in plot.lines.iter().zip(COLOURS) {
            let points = points.iter().map(|&(x, rate)| (x, rate / 1e6));
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style).point_size(3))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14)).draw()?;
    }
    Ok(text)
}

/// The plot's picture, and its points for those who cannot see it.
fn figure(plot: &Plot, folder: &str) -> String {
    let mut text = format!("![{}]({folder}/{}.svg)\n\n| {} |", plot.title, plot.name, plot.x);
    let xs = plot.lines.first().map_or(&[][..], |(_, points)| points);
    text.extend(xs.iter().map(|(x, _)| format!(" {x} |")));
    text += &format!("\n|{}\n", "---|".repeat(xs.len() + 1));
    for (label, points) in &plot.lines {
        let cells = points.iter().map(|&(_, rate)| format!(" {} |", Quantity::PerSecond(rate)));
        text += &format!("| {label} |{}\n", cells.collect::<String>());
    }
    text
}

/// Replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`.
fn replace(page: &mut String, name: &str, text: &str) -> Result<()> {
    let marker = format!("<!-- {name} -->\n");
    let start = page.find(&marker).map(|at| at + marker.len());
    let range = start.and_then(|start| Some(start..start + page[start..].find("<!-- end -->")?));
    let range = range.ok_or_else(|| error!(Invalid, "it has no part marked {}", marker.trim()))?;
    page.replace_range(range, &format!("\n{text}\n"));
    Ok(())
}

/// Rewrites the marked parts of `page`, and the plots in the folder of the same name.
pub fn into_page(results: &Results, path: &Path) -> Result<()> {
    let failed = |cause| Error::os(format!("cannot rewrite {}", path.display()), cause);
    let (mut page, folder) = (fs::read_to_string(path).map_err(failed)?, path.with_extension(""));
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let rows = [("queue", &results.queue), ("file", &results.file), ("array", &results.array)];
    let measured = rows.into_iter().filter(|(_, rows)| !rows.is_empty());
    let tables = measured.map(|(name, rows)| (name, table(rows)));
    let machine = [("machine", format!("{}\n", results.machine))];
    let figures = results.plots.iter().map(|plot| (&*plot.name, figure(plot, &name)));
    for (name, text) in machine.into_iter().chain(tables).chain(figures) {
        replace(&mut page, name, &text).map_err(|error| error.context(path.display()))?;
    }
    fs::create_dir_all(&folder).map_err(failed)?;
    for plot in &results.plots {
        let text = svg(plot).map_err(|why| error!(Invalid, "cannot draw {}: {why}", plot.name))?;
        fs::write(folder.join(format!("{}.svg", plot.name)), text).map_err(failed)?;
    }
    fs::write(path, page).map_err(failed)
}
