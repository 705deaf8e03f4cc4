"""A CuPy kernel reads a file or a drive, a block a thread, and CuPy adds up its first bytes.

python raw_kernel.py [FILE]
"""

import sys

import cupy

import nvm_gpu

SOURCE = r"""
#include <nvm/device.cuh>

extern "C" __global__ void load(nvm::Drive drive, nvm::Buffer buffer) {
    const unsigned long long block = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned long long start = block << drive.block_shift;
    if (start < buffer.bytes) nvm::read(drive, block, 1, buffer, start);
}"""
kernel = cupy.RawKernel(SOURCE, "load", options=("-std=c++17", f"-I{nvm_gpu.include_dir()}"))

drive = nvm_gpu.open(sys.argv[1] if len(sys.argv) > 1 else "emu")
blocks = -(-min(drive.size, 64 << 20) // drive.block_size)
queues = drive.queues(request_size=drive.block_size)
buffer = queues.buffer(blocks * drive.block_size)
with queues.launch(buffer) as arguments:
    kernel((blocks // 128 + 1,), (128,), arguments)
print(f"sum: {cupy.from_dlpack(buffer).sum()}")
