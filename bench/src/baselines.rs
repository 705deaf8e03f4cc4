//! The other ways to get a file's bytes: copies that the CPU starts, the zero-copy kernel, and fio.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
    slice,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use memmap2::MmapOptions;
use nvm_gpu::{
    Error, Result, error,
    internals::{
        cuda::{DeviceMemory, Grid, Kernel, PinnedMemory, Stream},
        dma::{HostMemory, Length},
        system,
    },
};

use crate::{
    cpu::Cost,
    kernels::{ZERO_COPY, sys::load_params},
    load::{Bench, median_cost},
};

/// Bytes a second from pinned memory to the GPU, which is all that the link carries.
pub fn pinned_copy(bench: &Bench) -> Result<f64> {
    let length = Length(if bench.is_simulator() { 1 << 20 } else { 256 << 20 });
    let (pinned, to) =
        (PinnedMemory::new(&*bench.device, length)?, DeviceMemory::new(&bench.device, length)?);
    // SAFETY: only this slice reaches the memory.
    let from = unsafe { slice::from_raw_parts(pinned.pointer(0, length.0), length.0 as usize) };
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < bench.duration {
        to.upload(0, from)?;
        bytes += length.0;
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}

/// Bytes a second when a kernel reads random chunks of the test pattern from the file's registered
/// mapping. Registering is not timed.
pub fn zero_copy(bench: &Bench, file: &File, chunk: u32) -> Result<Cost> {
    let (device, length) =
        (&bench.device, Length(if bench.is_simulator() { 16 << 10 } else { 256 << 20 }));
    let map = MmapOptions::new().populate().map_raw_read_only(file);
    let map = Arc::new(HostMemory::from_map(
        map.map_err(|cause| Error::os("cannot map the file", cause))?,
    ));
    let _pin = device.pin_in_place(&map, 0..map.bytes())?;
    let (to, wrong) = (DeviceMemory::new(device, length)?, DeviceMemory::small(device, Length(8))?);
    let kernel = Kernel::load(&**device, &ZERO_COPY, &[])?;
    let mut params = load_params {
        mapping: map.address(),
        wrong: wrong.address(),
        threads: (length.0 / 16) as u32,
        bytes: chunk,
        chunks: (map.bytes() / u64::from(chunk)) as u32,
        ..Default::default()
    };
    params.buffer.data = to.address();
    let cost = median_cost(|| {
        let (start, first) = (Instant::now(), params.seed);
        while start.elapsed() < bench.duration {
            params.seed += 1;
            // SAFETY: the kernel takes this structure, and all that it names outlives the wait.
            let mut launch =
                unsafe { kernel.launch(Stream(0), Grid::covering(params.threads), &params) }?;
            while launch.poll()?.is_none() {}
        }
        Ok(f64::from(params.seed - first) * length.0 as f64 / start.elapsed().as_secs_f64())
    })?;
    match wrong.to_vec::<u64>(0, 1)?[0] {
        0 => Ok(cost),
        _ => Err(error!(Mismatch, "the zero-copy kernel has read wrong bytes")),
    }
}

/// Bytes a second when CPU threads `pread` random chunks into pinned batches, and one more thread
/// copies each full batch to the GPU.
pub fn pread(bench: &Bench, path: &Path, file_bytes: u64, chunk: usize) -> Result<f64> {
    const BATCH: Length = Length(2 << 20);
    let readers = system::available_cpus().saturating_sub(2).max(1);
    let to = DeviceMemory::new(&bench.device, BATCH)?;
    let length = Length(2 * readers as u64 * BATCH.0);
    let pinned = PinnedMemory::new(&*bench.device, length)?;
    // SAFETY: only this slice reaches the memory.
    let batches =
        unsafe { slice::from_raw_parts_mut(pinned.pointer(0, length.0), length.0 as usize) };
    let (recycle, empty) = crossbeam_channel::unbounded::<&mut [u8]>();
    let (deliver, full) = crossbeam_channel::unbounded::<std::io::Result<&mut [u8]>>();
    batches.chunks_mut(BATCH.0 as usize).for_each(|batch| _ = recycle.send(batch));
    // Threads that share an open file contend for its reference count.
    let files = (0..readers).map(|_| File::open(path)).collect::<std::io::Result<Vec<_>>>();
    let failed = |cause| Error::os(format!("cannot read {}", path.display()), cause);
    let files = files.map_err(failed)?;
    thread::scope(|scope| {
        for file in files {
            let (empty, deliver) = (empty.clone(), deliver.clone());
            scope.spawn(move || {
                for batch in empty {
                    let read = batch.chunks_mut(chunk).try_for_each(|part| {
                        let offset = fastrand::u64(..file_bytes / chunk as u64) * chunk as u64;
                        file.read_exact_at(part, offset)
                    });
                    _ = deliver.send(read.map(|()| batch));
                }
            });
        }
        // The readers end when this is dropped, on any return.
        let recycle = recycle;
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < bench.duration {
            let batch = full.recv().expect("`deliver` is still here").map_err(failed)?;
            to.upload(0, &*batch)?;
            bytes += BATCH.0;
            _ = recycle.send(batch);
        }
        Ok(bytes as f64 / start.elapsed().as_secs_f64())
    })
}

/// Random 4 KiB reads a second with io_uring and O_DIRECT, in `jobs` processes of `depth` each.
pub fn fio(program: &Path, path: &Path, jobs: u32, depth: u32, time: Duration) -> Result<f64> {
    let output = Command::new(program)
        .args(["--name=baseline", "--readonly", "--rw=randread", "--bs=4k", "--direct=1"])
        .args(["--ioengine=io_uring", "--norandommap", "--time_based", "--group_reporting"])
        .args(["--randrepeat=0", "--gtod_reduce=1", "--output-format=json"])
        .arg(format!("--filename={}", path.display().to_string().replace(':', "\\:")))
        .args([format!("--numjobs={jobs}"), format!("--iodepth={depth}")])
        .arg(format!("--runtime={}ms", time.as_millis()))
        .output()
        .map_err(|cause| Error::os(format!("cannot run {}", program.display()), cause))?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let rate = report["jobs"][0]["read"]["iops"].as_f64().filter(|_| output.status.success());
    rate.ok_or_else(|| error!(Os, "fio failed: {}", String::from_utf8_lossy(&output.stderr).trim()))
}
