//! What both benchmarks do around a run: sweeping, and writing the results out.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use clap::Args;
use nvm_gpu::{Error, Result};
use serde_json::{Value, json};

use super::{Point, Report, Rw, SCHEMA, files, html, sweep::Sweep, terminal};
use crate::{
    output::{self, Output},
    process, stderr,
};

#[derive(Args, Clone)]
#[command(next_help_heading = "Results")]
pub struct ResultFlags {
    /// Run once for each size, depth, queues or threads: depth=1,4,32, or size=512..64K to double
    #[arg(long, value_name = "WHAT[=VALUES]", value_parser = Sweep::parse, conflicts_with_all = ["output", "stats"])]
    pub sweep: Option<Sweep>,

    /// Print the result as one JSON object on stdout
    #[arg(long)]
    pub json: bool,

    /// Write a row for each result
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,

    /// Write the latencies as an HdrHistogram log
    #[arg(long, value_name = "PATH")]
    hdr: Option<PathBuf>,

    /// Write one web page with plots and the machine's description
    #[arg(long, value_name = "PATH")]
    report: Option<PathBuf>,
}

/// Writes a result out in one of its forms.
type Form<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;
/// Prints the lines for a reader.
type Summary = Box<dyn FnOnce(&[Report])>;

/// The table of `--stats`.
pub struct Rows {
    /// Without one they go to stdout, or to stderr if the JSON object does.
    pub file: Option<Output>,
    pub write: Form<'static>,
}

/// A run that has succeeded, and shown no rate yet.
pub struct Finished {
    /// One for each of its phases.
    pub reports: Vec<Report>,
    pub rows: Option<Rows>,
    pub summary: Summary,
}

fn print(object: &Value) -> Result<()> {
    writeln!(io::stdout(), "{}", stderr::printable(format_args!("{object:#}")))
        .map_err(|cause| Error::os("cannot print the result", cause))
}

/// The value of the `error` key, in every tool.
pub fn error_json(error: &Error) -> Value {
    json!({ "message": error.message(), "help": error.help() })
}

/// A run that wrote and then read is its reads, with the writes inside.
fn to_json(reports: &[Report]) -> Value {
    let (last, earlier) = reports.split_last().expect("a run has a result");
    let mut object = json!(last);
    if let Some(write) = earlier.iter().find(|report| report.workload.rw == Rw::Write) {
        object["write"] = json!(write);
    }
    object
}

/// Runs a benchmark, once or for each point of a sweep. `run` counts the requests that fail. No output may
/// be one of `inputs`.
pub fn benchmark(
    tool: &str,
    flags: &ResultFlags,
    inputs: &[PathBuf],
    prints_rows: bool,
    mut run: impl FnMut(Option<Point>, &mut u64) -> Result<Finished>,
) -> Result<()> {
    let mut errors = 0;
    if flags.json || prints_rows {
        output::reserve_stdout();
    }
    let result = run_all(tool, flags, inputs, |point| run(point, &mut errors));
    result.map_err(process::explain).inspect_err(|error| {
        let (errors, error) = (errors.max(1), error_json(error));
        let object =
            json!({ "schema": SCHEMA, "errors": errors, "verified": false, "error": error });
        // The message on stderr follows in any case.
        let _ = flags.json.then(|| print(&object));
    })
}

fn sweep(
    points: &[Point],
    mut run: impl FnMut(Option<Point>) -> Result<Finished>,
) -> Result<(Value, Finished)> {
    let (mut reports, mut runs) = (Vec::new(), Vec::new());
    for (number, &point) in (1..).zip(points) {
        stderr::say(format_args!("Run {number} of {}: {point}", points.len()));
        let ran = stderr::quietly(|| run(Some(point))).map_err(|error| error.context(point))?;
        runs.push(to_json(&ran.reports));
        reports.extend(ran.reports.into_iter().map(|it| Report { point: Some(point), ..it }));
    }
    let object = json!({ "schema": SCHEMA, "sweep": points[0].axis.to_string(), "runs": runs });
    Ok((object, Finished { reports, rows: None, summary: Box::new(terminal::sweep_table) }))
}

/// No file gets its name until all are written, and streams, which show a rate at once, come last.
fn save(outputs: Vec<(Output, Form<'_>)>) -> Result<()> {
    let (streams, files) = outputs.into_iter().partition(|(output, _)| output.is_stream());
    for group in [files, streams] as [Vec<_>; 2] {
        let write =
            |(mut output, form): (Output, Form<'_>)| output.write_with(form).map(|()| output);
        let written = group.into_iter().map(write).collect::<Result<Vec<_>>>()?;
        written.into_iter().try_for_each(Output::finish)?;
    }
    Ok(())
}

/// A rate is printed only once nothing else can fail.
fn run_all(
    tool: &str,
    flags: &ResultFlags,
    inputs: &[PathBuf],
    mut run: impl FnMut(Option<Point>) -> Result<Finished>,
) -> Result<()> {
    process::catch_signals()?;
    // Before the run, so that a path that cannot be written costs no time.
    let create = |path: &Option<PathBuf>| {
        path.as_deref().map(|path| Output::create(path, inputs)).transpose()
    };
    let outputs = [create(&flags.csv)?, create(&flags.hdr)?, create(&flags.report)?];
    let (object, Finished { reports, rows, summary }) = match &flags.sweep {
        None => run(None).map(|finished| (to_json(&finished.reports), finished))?,
        Some(Sweep(points)) => sweep(points, run)?,
    };

    let forms: [Form<'_>; 3] = [
        Box::new(|to| to.write_all(&files::csv(&reports))),
        Box::new(|to| to.write_all(&files::hdr_log(tool, &reports))),
        Box::new(|to| to.write_all(html::page(tool, &reports).as_bytes())),
    ];
    let outputs = outputs.into_iter().zip(forms);
    let mut outputs = Vec::from_iter(outputs.filter_map(|(output, form)| Some((output?, form))));
    let mut printed_rows = None;
    match rows {
        Some(Rows { file: Some(file), write }) => outputs.push((file, write)),
        rows => printed_rows = rows.map(|rows| rows.write),
    }
    save(outputs)?;
    if flags.json {
        print(&object)?;
        // As with any message, a closed stderr is no failure.
        let _ = printed_rows.map(|write| write(&mut io::stderr()));
    } else if let Some(write) = printed_rows {
        write(&mut io::stdout())
            .map_err(|cause| Error::os("cannot print the --stats table", cause))?;
    }
    summary(&reports);
    Ok(())
}
