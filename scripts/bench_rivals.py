"""The other ways to get a cached file's rows onto a GPU, for bench-python.py."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cupy
import numpy as np
import torch

Gather = Callable[[], object]

_DEVICE_MAP, _READ_ONLY = 2, 8
_ZERO_COPY = r"""
extern "C" __global__ void gather(const uint4* rows, const long long* indices, uint4* out,
                                  long long chunks, long long total) {
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < total) out[i] = rows[indices[i / chunks] * chunks + i % chunks];
}"""


def mapping(path: str, advice: int = mmap.MADV_NORMAL) -> torch.Tensor:
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        mapped.madvise(advice)
        return torch.frombuffer(mapped, dtype=torch.uint8)


@contextmanager
def registered(path: str) -> Iterator[torch.Tensor]:
    """A mapping of the whole file that kernels can read."""
    mapped = mapping(path)
    cupy.cuda.runtime.hostRegister(mapped.data_ptr(), len(mapped), _DEVICE_MAP | _READ_ONLY)
    try:
        yield mapped
    finally:
        cupy.cuda.runtime.hostUnregister(mapped.data_ptr())


def zero_copy(rows: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> Gather:
    """A kernel over a registered mapping, 16 bytes a thread, on CuPy's current stream."""
    kernel, total = cupy.RawKernel(_ZERO_COPY, "gather"), out.nbytes // 16
    numbers = rows.data_ptr(), indices.data_ptr(), out.data_ptr(), total // len(out), total
    arguments = tuple(map(np.int64, numbers))
    return lambda: kernel((-(-total // 256),), (256,), arguments)


def index_select(rows: torch.Tensor, cpu_indices: torch.Tensor, out: torch.Tensor) -> Gather:
    """PyTorch on all cores, into pinned memory, and a copy. Its indices are on the CPU already."""
    pinned = torch.empty_like(out, device="cpu", pin_memory=True)
    return lambda: out.copy_(
        torch.index_select(rows, 0, cpu_indices, out=pinned), non_blocking=True
    )


def kvikio_reads(path: str, out: torch.Tensor) -> Iterator[tuple[str, Gather]]:
    """KvikIO's default is one thread, so it gets several settings.

    cuFile does not use the page cache, so compatibility mode is its fast way to a cached file.
    """
    import kvikio
    import kvikio.defaults

    cpus = len(os.sched_getaffinity(0))
    for threads in sorted({max(1, cpus // 2), max(1, cpus - 2), cpus}):
        for task in (1 << 20, 4 << 20):
            mode = kvikio.CompatMode.ON
            settings = {"compat_mode": mode, "num_threads": threads, "task_size": task}
            with kvikio.defaults.set(settings), kvikio.CuFile(path) as file:
                name = f"KvikIO, {threads} threads, tasks of {task >> 20} MiB"
                yield name, lambda: file.read(out)  # noqa: B023
