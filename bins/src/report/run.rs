//! What both benchmarks do around a run: sweeping, and writing the results out.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use clap::Args;
use nvm_gpu::{Error, Result};
use serde_json::{Value, json};

use super::{Point, Report, Rw, SCHEMA, files, html, sweep::Sweep, terminal};
use crate::{output::Output, process};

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

fn print(object: &Value) -> Result<()> {
    writeln!(io::stdout(), "{object:#}")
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

/// Runs a benchmark, once or for each point of a sweep. `run` gives a report for each of its phases,
/// and counts the requests that fail. No output may be one of `inputs`.
pub fn benchmark(
    tool: &str,
    flags: &ResultFlags,
    inputs: &[PathBuf],
    mut run: impl FnMut(Option<Point>, &mut u64) -> Result<Vec<Report>>,
) -> Result<()> {
    let mut errors = 0;
    let result = run_all(tool, flags, inputs, |point| run(point, &mut errors));
    match result {
        Ok(object) if flags.json => print(&object),
        Err(error) if flags.json => {
            let cause = error_json(&error);
            // The message on stderr follows in any case.
            let _ = print(
                &json!({ "schema": SCHEMA, "errors": errors.max(1), "verified": false, "error": cause }),
            );
            Err(error)
        }
        result => result.map(drop),
    }
}

fn run_all(
    tool: &str,
    flags: &ResultFlags,
    inputs: &[PathBuf],
    mut run: impl FnMut(Option<Point>) -> Result<Vec<Report>>,
) -> Result<Value> {
    process::catch_signals()?;
    // Before the run, so that a path that cannot be written costs no time.
    let create = |path: &Option<PathBuf>| {
        path.as_deref().map(|path| Output::create(path, inputs)).transpose()
    };
    let outputs = [create(&flags.csv)?, create(&flags.hdr)?, create(&flags.report)?];

    let (object, reports) = match &flags.sweep {
        None => run(None).map(|reports| (to_json(&reports), reports))?,
        Some(Sweep(points)) => {
            let (mut reports, mut runs) = (Vec::new(), Vec::new());
            for (number, &point) in (1..).zip(points) {
                process::say(format_args!("Run {number} of {}: {point}", points.len()));
                let phases =
                    process::quietly(|| run(Some(point))).map_err(|error| error.context(point))?;
                runs.push(to_json(&phases));
                reports.extend(
                    phases.into_iter().map(|report| Report { point: Some(point), ..report }),
                );
            }
            terminal::sweep_table(&reports);
            (
                json!({ "schema": SCHEMA, "sweep": points[0].axis.to_string(), "runs": runs }),
                reports,
            )
        }
    };
    let forms: [&dyn Fn() -> Vec<u8>; 3] =
        [&|| files::csv(&reports), &|| files::hdr_log(tool, &reports), &|| {
            html::page(tool, &reports).into()
        }];
    for (output, form) in outputs.into_iter().zip(forms) {
        if let Some(mut output) = output {
            output.write(&form())?;
            output.finish()?;
        }
    }
    Ok(object)
}
