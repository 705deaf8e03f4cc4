//! The rows that measure GPU threads reading a file through the software controller.

use std::{io::Write, path::Path};

use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
use nvm_gpu::{
    Error, Result,
    internals::{pattern, system, units::Bytes},
};
use tempfile::NamedTempFile;

use crate::{
    baselines,
    cpu::Cost,
    footprint,
    kernels::IN_ORDER,
    load::{Bench, Load, RUNS, Shape, median_cost},
    results::{
        Plot,
        Quantity::{self, BytesPerSecond, PerSecond, Seconds},
        Results, Row,
    },
};

const PINNED: &str = "pinned copy";
const ZERO_COPY: &str = "zero-copy kernel";
const PREAD: &str = "CPU `pread`";
const LONG_READ: u32 = 1 << 20;

/// A file of the test pattern, in the page cache. It is deleted when this is dropped.
pub struct TestFile {
    file: NamedTempFile,
    bytes: u64,
}

impl TestFile {
    pub fn new(directory: &Path, bytes: u64) -> Result<Self> {
        let failed = |cause| {
            Error::os(format!("cannot write {} in {}", Bytes(bytes), directory.display()), cause)
        };
        let mut file = NamedTempFile::new_in(directory).map_err(failed)?;
        let mut part = vec![0; 2 << 20];
        for offset in (0..bytes).step_by(part.len()) {
            let length = part.len().min((bytes - offset) as usize);
            pattern::fill(&mut part[..length], offset, 0);
            file.write_all(&part[..length]).map_err(failed)?;
        }
        // Writeback would otherwise take CPUs from the runs.
        file.as_file().sync_all().map_err(failed)?;
        Ok(Self { file, bytes })
    }

    pub fn ctrl(&self) -> String {
        self.file.path().display().to_string()
    }

    pub fn evict(&self) -> Result<()> {
        posix_fadvise(self.file.as_file(), 0, 0, POSIX_FADV_DONTNEED)
            .map_err(|cause| Error::os("cannot drop the file from the page cache", cause))
    }
}

/// Commands a second, after a run that maps the file.
fn warm_rate(mut load: Load) -> Result<Cost> {
    load.run()?;
    median_cost(|| load.rate())
}

fn cached(bench: &Bench, file: &TestFile) -> Result<[Row; 5]> {
    let pinned = (PINNED, median_cost(|| baselines::pinned_copy(bench))?);
    let zero_copy = |chunk| baselines::zero_copy(bench, file.file.as_file(), chunk);
    let pread =
        |chunk| median_cost(|| baselines::pread(bench, file.file.path(), file.bytes, chunk));
    let random =
        |bytes| warm_rate(bench.open(&Shape::reader(&file.ctrl(), None, 16384, bytes), &[])?);

    let in_order = Shape::reader(&file.ctrl(), None, 16384, 4096).by(IN_ORDER);
    let (mut first, mut again) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let mut load = bench.open(&in_order, &[])?;
        for rates in [&mut first, &mut again] {
            load.clear()?;
            rates.push(Cost::of(|| Ok(file.bytes as f64 / load.run()?.elapsed.as_secs_f64()))?);
        }
    }
    let per_read = |cost: Cost| cost.times(1.0 / 512.0);
    let large = [pinned, (ZERO_COPY, zero_copy(4096)?), (PREAD, pread(4096)?)];
    let small = [(ZERO_COPY, per_read(zero_copy(512)?)), (PREAD, per_read(pread(512)?))];
    let alone = |has_no_macro| -> Result<Cost> {
        let shape = Shape { has_no_macro, ..Shape::reader(&file.ctrl(), None, 1, LONG_READ) };
        let load = bench.open(&shape, &[])?;
        let drive = load.params.drive;
        Ok(warm_rate(load)?.times(f64::from(1 << (drive.command_shift + drive.block_shift))))
    };
    let whole = |what, runs| Row::of_costs(what, BytesPerSecond, Cost::middle(runs), &[pinned]);
    Ok([
        Row::of_costs("Cached, random 4 KiB", BytesPerSecond, random(4096)?.times(4096.0), &large),
        Row::of_costs("Cached, random 512 B", PerSecond, random(512)?, &small),
        whole("Cached, whole file in order, just opened", first),
        whole("The same, read again", again),
        Row::of_costs(
            "Cached, random 1 MiB by one thread",
            BytesPerSecond,
            alone(false)?,
            &[("with no macro", alone(true)?)],
        ),
    ])
}

