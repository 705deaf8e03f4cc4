//! The example's breadth-first search: over an array, and over memory that CUDA manages or maps.

#[path = "../../../examples/bfs/csr.rs"]
mod csr;
#[path = "../../../examples/kronecker/graph.rs"]
mod graph;

use std::{ops::Range, path::Path, sync::Arc, time::Duration};

use nvm_gpu::{
    ArrayOptions, Error, QueueOptions, Queues, Result, TableOptions, error,
    internals::{
        cuda::{DeviceMemory, Grid, Kernel},
        dma::{HostMemory, Length},
        spec::PAGE,
    },
    raw::Gpu,
};

use self::csr::Csr;
use super::{
    managed::Managed,
    setup::{SEARCH, SEARCH_PLAIN, temporary, time},
    sys::search_params,
};
use crate::{
    load::{Bench, median},
    results::{Quantity::Seconds, Row},
};

/// Each vertex's level, and the seconds that the kernels took.
type Found = (Vec<i32>, f64);

/// A graph in a file, and queues for it.
pub struct Search<'a> {
    bench: &'a Bench,
    drive: nvm_gpu::Drive,
    is_pinned: bool,
    graph: Csr,
    queues: Queues<()>,
    kernel: Kernel<search_params>,
}

/// Goes level by level until one finds no vertex. `step` does a level, and says how long that took.
fn search(
    bench: &Bench,
    graph: &Csr,
    mut step: impl FnMut(search_params) -> Result<Duration>,
) -> Result<Found> {
    let offsets = DeviceMemory::with(&bench.device, &graph.offsets)?;
    let levels = DeviceMemory::with(&bench.device, &graph.first_levels())?;
    let grew = DeviceMemory::with(&bench.device, &[1i32])?;
    let mut params = search_params {
        offsets: offsets.address(),
        levels: levels.address(),
        grew: grew.address(),
        end: graph.vertices(),
        vertices: graph.vertices(),
        ..Default::default()
    };
    let mut elapsed = Duration::ZERO;
    while grew.to_vec::<i32>(0, 1)? != [0] {
        grew.fill(0, 4, 0)?;
        elapsed += step(params)?;
        params.level += 1;
    }
    Ok((levels.to_vec(0, graph.vertices() as usize)?, elapsed.as_secs_f64()))
}

/// Runs of whole warps' vertices whose edges fit the cache, or are one warp's.
fn slices(graph: &Csr) -> Vec<Range<u32>> {
    let mut slices = vec![Range::default()];
    for first in (0..graph.vertices()).step_by(32) {
        let (end, last) = (graph.vertices().min(first + 32), slices.len() - 1);
        let edges = graph.offsets[end as usize] - graph.offsets[slices[last].start as usize];
        if 4 * edges <= graph.cache_bytes() || slices[last].is_empty() {
            slices[last].end = end;
        } else {
            slices.push(first..end);
        }
    }
    slices
}

impl<'a> Search<'a> {
    /// Up to `pin_bytes` of the file are pinned.
    pub fn open(bench: &'a Bench, path: &Path, pin_bytes: u64) -> Result<Self> {
        let drive = nvm_gpu::OpenOptions::new().pin(pin_bytes).open(path)?;
        let graph =
            Csr::read(&drive).map_err(|why| error!(Invalid, "{}: {why}", path.display()))?;
        let threads = if bench.is_simulator() { 64 } else { 4096 };
        let gpu = Gpu::from_device(bench.device.clone());
        let queues = QueueOptions::new().requests(threads).create_raw(&drive, &gpu)?;
        // The example's first launches would pin the file, in the background.
        let table = TableOptions::new(1).open(&drive)?;
        table.warm(Some(&gpu))?;
        let is_pinned = table.stats()?.pinned > 0;
        let kernel = Kernel::load(&*bench.device, &SEARCH, &[])?;
        Ok(Self { bench, drive, is_pinned, graph, queues, kernel })
    }

    /// With a cache of a tenth of the edges, which starts empty.
    pub fn over_array(&mut self) -> Result<Found> {
        let Self { bench, graph, queues, kernel, .. } = self;
        let mut options = ArrayOptions::new(graph.cache_bytes());
        let array = queues
            .array(options.offset(graph.edges.start).size(graph.edges.end - graph.edges.start))?;
        let edges = array.descriptor();
        // SAFETY: this is the kernel's structure. The array is open, and `search` keeps the rest.
        let found = search(bench, graph, |params| unsafe {
            time(queues, kernel, params.end, &search_params { edges, ..params })
        });
        array.close().and(found)
    }

    /// With the edges at `memory`, a slice of each level at a time. `between` them is not timed.
    fn over_memory(
        &self,
        memory: u64,
        slices: &[Range<u32>],
        between: impl Fn() -> Result<()>,
    ) -> Result<Found> {
        let kernel = Kernel::load(&*self.bench.device, &SEARCH_PLAIN, &[])?;
        let (stream, _lease) = self.bench.device.lease_stream()?;
        search(self.bench, &self.graph, |params| {
            let times = slices.iter().map(|&Range { start: first, end }| {
                let params = search_params { memory, first, end, ..params };
                // SAFETY: this is the kernel's structure. Our caller keeps the edges, and `search`
                // the rest.
                let elapsed =
                    unsafe { kernel.launch_timed(stream, Grid::covering(end - first), &params) }?
                        .wait();
                between().and(elapsed)
            });
            times.sum()
        })
    }
}

/// For a graph with `bytes` of edges: with no pins, and with pins where the file can have them.
pub fn rows(bench: &Bench, directory: &Path, bytes: u64) -> Result<Vec<Row>> {
    // A file that is open for writing is never pinned.
    let (path, scale) = (temporary(directory)?.into_temp_path(), bytes.ilog2() - 7);
    graph::write(&path, scale, 1).map_err(|cause| Error::os("cannot write the graph", cause))?;
    let mut search = Search::open(bench, &path, 0)?;
    let (levels, _) = search.over_array()?;
    let seconds = |(found, seconds): Found| {
        (found == levels).then_some(seconds).ok_or_else(|| error!(Mismatch, "two searches differ"))
    };
    let what = format!("Breadth-first search, scale {scale}, a file in the page cache");
    let mut row = Row::new(what, Seconds(median(|| seconds(search.over_array()?))?));

    let mut edges = vec![0; bytes as usize];
    search.drive.read_at(&mut edges, search.graph.edges.start)?;
    let pinned = Arc::new(HostMemory::anonymous(Length(bytes).padded(PAGE)?)?);
    pinned.write(0, &edges);
    let (pinned, whole) = (bench.device.share(&pinned)?, 0..search.graph.vertices());
    let all = std::slice::from_ref(&whole);
    let in_host = median(|| seconds(search.over_memory(pinned.address, all, || Ok(()))?))?;
    // It is held to the cache's size by evicting it whenever it could have reached that.
    if let Some(managed) = Managed::new(&*bench.device, &edges)? {
        let slices = slices(&search.graph);
        let run = || seconds(search.over_memory(managed.address, &slices, || managed.evict())?);
        row = row.beside("managed memory", Seconds(median(run)?));
    }
    let mut rows = vec![row.beside("all edges in pinned host memory", Seconds(in_host))];

    search = Search::open(bench, &path, u64::MAX)?;
    if search.is_pinned {
        let time = median(|| seconds(search.over_array()?))?;
        rows.push(Row::new("The same with `pin=`", Seconds(time)));
    }
    Ok(rows)
}
