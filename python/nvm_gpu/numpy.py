"""Loading and saving safetensors files with NumPy, in place of `safetensors.numpy`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checkpoint, _dtypes
from ._checkpoint import Memory, Progress, Slices
from ._drive import Drive
from ._paths import OneName
from ._tensors import Place

__all__ = ["load_file", "save_file"]


def _memory(array: NDArray[Any]) -> Memory:
    return Memory(array, array.ctypes.data, Place())


def _describe(name: str, array: object) -> tuple[_dtypes.DType, Memory]:
    if not isinstance(array, (np.ndarray, np.generic)):
        raise TypeError(f"{name!r} must be a NumPy array, not {type(array).__name__}")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return _dtypes.parse(dtype, repr(name)), _memory(np.asarray(array, dtype, order="C"))


def load_file(
    filename: OneName | Drive,
    *,
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    progress: Progress | None = None,
    backend: str = "mmap",
) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file, a model's folder or its index, by name.

    The options are those of `nvm_gpu.torch.load_file`. bfloat16 and the 8-bit floats need the
    package ml_dtypes. Packed 4-bit and 6-bit floats come as their bytes, in uint8.

        weights = nvm_gpu.numpy.load_file("model.safetensors")
    """
    _checkpoint.check_backend(backend)
    return _checkpoint.load(
        filename,
        lambda shape, dtype: _memory(np.empty(shape, _dtypes.to_numpy(dtype))),
        names,
        slices,
        progress,
    )


def save_file(
    tensor_dict: Mapping[str, NDArray[Any]],
    filename: OneName,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Saves arrays as a safetensors file, on stable storage.

    After any failure or crash, a file that had the name is whole.

        nvm_gpu.numpy.save_file({"weight": weight}, "model.safetensors")
    """
    _checkpoint.save(tensor_dict, filename, metadata, _describe)
