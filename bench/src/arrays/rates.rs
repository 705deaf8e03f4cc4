//! An array's rate when every line is a hit, and when every line is a miss.

use std::{fs, path::Path};

use nvm_gpu::{
    ArrayOptions, Error, Result, error,
    internals::{
        cuda::{DeviceMemory, Kernel, Program},
        dma::Length,
        pattern,
        queue::QueueConfig,
        units::Bytes,
    },
};

use super::{
    setup::{ITEMS, MISS, PLAIN, RANDOM, RANDOM_PLAIN, SPANS, open_queues, temporary, time},
    sys,
};
use crate::{
    load::{Bench, Shape, median},
    results::{
        Quantity::{BytesPerSecond, PerSecond},
        Row,
    },
};

/// The words that a warp adds up: 32 KiB.
const SPAN: u64 = 4096;

/// The bytes a second of each kernel, with its macros, over the first `bytes` of a drive of `size`. Those
/// fill the cache of an array of the whole drive. Each kernel must find the pattern's sum.
fn scan<const N: usize>(
    bench: &Bench,
    (drive, size): (&str, u64),
    bytes: u64,
    programs: [(Program, &[&str]); N],
) -> Result<[f64; N]> {
    let ctrl = format!("{drive}:size={size}");
    let threads = if bench.is_simulator() { 64 } else { 4096 };
    let queues = open_queues(bench, ctrl.as_ref(), &QueueConfig { threads, ..Default::default() })?;
    let cache = queues.array(&ArrayOptions::new(bytes))?;
    let array = cache.descriptor();
    let (total, words) = (DeviceMemory::new(&bench.device, Length(8))?, bytes / 8);
    let mut rates = [0.0; N];
    for (rate, (program, defines)) in rates.iter_mut().zip(programs) {
        let is_random = [RANDOM.entry, RANDOM_PLAIN.entry].contains(&program.entry);
        let passes = if bench.is_simulator() || is_random { 1 } else { 16 };
        // The cache is full of the array's lines, in another order, which the sum does not mind.
        let params = sys::scan_params {
            array,
            memory: array.slots.data,
            words,
            span: SPAN,
            total: total.address(),
            threads: (passes * words / SPAN * 32) as u32,
            reserved: 0,
        };
        let wanted = (4 * (words - 1) + 1).wrapping_mul(words * passes);
        let kernel = Kernel::load(&*bench.device, &program, defines)?;
        let run = || {
            total.fill(0, 8, 0)?;
            // SAFETY: each of these kernels takes this structure, and all that it names is ours.
            let elapsed = unsafe { time(&queues, &kernel, params.threads, &params) }?;
            if total.to_vec::<u64>(0, 1)? != [wanted] {
                return Err(error!(Mismatch, "{} found the wrong sum on {drive}", program.entry));
            }
            Ok((passes * bytes) as f64 / elapsed.as_secs_f64())
        };
        // The very first run fills the cache.
        run()?;
        *rate = median(run)?;
    }
    let misses = cache.counts()?.misses;
    if misses != bytes >> array.line_shift {
        return Err(error!(Mismatch, "lines that fit their cache had {misses} misses"));
    }
    Ok(rates)
}

pub fn hits(bench: &Bench, bytes: u64) -> Result<[Row; 7]> {
    let programs = [SPANS, ITEMS, RANDOM, PLAIN, RANDOM_PLAIN].map(|program| (program, &[][..]));
    let [spans, items, random, plain, random_plain] = scan(bench, ("emu", bytes), bytes, programs)?;
    let [direct] = scan(bench, ("emu-gpu", bytes), bytes, [(SPANS, &["NVM_DIRECT_ONLY"])])?;
    let programs = [(ITEMS, &[][..]), (ITEMS, &["BOUNDED"]), (RANDOM, &[])];
    let [part, bounded, random_part] = scan(bench, ("emu", 4 * bytes), bytes, programs)?;
    let title = |what: &str| format!("Every line a hit, {}: {what}", Bytes(bytes));
    let in_order = |what, rate| {
        Row::new(title(what), BytesPerSecond(rate)).beside("plain kernel", BytesPerSecond(plain))
    };
    let at_random = |what, rate: f64| {
        Row::new(title(what), PerSecond(rate / 4.0))
            .beside("plain kernel", PerSecond(random_plain / 4.0))
    };
    Ok([
        in_order("`for_each`, on `emu`", spans),
        in_order("`for_each` with `NVM_DIRECT_ONLY`, on `emu-gpu`", direct),
        in_order("`array[i]` of 16 B in order, on `emu`", items),
        in_order("the same in an array of four times its cache", part),
        in_order("the same with `__launch_bounds__(256, 6)`", bounded),
        at_random("`array[i]` of 4 B at random, on `emu`", random),
        at_random("the same in an array of four times its cache", random_part),
    ])
}

/// Beside the plain read kernel, with the same drive, queues, threads and size.
fn miss_row(bench: &Bench, what: &str, mut shape: Shape) -> Result<Row> {
    if bench.is_simulator() {
        shape.options.threads = 32;
    }
    let raw = bench.rate(&shape)?;
    let (threads, line) = (shape.options.threads, shape.options.request_bytes);
    let queues = open_queues(bench, shape.ctrl.as_ref(), &shape.options)?;
    let drive = queues.descriptor();
    let cache_bytes = (16 * threads * line).min((drive.blocks << drive.block_shift) / 8);
    let cache = queues.array(ArrayOptions::new(cache_bytes).line_size(line))?;
    let (array, kernel) = (cache.descriptor(), queues.load(&MISS, &[])?);
    let wrong = DeviceMemory::new(&bench.device, Length(8))?;
    let rounds = (raw * bench.duration.as_secs_f64() / threads as f64).ceil() as u32;
    let mut params = sys::miss_params {
        array,
        first: 0,
        wrong: wrong.address(),
        threads: threads as u32,
        rounds,
    };
    let ours = median(|| {
        let before = cache.counts()?.misses;
        // SAFETY: this is the kernel's structure, and all that it names is ours.
        let elapsed = unsafe { time(&queues, &kernel, params.threads, &params) }?;
        params.first += threads * u64::from(rounds);
        Ok((cache.counts()?.misses - before) as f64 / elapsed.as_secs_f64())
    })?;
    if wrong.to_vec::<u64>(0, 1)? != [0] {
        return Err(error!(Mismatch, "an array on {} had wrong bytes", shape.ctrl));
    }
    let row = Row::new(format!("Every line a miss: {what}"), PerSecond(ours));
    Ok(row.beside("raw queue", PerSecond(raw)))
}

pub fn misses(bench: &Bench, directory: &Path, bytes: u64) -> Result<[Row; 3]> {
    const EMU: &str = "emu-gpu:size=64G,mqes=1024";
    let (file, mut data) = (temporary(directory)?, vec![0; bytes as usize]);
    pattern::fill(&mut data, 0, 0);
    fs::write(&file, data).map_err(|cause| Error::os("cannot write the array's file", cause))?;
    let on_file = Shape::reader(&file.path().to_string_lossy(), None, 4096, 4096);
    let on_emu = |line| Shape::reader(EMU, None, 65536, line);
    Ok([
        miss_row(bench, "4 KiB lines, a file in the page cache", on_file)?,
        miss_row(bench, "4 KiB lines, `emu-gpu`", on_emu(4096))?,
        miss_row(bench, "512 B lines, `emu-gpu`", on_emu(512))?,
    ])
}
