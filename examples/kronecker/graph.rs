//! Graph500's Kronecker graphs, as CSR files.
//!
//! A file has, in little-endian order: the number of vertices (`u64`), where each one's neighbours
//! start and where the last one's end (`u64`), and all the neighbours (`u32`). An edge is listed at
//! both its ends. Loops and repeated edges are kept.

use std::{
    fs::File,
    io::{self, Write},
    num::NonZero,
    path::Path,
    thread,
};

use zerocopy::IntoBytes;

const EDGES_A_VERTEX: usize = 16;
/// The chances of the first quadrant of the adjacency matrix, the first two and the first three.
const QUADRANTS: [f32; 3] = [0.57, 0.76, 0.95];
/// The edges that one generator draws, so that the graph does not depend on the number of threads.
const BATCH: usize = 4096;

fn draw(random: &mut fastrand::Rng, scale: u32) -> [usize; 2] {
    (0..scale).fold([0, 0], |[from, to], _| {
        let chance = random.f32();
        let quadrant = QUADRANTS.iter().filter(|&&bound| chance >= bound).count();
        [from * 2 + quadrant / 2, to * 2 + quadrant % 2]
    })
}

fn edges(scale: u32, seed: u64, threads: usize) -> io::Result<Vec<[u32; 2]>> {
    let mut edges = Vec::new();
    edges.try_reserve_exact(EDGES_A_VERTEX << scale)?;
    edges.resize(EDGES_A_VERTEX << scale, [0; 2]);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut labels: Vec<u32> = (0..1 << scale).collect();
    random.shuffle(&mut labels);
    let mut batches: Vec<_> = edges.chunks_mut(BATCH).map(|batch| (batch, random.fork())).collect();
    let (share, labels) = (batches.len().div_ceil(threads), &labels);
    thread::scope(|scope| {
        for batches in batches.chunks_mut(share) {
            scope.spawn(move || {
                for (batch, random) in batches {
                    batch.fill_with(|| draw(random, scale).map(|vertex| labels[vertex]));
                }
            });
        }
    });
    Ok(edges)
}

/// The degrees and the neighbours of `count` vertices from `first`.
fn rows(edges: &[[u32; 2]], first: usize, count: usize) -> (Vec<u64>, Vec<u32>) {
    let own = || {
        let both_ways = edges.iter().flat_map(|&[from, to]| [(from, to), (to, from)]);
        let rows = both_ways.map(|(from, to)| ((from as usize).wrapping_sub(first), to));
        rows.filter(|&(row, _)| row < count)
    };
    let mut degrees = vec![0; count];
    own().for_each(|(row, _)| degrees[row] += 1);
    let mut places = running_sums(degrees.iter());
    let mut neighbours = vec![0; places[count] as usize];
    own().for_each(|(row, to)| {
        neighbours[places[row] as usize] = to;
        places[row] += 1;
    });
    (degrees, neighbours)
}

fn running_sums<'a>(terms: impl Iterator<Item = &'a u64>) -> Vec<u64> {
    let mut sums = vec![0];
    terms.for_each(|term| sums.push(sums[sums.len() - 1] + term));
    sums
}

/// Writes a graph of 2^`scale` vertices, and returns its number of edges. It takes twice the file's
/// size in memory.
pub fn write(path: &Path, scale: u32, seed: u64) -> io::Result<usize> {
    let (vertices, threads) = (1 << scale, thread::available_parallelism().map_or(1, NonZero::get));
    let (edges, share) = (&edges(scale, seed, threads)?, usize::div_ceil(vertices, threads));
    let parts: Vec<_> = thread::scope(|scope| {
        let start =
            |first: usize| scope.spawn(move || rows(edges, first, share.min(vertices - first)));
        let workers: Vec<_> = (0..vertices).step_by(share).map(start).collect();
        workers.into_iter().map(|worker| worker.join().expect("it does not panic")).collect()
    });
    let mut file = File::create(path)?;
    file.write_all(&(vertices as u64).to_le_bytes())?;
    file.write_all(running_sums(parts.iter().flat_map(|(degrees, _)| degrees)).as_bytes())?;
    parts.iter().try_for_each(|(_, neighbours)| file.write_all(neighbours.as_bytes()))?;
    Ok(edges.len())
}
