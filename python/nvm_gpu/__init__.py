"""Read drives and files from the GPU, into PyTorch, CuPy or NumPy arrays.

table = nvm_gpu.Table.open("features.npy")
rows = table.gather(indices)
nvm_gpu.open("weights.bin").read_into(tensor, offset=4096)
"""

import os
import sys

from . import _native
from ._array import Array, Counts
from ._drive import Drive, open
from ._errors import (
    AbortedError,
    CommandError,
    ControllerError,
    DriveTimeoutError,
    Error,
    GpuError,
    InvalidError,
    OutOfMemoryError,
    RowIndexError,
    SystemCallError,
    UnsupportedError,
    UsageError,
)
from ._info import Info, Stats
from ._queues import Buffer, Queues
from ._table import Table

__all__ = [
    "AbortedError",
    "Array",
    "Buffer",
    "CommandError",
    "ControllerError",
    "Counts",
    "Drive",
    "DriveTimeoutError",
    "Error",
    "GpuError",
    "Info",
    "InvalidError",
    "OutOfMemoryError",
    "Queues",
    "RowIndexError",
    "Stats",
    "SystemCallError",
    "Table",
    "UnsupportedError",
    "UsageError",
    "include_dir",
    "open",
]
__version__: str = _native.__version__

_native.search_packages([entry for entry in sys.path if isinstance(entry, str)])


def include_dir() -> str:
    """The directory for a compiler's `-I`, so that a kernel can `#include <nvm/device.cuh>`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