/// A controller thread starts when it gets a queue, so the queues set how many there are.
fn controller_threads(bench: &Bench, file: &TestFile) -> Result<Plot> {
    let most = system::available_cpus().saturating_sub(1).max(1) as u32;
    let counts: Vec<_> = (0..).map(|n| 1 << n).take_while(|&n| n < most).chain([most]).collect();
    let line = |bytes: u32| -> Result<_> {
        let points = counts.iter().map(|&count| {
            let shape = Shape::reader(&file.ctrl(), Some(count), count * 1024, bytes);
            Ok((count, warm_rate(bench.open(&shape, &[])?)?.rate))
        });
        Ok((Bytes(bytes.into()).to_string(), points.collect::<Result<_>>()?))
    };
    Ok(Plot {
        name: "controller-threads".into(),
        title: "Cached file, random reads, a queue for each controller thread".into(),
        x: "controller threads".into(),
        lines: vec![line(512)?, line(4096)?],
    })
}

/// Ours and fio's runs alternate, since a shared disk's speed drifts.
fn uncached(bench: &Bench, file: &TestFile, fio: &Path) -> Result<Row> {
    let bench = Bench { device: bench.device.clone(), duration: 5 * bench.duration };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        file.evict()?;
        let mut load = bench
            .open(&Shape::reader(&file.ctrl(), Some(8), 8 * 32 * 4, 4096).with_depth(32), &[])?;
        ours.push(Cost::of(|| load.rate())?);
        let (jobs, depth) = (load.params.drive.queues, load.params.drive.cids);
        drop(load);
        theirs
            .push(Cost::of(|| baselines::fio(fio, file.file.path(), jobs, depth, bench.duration))?);
    }
    let what = "Not cached, random 4 KiB, 8 queues of 32";
    Ok(Row::of_costs(what, PerSecond, Cost::middle(ours), &[("fio", Cost::middle(theirs))]))
}

fn footprints(bench: &Bench, large: &TestFile, small: &TestFile) -> Result<[Row; 3]> {
    const SMALLER: &str = "a tenth of the file";
    // The first fills the kernel cache.
    let [_, small, large] =
        [small, small, large].map(|file| footprint::of_child(bench, &file.ctrl()));
    let (small, large, bytes) = (small?, large?, Quantity::Bytes);
    Ok([
        Row::new("Start-up to the first read, beyond CUDA's own", Seconds(large.start_seconds))
            .beside("CUDA's own", Seconds(large.cuda_seconds)),
        Row::new("Host memory: anonymous and pinned", bytes(large.host_bytes))
            .beside(SMALLER, bytes(small.host_bytes)),
        Row::new("GPU memory, with a 64 MiB buffer", bytes(large.gpu_bytes))
            .beside(SMALLER, bytes(small.gpu_bytes)),
    ])
}

pub fn measure(
    bench: &Bench,
    directory: &Path,
    bytes: u64,
    fio: &Path,
    results: &mut Results,
) -> Result<()> {
    let file = TestFile::new(directory, bytes)?;
    results.file.extend(cached(bench, &file)?);
    results.plots.push(controller_threads(bench, &file)?);
    let footprints = footprints(bench, &file, &TestFile::new(directory, bytes / 10)?)?;
    // A container may refuse io_uring, and a tmpfs has no uncached state.
    match uncached(bench, &file, fio) {
        Err(error) if error.kind() == nvm_gpu::ErrorKind::Os => {
            eprintln!("skipped: the uncached row: {error}")
        }
        row => results.file.push(row?),
    }
    results.file.extend(footprints);
    Ok(())
}
