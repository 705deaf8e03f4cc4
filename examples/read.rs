//! A kernel reads a file or a drive, 4 KiB a thread, and adds up its first bytes.

use nvm_gpu::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

const SOURCE: &str = r#"
#include <nvm/device.cuh>

extern "C" __global__ void sum(nvm::Drive drive, nvm::Buffer buffer, unsigned long long* total) {
    const unsigned long long start = (blockIdx.x * blockDim.x + threadIdx.x) * 4096ull;
    if (start >= buffer.bytes) return;
    const unsigned bytes = min(4096ull, buffer.bytes - start), shift = drive.block_shift;
    if (!nvm::read(drive, start >> shift, bytes >> shift, buffer, start).ok()) return;
    const auto* data = reinterpret_cast<const unsigned char*>(buffer.data + start);
    unsigned long long own = 0;
    for (unsigned i = 0; i < bytes; ++i) own += data[i];
    atomicAdd(total, own);
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let drive = nvm_gpu::Drive::open(std::env::args_os().nth(1).unwrap_or("emu".into()))?;
    let bytes = drive.size().min(64 << 20).next_multiple_of(drive.block_size());

    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let kernel = nvm_gpu::compile(&context, SOURCE)?.load_function("sum")?;
    let mut total = stream.alloc_zeros::<u64>(1)?;

    let mut queues = drive.queues(&stream)?;
    let mut buffer = queues.buffer(bytes as usize)?;
    queues.scope(|scope| {
        let (drive, buffer) = (scope.drive(), scope.buffer(&mut buffer));
        let grid_dim = (bytes.div_ceil(128 * 4096) as u32, 1, 1);
        let config = LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes: 0 };
        let mut launch = stream.launch_builder(&kernel);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch.arg(&drive).arg(&buffer).arg(&mut total).launch(config) }?;
        Ok::<_, Box<dyn std::error::Error>>(())
    })?;
    println!("sum: {}", stream.clone_dtoh(&total)?[0]);
    Ok(())
}
