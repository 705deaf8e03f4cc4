"""Loading and saving safetensors files with NumPy, in place of `safetensors.numpy`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checkpoint, _dtypes, _saving
from ._checkpoint import Checkpoint, Memory, Progress, Slices
from ._drive import Drive
from ._paths import OneName
from ._tensors import Place

__all__ = ["load", "load_file", "save", "save_file"]


def _empty(shape: tuple[int, ...], dtype: _dtypes.DType) -> Memory:
    array = np.empty(shape, _dtypes.to_numpy(dtype))
    return Memory(array, array.__array_interface__["data"][0], Place())


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _dtype_of(name: str, array: object) -> _dtypes.DType:
    if not isinstance(array, (np.ndarray, np.generic)):
        raise TypeError(f"{name!r} must be a NumPy array, not {type(array).__name__}")
    return _dtypes.parse(_native_order(array.dtype), repr(name))


def _native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _contiguous_parts(arrays: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    for array in arrays:
        for part in _saving.parts(np.asarray(array)):
            yield np.asarray(part, _native_order(part.dtype), order="C")


def load_file(
    filename: OneName | Drive,
    *,
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    progress: Progress | None = None,
    variant: str | None = None,
    backend: str = "mmap",
) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file, a model's folder or its index, by name.

    The options are those of `nvm_gpu.torch.load_file`. bfloat16 and the 8-bit floats need the
    package ml_dtypes. Packed 4-bit and 6-bit floats come as their bytes, in uint8.

        weights = nvm_gpu.numpy.load_file("model.safetensors")
    """
    _checkpoint.check_backend(backend)
    with Checkpoint(filename, variant) as checkpoint:
        return checkpoint.load(checkpoint.layouts(names, slices), _empty, progress)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """The arrays of a safetensors file's bytes, by name.

    weights = nvm_gpu.numpy.load(response.content)
    """
    return _checkpoint.from_bytes(data, _empty, _as_bytes)


def save_file(
    tensor_dict: Mapping[str, NDArray[Any]],
    filename: OneName,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Saves arrays as a safetensors file, on stable storage.

    After any failure or crash, a file that had the name is whole.

        nvm_gpu.numpy.save_file({"weight": weight}, "model.safetensors")
    """
    header, arrays = _saving.plan(tensor_dict, metadata, _dtype_of)
    with _saving.new_file(filename) as file:
        file.write(header)
        for part in _contiguous_parts(arrays):
            file.write_array(part.__array_interface__["data"][0], part.nbytes, Place())


def save(
    tensor_dict: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The bytes of a safetensors file of these arrays.

    data = nvm_gpu.numpy.save({"weight": weight})
    """
    header, arrays = _saving.plan(tensor_dict, metadata, _dtype_of)
    return b"".join([header, *(_as_bytes(part).data for part in _contiguous_parts(arrays))])
