//! The rows that measure the GPU queue itself, against `emu-gpu`.

use nvm_gpu::{
    Result,
    internals::queue::{Ordering, Placement},
};

use crate::{
    kernels::{BLOCK_READER, LOCK_STEP, OVERLAP, READER, sys},
    load::{Bench, Load, Shape, median},
    results::{
        Plot,
        Quantity::{self, PerSecond, Registers, Seconds},
        Results, Row,
    },
};

const WHOLE: &str = "emu-gpu:size=64G,mqes=1024";
const HEADS: &str = "emu-gpu:size=64G,mqes=1024,data=head";
const STEP: &str = "lock step";
const SHARED: &str = "device scope";
/// As many threads on a queue as lock step can have, in whole warps, beside the controller's.
const WIDTH: u32 = 960;

fn heads(queues: u32, threads: u32) -> Shape {
    Shape::reader(HEADS, Some(queues), threads, 512)
}

fn against_lock_step(bench: &Bench, what: &str, shape: &Shape) -> Result<Row> {
    let row = Row::new(what, PerSecond(bench.rate(&shape.by(BLOCK_READER))?));
    let row = row.beside(SHARED, PerSecond(bench.rate(shape)?));
    let row = row.beside(STEP, PerSecond(bench.rate(&shape.by(LOCK_STEP))?));
    let mut load = bench.open(&shape.by(LOCK_STEP), &["LOAD_WIDE_STORES"])?;
    Ok(row.beside("with wide stores", PerSecond(median(|| load.rate())?)))
}

/// A round trip depends on where the queues' memory happens to be, so each run has new queues.
fn round_trip(bench: &Bench, shape: &Shape) -> Result<Quantity> {
    median(|| bench.open(shape, &[])?.rate()).map(|rate| Seconds(1.0 / rate))
}

/// Lanes that wait for their warp's slow read hold no id, so it takes more threads than ids to keep
/// a queue busy.
fn tails(bench: &Bench) -> Result<Row> {
    const QUEUES: u32 = 32;
    const IDS: u32 = 256;
    const MEAN_LATENCY: f64 = 0.999 * 80e-6 + 0.001 * 5e-3;
    let ctrl = format!("{HEADS},latency=80us,tail=5ms@0.001");
    let mut shape = Shape::reader(&ctrl, Some(QUEUES), QUEUES * 4 * IDS, 512).with_depth(IDS);
    let (ours, shared) = (bench.rate(&shape.by(BLOCK_READER))?, bench.rate(&shape)?);
    shape.options.threads = (QUEUES * IDS).into();
    let what = "`latency=80us,tail=5ms@0.001`, 32 queues of 256 ids";
    Ok(Row::new(what, PerSecond(ours))
        .beside(SHARED, PerSecond(shared))
        .beside("ids over mean latency", PerSecond(f64::from(QUEUES * IDS) / MEAN_LATENCY))
        .beside(STEP, PerSecond(bench.rate(&shape.by(LOCK_STEP))?)))
}

/// Drives that are each capped well below the queue's ceiling, so that only the stripe can fall short.
pub fn stripe(bench: &Bench) -> Result<Row> {
    let ctrl = format!("{WHOLE},latency=80us,iops=1500000");
    let one = Shape::reader(&ctrl, Some(16), 65536, 512);
    let what = "Eight drives striped, each with `iops=1500000,latency=80us`";
    let row = Row::new(what, PerSecond(bench.rate(&Shape { drives: 8, ..one.clone() })?));
    Ok(row.beside("one such drive", PerSecond(bench.rate(&one)?)))
}

/// The rows of a file on the direct path. `emu-gpu` plays its drive.
pub fn extents(bench: &Bench) -> Result<Vec<Row>> {
    let shapes = [
        ("peak", heads(128, 128 * WIDTH)),
        ("peak with whole 512 B blocks", Shape { ctrl: WHOLE.into(), ..heads(128, 128 * WIDTH) }),
        ("32 queues, 4096 threads", heads(32, 4096)),
    ];
    let row = |(what, raw): (&str, Shape)| {
        let rate = bench.rate(&Shape { extents: 4096, ..raw.clone() })?;
        let row = Row::new(format!("A file of 4096 extents: {what}"), PerSecond(rate));
        Ok(row.beside("raw drive", PerSecond(bench.rate(&raw)?)))
    };
    shapes.into_iter().map(row).collect()
}

fn seconds(load: &mut Load, form: sys::load_form, work: u32) -> Result<f64> {
    (load.params.form, load.params.work) = (form, work);
    median(|| Ok(load.run()?.elapsed.as_secs_f64()))
}

/// Finds the work that takes as long as the reads, and then does both.
fn overlap(bench: &Bench, what: &str, threads: u32) -> Result<Row> {
    let shape = Shape::reader(&format!("{HEADS},latency=80us"), None, threads, 512);
    let mut load = bench.open(&shape.by(OVERLAP), &[])?;
    load.params.rounds = (bench.duration.as_micros() as u32 / 400).max(2);
    let (reading, mut work) = (seconds(&mut load, sys::LOAD_BLOCKING, 0)?, 1000);
    for _ in 0..2 {
        let computing = seconds(&mut load, sys::LOAD_NO_READS, work)?;
        work = (f64::from(work) * reading / computing).ceil() as u32;
    }
    let reads = f64::from(load.params.threads) * f64::from(load.params.rounds);
    let mut rate = |form| seconds(&mut load, form, work).map(|time| PerSecond(reads / time));
    Ok(Row::new(what, rate(sys::LOAD_ASYNC)?).beside("blocking", rate(sys::LOAD_BLOCKING)?))
}

/// What a choice costs, at the peak and for one thread.
fn costs(bench: &Bench, what: &str, choose: impl Fn(&mut Shape)) -> Result<[Row; 2]> {
    let (peak, alone) = (heads(128, 128 * WIDTH), heads(1, 1));
    let chosen = |shape: &Shape| {
        let mut shape = shape.clone();
        choose(&mut shape);
        shape
    };
    Ok([
        Row::new(format!("{what}: peak"), PerSecond(bench.rate(&chosen(&peak))?))
            .beside("default", PerSecond(bench.rate(&peak)?)),
        Row::new(format!("{what}: round trip"), round_trip(bench, &chosen(&alone))?)
            .beside("default", round_trip(bench, &alone)?),
    ])
}

fn growth(bench: &Bench, name: &str, title: &str, shapes: &[(u32, Shape)]) -> Result<Plot> {
    let mut lines = Vec::new();
    for (label, program) in [("BlockQueue", BLOCK_READER), (SHARED, READER), (STEP, LOCK_STEP)] {
        let points = shapes.iter().map(|(x, shape)| Ok((*x, bench.rate(&shape.by(program))?)));
        lines.push((label.to_owned(), points.collect::<Result<_>>()?));
    }
    Ok(Plot { name: name.into(), title: title.into(), x: name.into(), lines })
}

pub fn measure(bench: &Bench, results: &mut Results) -> Result<()> {
    let (peak, alone) = (heads(128, 128 * WIDTH), heads(1, 1));
    // Hopper has 2048 on each multiprocessor. Elsewhere this is only about one warp for each.
    let resident = bench.device.info().resident_threads;
    results.queue.extend([
        against_lock_step(bench, "Peak: 128 queues, 122,880 threads", &peak)?,
        against_lock_step(bench, "One queue, 960 threads", &heads(1, WIDTH))?,
        against_lock_step(bench, "32 queues, 4096 threads", &heads(32, 4096))?,
        Row::new("One thread's round trip", round_trip(bench, &alone.by(BLOCK_READER))?)
            .beside(SHARED, round_trip(bench, &alone)?)
            .beside(STEP, round_trip(bench, &alone.by(LOCK_STEP))?),
        tails(bench)?,
        overlap(bench, "Async reads under equal compute, one warp an SM", resident / 64)?,
        overlap(bench, "The same at full occupancy", resident)?,
    ]);
    let general = Shape { has_no_macro: true, ..alone.clone() };
    let registers = |shape: &Shape| bench.open(shape, &[]).map(|load| load.registers());
    if let (Some(ours), Some(theirs)) = (registers(&alone)?, registers(&alone.by(LOCK_STEP))?) {
        let row = Row::new("Registers in the plain read kernel", Registers(ours.into()));
        results.queue.push(row.beside(STEP, Registers(theirs.into())));
        let block = registers(&alone.by(BLOCK_READER))?.map(|count| Registers(count.into()));
        results.queue.extend(block.map(|count| Row::new("The same with a `BlockQueue`", count)));
        let general = registers(&general)?.map(|count| Registers(count.into()));
        results.queue.extend(general.map(|count| Row::new("The same with no macro", count)));
    }
    results.queue.extend(costs(bench, "With no macro", |shape| shape.has_no_macro = true)?);
    let whole = Shape { ctrl: WHOLE.into(), ..peak };
    results.queue.push(against_lock_step(bench, "Peak with whole 512 B blocks", &whole)?);
    results.queue.extend(costs(bench, "`--ordering=read`", |shape| {
        shape.options.ordering = Some(Ordering::Read);
    })?);
    results.queue.extend(costs(bench, "`--sq=host`", |shape| {
        (shape.options.sq, shape.options.ordering) =
            (Some(Placement::Host), Some(Ordering::Native));
    })?);
    results.queue.push(stripe(bench)?);
    results.queue.extend(extents(bench)?);

    let queues =
        [1, 2, 4, 8, 16, 32, 64, 128].map(|queues| (queues, heads(queues, queues * WIDTH)));
    let threads =
        [32, 64, 128, 256, 512, WIDTH].map(|width| (128 * width, heads(128, 128 * width)));
    results.plots.extend([
        growth(bench, "queues", "emu-gpu, data=head, 960 threads a queue", &queues)?,
        growth(bench, "threads", "emu-gpu, data=head, 128 queues", &threads)?,
    ]);
    Ok(())
}
