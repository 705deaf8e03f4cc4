//! Checked reads by a GPU at one depth: what `--soak` is made of.

use std::{sync::Arc, time::Duration};

use nvm_gpu::{
    Result,
    internals::{
        cuda::{Device, DeviceMemory, Grid, Kernel, Program},
        dma::Length,
        queue::{Buffer, GpuQueues},
        volume::{HostIo, Volume},
    },
    program,
};

use super::sys::{doctor_soak_counts, doctor_soak_params};
use crate::report::{Latencies, Latency};

/// The kernel that reads and checks.
pub const SOAK: Program = program!(nvm_doctor_soak, "", "soak.cu", ["soak.h"]);

const EXTENT_BYTES: u64 = 128 << 10;
const EXTENTS: u64 = 256;
/// The latencies that one launch keeps.
const LATENCIES: u64 = 16384;
/// A GPU with a display ends a kernel that runs for seconds.
const LONGEST_LAUNCH: Duration = Duration::from_millis(500);

/// Extents from all over a drive as the CPU read them, in GPU memory.
pub struct Sample {
    memory: DeviceMemory,
    extents: u64,
    /// A power of two.
    pub extent_bytes: u64,
    stride: u64,
    /// Whether it is all zeros, which a drive may answer without reading its media.
    pub is_blank: bool,
}

impl Sample {
    pub fn read(drive: &Volume, gpu: &Arc<dyn Device>, timeout: Duration) -> Result<Self> {
        let extent_bytes = EXTENT_BYTES.min(1 << drive.bytes().ilog2()).max(drive.block_bytes());
        let extents = EXTENTS.min(drive.bytes() / extent_bytes).max(1);
        let stride = drive.bytes() / extent_bytes / extents * extent_bytes;
        let (mut cpu, mut bytes) =
            (HostIo::new(drive, timeout)?, vec![0; (extents * extent_bytes) as usize]);
        cpu.poison = true;
        for (index, extent) in (0..).zip(bytes.chunks_mut(extent_bytes as usize)) {
            let length = extent_bytes.min(drive.bytes()) as usize;
            cpu.read(index * stride, &mut extent[..length])?;
        }
        let (memory, is_blank) =
            (DeviceMemory::with(gpu, &bytes[..])?, bytes.iter().all(|&byte| byte == 0));
        Ok(Self { memory, extents, extent_bytes, stride, is_blank })
    }
}

/// What reads of one size did at one depth.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Point {
    pub io_size: u64,
    pub depth: u32,
    pub reads: u64,
    pub late: u64,
    pub wrong: u64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub latency_ns: Option<Latency>,
}

/// Queues that read a sample in requests of one size.
pub struct Load<'a> {
    pub queues: GpuQueues,
    kernel: Kernel<doctor_soak_params>,
    buffer: Buffer,
    sample: &'a Sample,
    io_size: u64,
}

impl<'a> Load<'a> {
    pub fn new(queues: GpuQueues, sample: &'a Sample, io_size: u64, depth: u32) -> Result<Self> {
        let kernel = Kernel::load(&**queues.device(), &SOAK, &[])?;
        let slots = Length(u64::from(depth) * (io_size + queues.volume().block_bytes()));
        Ok(Self { buffer: queues.buffer(slots)?, queues, kernel, sample, io_size })
    }

    /// Keeps `depth` reads in flight for `duration`, and calls `tick` now and then.
    pub fn run(&mut self, depth: u32, duration: Duration, tick: impl Fn()) -> Result<Point> {
        let (device, sample) = (self.queues.device().clone(), self.sample);
        let counts = DeviceMemory::with(&device, &[doctor_soak_counts::default()])?;
        let kept = DeviceMemory::new(&device, Length(8 * LATENCIES))?;
        let mut params = doctor_soak_params {
            drive: self.queues.descriptor(),
            buffer: self.buffer.descriptor(),
            sample: sample.memory.address(),
            extents: sample.extents,
            extent_bytes: sample.extent_bytes,
            extent_stride: sample.stride,
            request_bytes: self.io_size,
            counts: counts.address(),
            latencies: kept.address(),
            kept: LATENCIES / u64::from(depth),
            warps: depth.into(),
            duration_ns: 0,
            seed: u64::from(depth) << 32,
        };
        let (mut elapsed, mut latencies) = (Duration::ZERO, Latencies::default());
        while elapsed.is_zero() || elapsed < duration {
            params.duration_ns = (duration - elapsed).min(LONGEST_LAUNCH).as_nanos() as u64;
            params.seed += 1;
            kept.fill(0, 8 * LATENCIES, 0)?;
            // SAFETY: this is the kernel's structure, and all that it names outlives the launch.
            let ran = unsafe { self.queues.run(&self.kernel, Grid::covering(32 * depth), &params) };
            elapsed += ran?.elapsed;
            for latency in
                kept.to_vec::<u64>(0, LATENCIES as usize)?.into_iter().filter(|&it| it > 0)
            {
                latencies.record(latency, 1);
            }
            tick();
        }
        let doctor_soak_counts { reads, late, wrong } = counts.to_vec(0, 1)?[0];
        let (io_size, iops) = (self.io_size, reads as f64 / elapsed.as_secs_f64());
        let (bytes_per_second, latency_ns) = (iops * io_size as f64, latencies.percentiles());
        Ok(Point { io_size, depth, reads, late, wrong, iops, bytes_per_second, latency_ns })
    }
}
