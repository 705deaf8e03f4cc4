//! Choosing who shares a queue, and the kernel and the grid that go with the choice.

use std::fmt;

use clap::ValueEnum;
use nvm_gpu::{
    Path, Queues, Result, error,
    internals::{
        cuda::{DeviceInfo, Grid, Kernel, Program},
        queue::sys::{NVM_BLOCK_SLOTS, nvm_drive},
    },
};

use super::sys::bench_params;

pub const KERNEL: Program =
    nvm_gpu::program!(nvm_cuda_bench, "", "bench.cu", ["bench.cuh", "bench.h"]);
pub const BLOCK_KERNEL: Program =
    nvm_gpu::program!(nvm_cuda_block_bench, "", "block_bench.cu", ["bench.cuh", "bench.h"]);

/// The value of `--queue-scope`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scope {
    Auto,
    Block,
    Device,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is hidden").get_name())
    }
}

/// The kernel of a run.
pub struct ScopedKernel {
    /// Never `Auto`.
    pub scope: Scope,
    pub kernel: Kernel<bench_params>,
    pub grid: Grid,
}

/// The most commands that a block keeps in flight on each of its queues.
fn block_depth(drive: &nvm_drive) -> u32 {
    NVM_BLOCK_SLOTS / drive.members.next_power_of_two() - 1
}

/// Whether a queue for each block is the faster for this run. On the staged path, which the copying limits,
/// the two are level. More or larger blocks might not all run at once.
fn is_block_faster(queues: &Queues<()>, device: &DeviceInfo, grid: Grid) -> bool {
    let drive = queues.descriptor();
    queues.path() == Path::Direct
        && drive.cids <= block_depth(&drive)
        && grid.block_threads <= 256
        && grid.blocks <= device.resident_threads / 2048
}

impl ScopedKernel {
    pub fn load(
        queues: &Queues<()>,
        device: &DeviceInfo,
        wanted: Scope,
        threads: u32,
    ) -> Result<Self> {
        let drive = queues.descriptor();
        let grid = Grid::spread(threads, drive.member_queues);
        if wanted == Scope::Device
            || (wanted == Scope::Auto && !is_block_faster(queues, device, grid))
        {
            let kernel = queues.load(&KERNEL, &[])?;
            return Ok(Self { scope: Scope::Device, kernel, grid: Grid::covering(threads) });
        }
        if drive.cids > block_depth(&drive) {
            let (most, depth) = (block_depth(&drive), drive.cids);
            return Err(error!(
                Usage,
                "a block's queue has a depth of at most {most}, not {depth}"
            )
            .with_help("lower --depth, or pass --queue-scope=device"));
        }
        let kernel = queues.load(&BLOCK_KERNEL, &[])?;
        if grid.block_threads > kernel.most_block_threads() {
            let (most, count) = (kernel.most_block_threads(), drive.member_queues);
            return Err(error!(
                Usage,
                "{threads} threads do not fit {count} blocks of {most}, one for each queue"
            )
            .with_help("raise --queues, or pass --queue-scope=device"));
        }
        Ok(Self { scope: Scope::Block, kernel, grid })
    }
}
