"""Files for the benchmarks in Python, whose contents a GPU can compute without a copy of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Where the first row starts, as in an .npy file.
OFFSET = 128
_WRITE_BYTES = 256 << 20


def words_at(numbers: torch.Tensor) -> torch.Tensor:
    """The file's 32-bit words with these numbers, which look random."""
    return (numbers * 0x1E3779B97F4A7C15 >> 29).int()


def rows_at(indices: torch.Tensor, row_bytes: int, out: torch.Tensor) -> torch.Tensor:
    """Fills `out` with the file's rows."""
    words = torch.arange(row_bytes // 4, device=indices.device) + OFFSET // 4
    part_rows = max(1, _WRITE_BYTES // row_bytes)
    for part, rows in zip(indices.split(part_rows), out.split(part_rows), strict=True):
        rows.copy_(words_at(part[:, None] * (row_bytes // 4) + words))
    return out


def write(path: str, size: int) -> None:
    """Makes a file of `size` bytes, which is then cached, clean, and open nowhere."""
    pinned = torch.empty(_WRITE_BYTES // 4, dtype=torch.int32, pin_memory=True)
    with open(path, "wb") as file:
        for start in range(0, size, _WRITE_BYTES):
            count = min(_WRITE_BYTES, size - start) // 4
            numbers = torch.arange(start // 4, start // 4 + count, device="cuda")
            file.write(pinned[:count].copy_(words_at(numbers)).numpy().data)
    settle(path)


def settle(path: str | os.PathLike[str], evict: bool = False) -> None:
    """Writeback would otherwise take the disk and CPUs from the next run."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def temporary(directory: str, size: int) -> Iterator[str]:
    """The path of such a file, which is deleted afterwards."""
    path = os.path.join(os.path.abspath(directory), f"nvm-gpu-bench-{os.getpid()}-{size}")
    try:
        write(path, size)
        yield path
    finally:
        os.remove(path)
