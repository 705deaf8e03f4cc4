//! A benchmark's result, and every form that it is given in. The JSON keys and CSV columns are an
//! interface.

mod caveats;
mod files;
mod fio;
mod html;
mod latency;
mod plots;
mod run;
mod sweep;
mod terminal;
mod timeline;
mod traffic;

use std::{collections::BTreeSet, fmt, time::Duration};

use clap::ValueEnum;
use nvm_gpu::internals::{cuda::DeviceInfo, system, volume::Volume};
use nvm_gpu_sim::emu_gpu;
use serde::Serialize;

use crate::machine::topology;

pub use self::{
    fio::{Amount, FioJob, Flushes},
    latency::{Latencies, Latency},
    run::{Finished, ResultFlags, Rows, benchmark, error_json},
    sweep::{Axis, Point, Sweep},
    terminal::{details, line, warnings},
    timeline::Timeline,
    traffic::Traffic,
};

pub const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Rw {
    Read,
    Write,
    Mixed,
}

impl fmt::Display for Rw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Mixed => "mixed",
        })
    }
}

/// What was run. Where queues differ, `io_size` and `depth` are the largest.
#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub rw: Rw,
    pub random: bool,
    pub threads: u32,
    pub inflight: u32,
    pub io_size: u64,
    pub queues: Option<u32>,
    pub depth: Option<u32>,
}

#[derive(Serialize)]
pub struct Machine {
    /// None for the CPU simulator, and where no GPU took part.
    gpu: Option<String>,
    cpu: Option<String>,
    cpus: usize,
    kernel: Option<String>,
}

/// What one drive of a stripe did.
#[derive(Serialize)]
pub struct Member {
    ctrl: String,
    commands: u64,
    iops: f64,
}

/// What a timed run counted.
#[derive(Default)]
pub struct Measured {
    pub commands: u64,
    pub ordering_commands: u64,
    pub bytes: u64,
    pub elapsed: Duration,
    pub latencies: Latencies,
    pub timeline: Timeline,
    pub member_commands: Vec<u64>,
}

impl Measured {
    /// Adds to the commands that each member has completed.
    pub fn count_members(&mut self, commands: &[u64]) {
        self.member_commands.resize(commands.len(), 0);
        self.member_commands.iter_mut().zip(commands).for_each(|(sum, more)| *sum += more);
    }
}

/// A run that succeeded.
#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub ctrl: String,
    model: Option<String>,
    pub drive: String,
    pub initiator: &'static str,
    pub path: Option<String>,
    pub doorbell: Option<String>,
    pub queue_scope: Option<String>,
    pub engine: Option<String>,
    pub warnings: Vec<String>,
    pub commands: u64,
    pub ordering_commands: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pcie_bytes_per_second: Option<u64>,
    /// Only a stripe has any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    members: Vec<Member>,
    errors: u64,
    pub verified: bool,
    latency_ns: Option<Latency>,
    timeline: Vec<timeline::Interval>,
    pub fio: String,
    pub workload: Workload,
    machine: Machine,
    #[serde(skip)]
    latencies: Latencies,
    #[serde(skip)]
    throttled: bool,
    /// Whether any data went through the page cache.
    #[serde(skip)]
    pub is_buffered: bool,
    /// Its place in a sweep.
    #[serde(skip)]
    point: Option<Point>,
}

/// Each of `words` once, in order, joined by `+`.
fn distinct(words: impl Iterator<Item = String>) -> Option<String> {
    let mut seen = BTreeSet::new();
    words.filter(|word| seen.insert(word.clone())).reduce(|all, word| all + "+" + &word)
}

impl Report {
    /// A report that the CPU initiated, unverified, with nothing said of the drive yet.
    pub fn new(measured: Measured, workload: Workload, device: Option<&DeviceInfo>) -> Self {
        let Measured {
            commands,
            ordering_commands,
            bytes,
            elapsed,
            latencies,
            timeline,
            member_commands,
        } = measured;
        let seconds = elapsed.as_secs_f64().max(1e-9);
        let simulated = "the CPU simulator ran on CPU threads; its rate says nothing about a GPU";
        Self {
            schema: SCHEMA,
            ctrl: String::new(),
            model: None,
            drive: String::new(),
            initiator: "cpu",
            path: None,
            doorbell: None,
            queue_scope: None,
            engine: None,
            warnings: device
                .filter(|device| device.is_simulator())
                .map(|_| simulated.into())
                .into_iter()
                .collect(),
            commands,
            ordering_commands,
            bytes,
            seconds,
            iops: commands as f64 / seconds,
            bytes_per_second: bytes as f64 / seconds,
            pcie_bytes_per_second: None,
            members: member_commands
                .into_iter()
                .map(|commands| Member {
                    ctrl: String::new(),
                    commands,
                    iops: commands as f64 / seconds,
                })
                .collect(),
            errors: 0,
            verified: false,
            latency_ns: latencies.percentiles(),
            timeline: timeline.intervals(elapsed, commands, bytes),
            fio: String::new(),
            workload,
            machine: Machine {
                gpu: device
                    .filter(|device| !device.is_simulator())
                    .map(|device| device.name.clone()),
                cpu: system::cpu_model(),
                cpus: system::available_cpus(),
                kernel: system::kernel_release(),
            },
            latencies,
            throttled: timeline.throttled(),
            is_buffered: false,
            point: None,
        }
    }

    /// Says what it was measured on. The engine is what has moved data up to now.
    #[must_use]
    pub fn on(mut self, drive: &Volume) -> Self {
        let transport = drive.members()[0].transport();
        if transport.engine().as_deref() == Some(emu_gpu::HEADS_ONLY) {
            self.count_heads_only();
        }
        self.members.retain(|_| drive.striping().is_some());
        for (member, drive) in self.members.iter_mut().zip(drive.members()) {
            member.ctrl = drive.namespace.name().into();
        }
        let models = drive.controllers().map(|one| one.data().model.clone());
        let engines = drive.controllers().filter_map(|one| one.transport().engine());
        let engines =
            engines.flat_map(|used| used.split('+').map(String::from).collect::<Vec<_>>());
        let links = drive.controllers().map(|one| one.transport().pci_address());
        Self {
            ctrl: drive.name().into(),
            model: transport.pci_address().and_then(|_| distinct(models)),
            drive: transport.kind().to_string(),
            engine: distinct(engines),
            pcie_bytes_per_second: links
                .map(|address| address.and_then(topology::link_ceiling))
                .sum(),
            ..self
        }
    }

    fn count_heads_only(&mut self) {
        let head = emu_gpu::HEAD_BYTES;
        (self.bytes, self.bytes_per_second) = (self.commands * head, self.iops * head as f64);
        for interval in &mut self.timeline {
            interval.bytes_per_second = interval.iops * head as f64;
        }
        self.warnings.push(format!("data=head: each command moved {head} bytes, not its blocks"));
    }

    /// What tells it from the other results of a run: `read`, or `depth=8/write`.
    fn label(&self) -> String {
        self.point
            .map_or(self.workload.rw.to_string(), |point| format!("{point}/{}", self.workload.rw))
    }
}
