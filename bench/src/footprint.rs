//! What a new process pays, in time and memory, to read a file from the GPU.

use std::{
    env, fs,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use nvm_gpu::{Error, Result, error, internals::cuda::Device};
use serde::{Deserialize, Serialize};

use crate::load::{Bench, Shape};

#[derive(Serialize, Deserialize)]
pub struct Footprint {
    pub cuda_seconds: f64,
    pub start_seconds: f64,
    pub host_bytes: f64,
    pub gpu_bytes: f64,
}

/// Resident memory other than files' pages.
fn host_bytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")
        .map_err(|cause| Error::os("cannot read /proc/self/status", cause))?;
    let sizes = status.lines().filter_map(|line| {
        let size = line.strip_prefix("RssAnon:").or(line.strip_prefix("RssShmem:"))?;
        size.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    Ok(sizes.sum::<f64>() * 1024.0)
}

/// Measures this process, which must not have used CUDA yet.
pub fn of_self(
    open: impl FnOnce() -> Result<Arc<dyn Device>>,
    ctrl: &str,
    duration: Duration,
) -> Result<Footprint> {
    let start = Instant::now();
    let bench = Bench { device: open()?, duration: Duration::ZERO };
    let (free, cuda_seconds) = (bench.device.free_memory()?, start.elapsed().as_secs_f64());
    let mut load = bench.open(&Shape::reader(ctrl, None, 16384, 4096), &[])?;
    load.run()?;
    let start_seconds = start.elapsed().as_secs_f64() - cuda_seconds;
    load.params.duration_ns = duration.as_nanos() as u32;
    load.run()?;
    let gpu_bytes = free.saturating_sub(bench.device.free_memory()?) as f64;
    Ok(Footprint { cuda_seconds, start_seconds, host_bytes: host_bytes()?, gpu_bytes })
}

/// Runs this program again, to call [`of_self`].
pub fn of_child(bench: &Bench, ctrl: &str) -> Result<Footprint> {
    let gpu = bench.device.info().index.map_or("cpu".into(), |index| index.to_string());
    let duration = format!("--duration={}us", bench.duration.as_micros());
    let output = env::current_exe()
        .and_then(|program| {
            Command::new(program).args(["footprint", "--gpu", &gpu, &duration, ctrl]).output()
        })
        .map_err(|cause| Error::os("cannot start a child process", cause))?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        error!(Os, "a child process failed: {}", String::from_utf8_lossy(&output.stderr).trim())
    })
}
