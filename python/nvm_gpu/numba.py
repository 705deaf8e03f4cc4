"""The blocking calls of `<nvm/device.cuh>`, for Numba's CUDA kernels.

A kernel takes each argument of `Queues.launch` after `numba.cuda.to_device`. Each call returns an
`nvm_code`, which is 0 on success, and the launch raises the first failure.
"""

from typing import Any

from numba import cuda
from numba.cuda import CUSource, config, types
from numba.cuda.extending import intrinsic

from . import include_dir

__all__ = ["flush", "pread", "read", "write"]

# Numba knows no structure by value, so these functions take addresses.
_SOURCE = CUSource(r"""
#include <nvm/device.cuh>

extern "C" {
__device__ int nvm_numba_read(const nvm::Drive* drive, nvm_u64 block, nvm_u64 blocks,
                              const nvm::Buffer* buffer, nvm_u64 offset) {
    // A count that is too large becomes none, which is refused.
    return nvm::read(*drive, block, blocks >> 32 ? 0 : blocks, *buffer, offset).code();
}

__device__ int nvm_numba_write(const nvm::Drive* drive, nvm_u64 block, nvm_u64 blocks,
                               const nvm::Buffer* buffer, nvm_u64 offset) {
    return nvm::write(*drive, block, blocks >> 32 ? 0 : blocks, *buffer, offset).code();
}

__device__ int nvm_numba_flush(const nvm::Drive* drive) { return nvm::flush(*drive).code(); }

__device__ int nvm_numba_pread(const nvm::Drive* drive, void* to, nvm_u64 bytes, nvm_u64 offset) {
    return nvm::pread(*drive, to, bytes, offset).code();
}
}""")
config.CUDA_NVRTC_EXTRA_SEARCH_PATHS = ":".join(
    filter(None, [config.CUDA_NVRTC_EXTRA_SEARCH_PATHS, include_dir()])
)


def _declare(name: str, arguments: int) -> Any:
    signature = types.int32(*[types.uint64] * arguments)
    return cuda.declare_device(f"nvm_numba_{name}", signature, link=_SOURCE, abi="c")


_read, _write = _declare("read", 5), _declare("write", 5)
_flush, _pread = _declare("flush", 1), _declare("pread", 4)


@intrinsic  # type: ignore[untyped-decorator]
def _address(_: Any, array: Any) -> Any:
    """Where a contiguous array starts. A kernel that passes anything else does not compile."""
    if getattr(array, "layout", None) != "C":
        raise TypeError(f"nvm_gpu.numba takes contiguous arrays, not {array}")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.ptrtoint(data, context.get_value_type(types.uint64))

    return types.uint64(array), generate


@cuda.jit(device=True)  # type: ignore[untyped-decorator]
def read(drive: Any, block: int, blocks: int, buffer: Any, offset: int) -> Any:
    """Reads `blocks` blocks from `block` into a `Buffer`, at its byte `offset`."""
    return _read(_address(drive), block, blocks, _address(buffer), offset)


@cuda.jit(device=True)  # type: ignore[untyped-decorator]
def write(drive: Any, block: int, blocks: int, buffer: Any, offset: int) -> Any:
    """Writes `blocks` blocks at `block` from a `Buffer`, from its byte `offset`."""
    return _write(_address(drive), block, blocks, _address(buffer), offset)


@cuda.jit(device=True)  # type: ignore[untyped-decorator]
def flush(drive: Any) -> Any:
    """Moves writes that have ended to stable storage."""
    return _flush(_address(drive))


@cuda.jit(device=True)  # type: ignore[untyped-decorator]
def pread(drive: Any, to: Any, offset: int) -> Any:
    """Fills the contiguous array `to` from the drive's byte `offset`."""
    return _pread(_address(drive), _address(to), to.size * to.itemsize, offset)
