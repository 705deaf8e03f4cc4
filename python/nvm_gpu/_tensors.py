"""Borrowing arrays by DLPack, making new ones, and finding the caller's stream.

PyTorch, CuPy and JAX are never imported here: whoever has one of their arrays has done that.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from . import _dtypes, _native
from ._dtypes import DType

# Values of DLPack's `stream` argument. CUDA gives the first the same meaning.
LEGACY_STREAM = 1
NO_WAIT = -1
_GPU_TYPES = (2, 13)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Place(NamedTuple):
    """Where work runs: on a GPU and one of its streams, or on the CPU."""

    device: int | None = None
    stream: int = 0

    def __str__(self) -> str:
        return "the CPU" if self.device is None else f"GPU {self.device}"


_CPU = Place()


class Borrowed(NamedTuple):
    tensor: _native.Tensor
    dtype: DType


def _library(array: object, name: str, kind: str) -> Any:
    """The module `name`, if the array is of its class `kind`."""
    module = sys.modules.get(name)
    return module if isinstance(array, getattr(module, kind, ())) else None


def untraced(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Has torch.compile run `call` between two graphs, since it fails on tracing DLPack."""
    disabled: list[Callable[_Arguments, _Result]] = []

    @functools.wraps(call)
    def wrapper(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if not disabled and hasattr(dynamo := sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(dynamo.disable(call))  # type: ignore[union-attr]
        return (disabled[0] if disabled else call)(*arguments, **options)

    return wrapper


def library_of(array: object) -> Any:
    """PyTorch or CuPy if it is their array, and otherwise NumPy."""
    return _library(array, "torch", "Tensor") or _library(array, "cupy", "ndarray") or np


def jax_of(array: object) -> Any:
    """JAX if it is its array, and otherwise None."""
    return _library(array, "jax", "Array")


def empty_jax_array(jax: Any, indices: Any, row: tuple[int, ...], dtype: DType) -> Any:
    """A new array with a `row` for each of `indices`, beside those.

    JAX takes its arrays to be constant, and knows no stream of ours. So this one must be filled,
    and that waited for, before anyone else sees it.
    """
    if isinstance(indices, jax.core.Tracer):
        raise TypeError(
            "a gather cannot be traced by JAX\n"
            "help: call it outside jit, or through jax.experimental.io_callback"
        )
    own = _dtypes.to_numpy(dtype)
    if jax.dtypes.canonicalize_dtype(own) != own:
        raise TypeError(
            f"JAX has no {dtype.name} unless it is asked to\n"
            'help: call jax.config.update("jax_enable_x64", True)'
        )
    return jax.numpy.empty((*indices.shape, *row), own, device=indices.device)


def as_array(value: Any) -> Any:
    """The value, or if it has only the buffer protocol, a NumPy array of its memory."""
    if hasattr(value, "__dlpack_device__"):
        return value
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        return value


def contiguous(array: Any) -> Any:
    """The array, or a copy in C's order if it is not, and its library can make one."""
    if isinstance(array, np.ndarray):
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    if _library(array, "torch", "Tensor"):
        return array.detach().resolve_conj().resolve_neg().contiguous()
    if _library(array, "cupy", "ndarray"):
        with array.device:
            return array.astype(array.dtype, order="C", copy=False)
    return array


def place_of(array: Any, what: str) -> Place:
    """The array's device, and its library's current stream there."""
    if isinstance(array, np.ndarray):
        return _CPU
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(
            f"{what} must be an array of PyTorch, CuPy, NumPy or another library with DLPack, "
            f"not {type(array).__name__}"
        )
    kind, device = array.__dlpack_device__()
    if kind not in _GPU_TYPES:
        return _CPU
    stream = 0
    if torch := _library(array, "torch", "Tensor"):
        stream = torch.cuda.current_stream(device).cuda_stream
    elif cupy := _library(array, "cupy", "ndarray"):
        with array.device:
            stream = cupy.cuda.get_current_stream().ptr
    return Place(device, stream or LEGACY_STREAM)


def _export(array: Any, stream: int | None) -> _native.Tensor:
    return _native.Tensor(array.__dlpack__(stream=stream, max_version=(1, 1)))


def _borrow_numpy(array: np.ndarray[Any, Any], what: str, writable: bool) -> Borrowed:
    dtype = _dtypes.of_numpy(array.dtype, what)
    if writable and not array.flags.writeable:
        raise ValueError(f"{what} is read-only")
    # NumPy cannot export the types of ml_dtypes.
    if array.dtype.kind not in "iuc":
        array = array.view(f"u{dtype.size}")
    return Borrowed(_export(array, None), dtype)


def borrow(
    array: Any, place: Place, what: str, *, writable: bool, beside: str = "the output"
) -> Borrowed:
    """Takes the array for work at `place`, which then comes after its library's own."""
    own = place_of(array, what)
    if own.device != place.device:
        raise ValueError(f"{what} is on {own}, but {beside} is on {place}")
    if isinstance(array, np.ndarray):
        return _borrow_numpy(array, what, writable)
    stream = None if place.device is None else place.stream
    torch, cupy = _library(array, "torch", "Tensor"), _library(array, "cupy", "ndarray")
    # A parameter may be filled. Autograd would not know of a write to what it has computed.
    if (
        torch
        and array.requires_grad
        and not (writable and array.grad_fn and torch.is_grad_enabled())
    ):
        array = array.detach()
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
    if torch and writable:
        # Autograd must know that a value which it has saved is gone.
        torch.autograd.graph.increment_version(array)
    return Borrowed(tensor, _dtypes.BY_DLPACK[tensor.dtype])


def empty_beside(indices: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """A new array of the library and on the device that `indices` has."""
    if isinstance(indices, np.ndarray):
        return np.empty(shape, _dtypes.to_numpy(dtype))
    if torch := _library(indices, "torch", "Tensor"):
        return torch.empty(shape, dtype=_dtypes.to_torch(torch, dtype), device=indices.device)
    if cupy := _library(indices, "cupy", "ndarray"):
        with indices.device:
            return cupy.empty(shape, _dtypes.to_numpy(dtype))
    raise TypeError(f"cannot make an array like a {type(indices).__name__}; pass out=")


def indices_for(indices: Any, out: Any) -> Any:
    """The indices, or a contiguous copy on the GPU of `out`, if their library can make one."""
    if isinstance(indices, (list, tuple, range)):
        indices = np.asarray(indices, dtype=None if len(indices) else np.int64)
    elif isinstance(indices, (int, np.integer)):
        indices = np.asarray(indices)
    may_be_on_gpu = not (out is None or isinstance(out, np.ndarray))
    if may_be_on_gpu and place_of(indices, "the index array").device is None:
        if (torch := _library(out, "torch", "Tensor")) and out.is_cuda:
            own = indices if torch.is_tensor(indices) else np.array(indices, order="C")
            indices = torch.as_tensor(own).to(out.device)
        elif cupy := _library(out, "cupy", "ndarray"):
            with out.device:
                indices = cupy.asarray(np.asarray(indices))
    return (
        contiguous(indices)
        if isinstance(indices, np.ndarray) or getattr(indices, "ndim", 0) > 1
        else indices
    )


def borrow_integers(array: Any, place: Place, what: str, beside: str) -> _native.Tensor:
    """`what` is in the plural. `beside` is the array whose `place` it is."""
    borrowed = borrow(
        array,
        place,
        "the index array" if what == "indices" else f"the list of {what}",
        writable=False,
        beside=beside,
    )
    if "int" not in borrowed.dtype.name:
        raise TypeError(f"{what} must be integers, not {borrowed.dtype.name}")
    return borrowed.tensor


def repeated(number: int, like: Any) -> Any:
    """An array of the shape, the library and the device of `like`, with `number` in every place."""
    library = library_of(like)
    with like.device if _library(like, "cupy", "ndarray") else contextlib.nullcontext():
        return library.full_like(like, number, dtype=library.int64)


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
