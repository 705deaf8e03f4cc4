"""Read drives and files from the GPU, into PyTorch, CuPy or NumPy arrays.

table = nvm_gpu.Table.open("features.npy")
rows = table.gather(indices)
nvm_gpu.open("weights.bin").read_into(tensor, offset=4096)
weights = nvm_gpu.torch.load_file("model/", "cuda")
"""

import importlib
import os
import sys
from types import ModuleType

from . import _native
from ._array import Array, Counts
from ._checkpoint import TensorInfo, Tensors, tensors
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
from ._safe_open import safe_open
from ._stack import Stack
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
    "SafetensorError",
    "Stack",
    "Stats",
    "SystemCallError",
    "Table",
    "TensorInfo",
    "Tensors",
    "UnsupportedError",
    "UsageError",
    "include_dir",
    "open",
    "safe_open",
    "tensors",
]
SafetensorError = InvalidError
"""What a damaged file raises, under safetensors' name for it."""
__version__: str = _native.__version__

_native.search_packages([entry for entry in sys.path if isinstance(entry, str)])


def __getattr__(name: str) -> ModuleType:
    """A module for one framework is imported at its first use, and so is the framework."""
    if name in ("dcp", "numba", "numpy", "pyg", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def include_dir() -> str:
    """The directory for a compiler's `-I`, so that a kernel can `#include <nvm/device.cuh>`."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
