//! The kernels that take longest to compile, with the GPU machine's own compiler. `scripts/test-gpu.sh` runs
//! this first: it compiles them side by side, and the other tests then find them in the cache on disk.

use nvm_gpu::internals::{cuda::preload, engine::SWEEP, queue::GpuQueues};
use nvm_gpu_tools::cuda_bench;

use crate::{array, script, soak};

const STAGED: &[&str] = GpuQueues::STAGED_DEFINES;
const DIRECT: &[&str] = &["NVM_DIRECT_ONLY"];
const MAPPED: &[&str] = &["NVM_DIRECT_ONLY", "NVM_MAPPED_ONLY"];
/// The macros of the other kinds of queues, such as a stripe's.
const OTHER_PATHS: [&[&str]; 2] = [&[], &["NVM_DEEP_COPIES"]];

#[test]
#[ignore = "needs a GPU: run scripts/test-gpu.sh"]
fn the_largest_kernels_load() {
    let on_every_path = [
        script::BLOCK_KERNEL,
        script::KERNEL,
        array::KERNEL,
        cuda_bench::BLOCK_KERNEL,
        cuda_bench::KERNEL,
        SWEEP,
    ];
    let mut builds = Vec::new();
    for program in &on_every_path {
        for defines in [STAGED, DIRECT].into_iter().chain(OTHER_PATHS) {
            builds.push((program, defines));
        }
    }
    builds.extend([
        (&script::BLOCK_KERNEL, MAPPED),
        (&script::KERNEL, MAPPED),
        (&soak::BLOCK_KERNEL, DIRECT),
        (&soak::KERNEL, DIRECT),
        (&array::KERNEL, &["NVM_DIRECT_ONLY", "FEW_REGISTERS"]),
        (&array::KERNEL, &["NVM_STAGED_ONLY", "NVM_DEEP_COPIES", "FEW_REGISTERS"]),
    ]);
    let device = nvm_gpu_sim::open_gpu(0).unwrap();
    preload(&*device, builds.iter().copied());
    for (program, defines) in builds {
        if let Err(error) = device.load(program, defines) {
            panic!("{} with {defines:?}: {error}", program.entry);
        }
    }
}
