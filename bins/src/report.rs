//! A benchmark's result, as summary lines and as JSON. The keys are an interface.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use nvm_gpu::{Error, Result, gpu::DeviceInfo, system};
use serde::Serialize;
use serde_json::json;

use crate::process::say;

pub const SCHEMA: u32 = 1;

/// Prints a summary line, in libnvm's layout.
pub fn line(label: &str, value: impl Display) {
    say(format_args!("{label:<22}: {value}"));
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Latency {
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

#[derive(Serialize)]
pub struct Machine {
    /// None for the host build.
    gpu: Option<String>,
    cpu: Option<String>,
    cpus: usize,
    kernel: Option<String>,
}

impl Machine {
    pub fn describe(device: &DeviceInfo) -> Self {
        Self {
            gpu: (!device.is_host()).then(|| device.name.clone()),
            cpu: system::cpu_model(),
            cpus: system::available_cpus(),
            kernel: system::kernel_release(),
        }
    }
}

/// A run that succeeded.
#[derive(Serialize)]
pub struct Report<Workload> {
    pub drive: String,
    pub initiator: &'static str,
    pub path: Option<String>,
    pub doorbell: Option<String>,
    pub engine: Option<String>,
    pub warnings: Vec<String>,
    pub commands: u64,
    pub ordering_commands: u64,
    pub bytes: u64,
    #[serde(skip)]
    pub elapsed: Duration,
    pub verified: bool,
    pub latency_ns: Option<Latency>,
    pub workload: Workload,
    pub machine: Machine,
}

fn print(object: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(object).expect("a report is plain data");
    writeln!(io::stdout(), "{text}").map_err(|cause| Error::os("cannot print the result", cause))
}

impl<Workload: Serialize> Report<Workload> {
    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    pub fn print_json(&self) -> Result<()> {
        #[derive(Serialize)]
        struct Whole<'a, Workload> {
            schema: u32,
            seconds: f64,
            iops: f64,
            bytes_per_second: f64,
            errors: u64,
            #[serde(flatten)]
            report: &'a Report<Workload>,
        }
        print(&Whole {
            schema: SCHEMA,
            seconds: self.elapsed.as_secs_f64(),
            iops: self.per_second(self.commands),
            bytes_per_second: self.per_second(self.bytes),
            errors: 0,
            report: self,
        })
    }
}

/// The object of a run that failed. It has no rate.
pub fn print_json_failure(error: &Error, errors: u64) -> Result<()> {
    let error = json!({ "message": error.message(), "help": error.help() });
    print(&json!({ "schema": SCHEMA, "errors": errors.max(1), "verified": false, "error": error }))
}
