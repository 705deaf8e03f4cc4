"""A PyTorch C++ extension fills a tensor with a file's first bytes, 4 KiB a thread.

python torch_extension.py [FILE]
"""

import sys

import torch
from torch.utils.cpp_extension import load_inline

import nvm_gpu

BINDING = "#include <nvm/pybind.h>\nvoid fill(nvm_drive drive, at::Tensor out);"
SOURCE = r"""
#include <c10/cuda/CUDAStream.h>
#include <nvm/device.cuh>

__global__ void read_pages(nvm::Drive drive, uint8_t* out, int64_t bytes) {
    const int64_t start = (blockIdx.x * blockDim.x + threadIdx.x) * int64_t{4096};
    if (start < bytes) nvm::pread(drive, out + start, min(bytes - start, int64_t{4096}), start);
}

void fill(nvm::Drive drive, at::Tensor out) {
    read_pages<<<out.numel() / 4096 / 128 + 1, 128, 0, c10::cuda::getCurrentCUDAStream()>>>(
        drive, out.data_ptr<uint8_t>(), out.numel());
}"""
headers = [nvm_gpu.include_dir()]
extension = load_inline("reader", BINDING, SOURCE, functions="fill", extra_include_paths=headers)

drive = nvm_gpu.open(sys.argv[1] if len(sys.argv) > 1 else "emu")
data = torch.empty(min(drive.size, 64 << 20), dtype=torch.uint8, device="cuda")
with drive.queues() as queues, queues.launch() as (drive_argument,):
    extension.fill(drive_argument, data)
print(f"sum: {data.sum()}")
