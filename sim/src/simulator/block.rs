//! What the threads of a block share.

use std::sync::{
    OnceLock,
    atomic::{AtomicU32, AtomicU64},
};

use nvm_gpu::internals::cuda::Grid;

/// Shared memory starts with any contents. With these, a kernel that expects zeros fails.
const UNSET: u64 = 0xa5a5_a5a5_a5a5_a5a5;

#[derive(Default)]
pub struct Block {
    memory: OnceLock<Box<[AtomicU64]>>,
    /// How many times its threads have arrived at a barrier.
    pub arrivals: AtomicU32,
}

impl Block {
    /// Its shared memory, which has the size that the first caller asked for.
    pub fn memory(&self, bytes: usize) -> &[AtomicU64] {
        let allocate = || (0..bytes.div_ceil(8)).map(|_| AtomicU64::new(UNSET)).collect();
        self.memory.get_or_init(allocate)
    }
}

/// The blocks of a launch.
pub struct Blocks {
    /// The threads in each.
    pub threads: u32,
    all: Vec<Block>,
}

impl Blocks {
    pub fn new(grid: Grid) -> Self {
        let all = (0..grid.blocks).map(|_| Block::default()).collect();
        Self { threads: grid.block_threads, all }
    }

    pub fn of_thread(&self, thread: u32) -> &Block {
        &self.all[(thread / self.threads) as usize]
    }
}
