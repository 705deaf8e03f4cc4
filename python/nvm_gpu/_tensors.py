"""Borrowing arrays by DLPack, making new ones, and finding the caller's stream.

PyTorch and CuPy are never imported here: whoever has one of their arrays has done that.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from . import _dtypes, _native
from ._dtypes import DType

# Values of DLPack's `stream` argument. CUDA gives the first the same meaning.
LEGACY_STREAM = 1
NO_WAIT = -1
_GPU_TYPES = (2, 13)


class Place(NamedTuple):
    """Where work runs: on a GPU and one of its streams, or on the CPU."""

    device: int | None = None
    stream: int = 0

    def __str__(self) -> str:
        return "the CPU" if self.device is None else f"GPU {self.device}"


class Borrowed(NamedTuple):
    tensor: _native.Tensor
    dtype: DType


def _library(array: object, name: str, kind: str) -> Any:
    """The module `name`, if the array is of its class `kind`."""
    module = sys.modules.get(name)
    return module if isinstance(array, getattr(module, kind, ())) else None


def place_of(array: Any, what: str) -> Place:
    """The array's device, and its library's current stream there."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(
            f"{what} must be an array of PyTorch, CuPy, NumPy or another library with DLPack, "
            f"not {type(array).__name__}"
        )
    kind, device = array.__dlpack_device__()
    if kind not in _GPU_TYPES:
        return Place()
    stream = 0
    if torch := _library(array, "torch", "Tensor"):
        stream = torch.cuda.current_stream(device).cuda_stream
    elif cupy := _library(array, "cupy", "ndarray"):
        with array.device:
            stream = cupy.cuda.get_current_stream().ptr
    return Place(device, stream or LEGACY_STREAM)


def _export(array: Any, stream: int | None) -> _native.Tensor:
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        # It is from before DLPack 1.0.
        capsule = array.__dlpack__(stream=stream)
    return _native.Tensor(capsule)


def _borrow_numpy(array: np.ndarray[Any, Any], what: str, writable: bool) -> Borrowed:
    dtype = _dtypes.parse(array.dtype, what)
    if not array.flags.writeable:
        if writable:
            raise ValueError(f"{what} is read-only")
        # NumPy before 2.1 cannot export it.
        array = array.copy()
    # Nor can any NumPy export the types of ml_dtypes.
    if array.dtype.kind not in "iuc":
        array = array.view(f"u{dtype.size}")
    return Borrowed(_export(array, None), dtype)


def borrow(array: Any, place: Place, what: str, *, writable: bool) -> Borrowed:
    """Takes the array for work at `place`, which then comes after its library's own."""
    own = place_of(array, what)
    if own.device != place.device:
        raise ValueError(f"{what} is on {own}, but the output is on {place}")
    if isinstance(array, np.ndarray):
        return _borrow_numpy(array, what, writable)
    stream = None if place.device is None else place.stream
    torch, cupy = _library(array, "torch", "Tensor"), _library(array, "cupy", "ndarray")
    if stream is not None and own == place and (torch or cupy):
        stream = NO_WAIT
    # Both want the array's GPU to be the current one.
    if torch and place.device is not None:
        with torch.cuda.device(place.device):
            tensor = _export(array, stream)
    elif cupy:
        with array.device:
            tensor = _export(array, stream)
    else:
        tensor = _export(array, stream)
    if tensor.dtype not in _dtypes.BY_DLPACK:
        raise ValueError(f"{what} has a dtype that is not supported: {array.dtype}")
    return Borrowed(tensor, _dtypes.BY_DLPACK[tensor.dtype])


def empty_beside(indices: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """A new array of the library and on the device that `indices` has."""
    if torch := _library(indices, "torch", "Tensor"):
        if not hasattr(torch, dtype.name):
            raise TypeError(f"PyTorch {torch.__version__} has no {dtype.name}")
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=indices.device)
    if cupy := _library(indices, "cupy", "ndarray"):
        with indices.device:
            return cupy.empty(shape, _dtypes.to_numpy(dtype))
    if isinstance(indices, np.ndarray):
        return np.empty(shape, _dtypes.to_numpy(dtype))
    raise TypeError(f"cannot make an array like a {type(indices).__name__}; pass out=")


def indices_for(indices: Any, out: Any) -> Any:
    """The indices, or a contiguous copy on the GPU of `out`, if their library can make one."""
    if out is not None and place_of(indices, "the index array").device is None:
        if (torch := _library(out, "torch", "Tensor")) and out.is_cuda:
            own = indices if torch.is_tensor(indices) else np.array(indices, order="C")
            indices = torch.as_tensor(own).to(out.device)
        elif cupy := _library(out, "cupy", "ndarray"):
            with out.device:
                indices = cupy.asarray(np.asarray(indices))
    if _library(indices, "torch", "Tensor"):
        return indices.contiguous() if indices.ndim > 1 else indices
    if _library(indices, "cupy", "ndarray") and indices.ndim > 1:
        with indices.device:
            return indices.astype(indices.dtype, order="C", copy=False)
    if isinstance(indices, np.ndarray):
        return np.require(indices, requirements=["C", "ALIGNED"])
    return indices


def current_streams(device: int) -> list[Any]:
    """CuPy's and PyTorch's current streams on a GPU, since a kernel may come from either."""
    streams = []
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(device):
            streams.append(cupy.cuda.get_current_stream())
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(device))
    return streams


def stream_handle(stream: Any) -> int:
    """From a stream of either library, or a handle."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle
