//! The part of a graph's file that stays in memory. `kronecker/graph.rs` has the format.

use std::{error::Error, ops::Range};

use zerocopy::IntoBytes;

pub struct Csr {
    /// Where each vertex's neighbours start, and where the last one's end.
    pub offsets: Vec<u64>,
    /// The bytes of the file that hold the neighbours.
    pub edges: Range<u64>,
}

impl Csr {
    pub fn read(drive: &nvm_gpu::Drive) -> Result<Self, Box<dyn Error>> {
        let mut vertices = 0u64;
        drive.read_at(vertices.as_mut_bytes(), 0)?;
        if !(1..=(drive.size() / 8).saturating_sub(2).min(1 << 31)).contains(&vertices) {
            return Err(format!("this is no CSR file: it claims {vertices} vertices").into());
        }
        let mut offsets = vec![0u64; vertices as usize + 1];
        drive.read_at(offsets.as_mut_bytes(), 8)?;
        let (start, count) = (16 + 8 * vertices, offsets[vertices as usize]);
        if !offsets.is_sorted() || count > (drive.size() - start) / 4 {
            return Err("this is no CSR file: its offsets are out of order, or past its end".into());
        }
        Ok(Self { offsets, edges: start..start + 4 * count })
    }

    pub fn vertices(&self) -> u32 {
        self.offsets.len() as u32 - 1
    }

    /// A tenth of the edges, or the least that a cache can be.
    pub fn cache_bytes(&self) -> u64 {
        ((self.edges.end - self.edges.start) / 10).max(32 << 10)
    }

    /// Level 0 for the first vertex that has an edge, and -1 for all others.
    pub fn first_levels(&self) -> Vec<i32> {
        let mut levels = vec![-1; self.vertices() as usize];
        levels[self.offsets.windows(2).position(|ends| ends[0] < ends[1]).unwrap_or(0)] = 0;
        levels
    }
}
