"""Moving PyTorch's tensors from and to files."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from . import _dtypes, _native, _saving, _tensors
from ._checkpoint import Allocate, Memory, Read, Report
from ._layout import Layout

Device: TypeAlias = str | int | torch.device | None

# Tensors that must be converted are read in groups of at most about this size and number.
_STAGED_BYTES = 64 << 20
_STAGED_TENSORS = 256


def _place(device: torch.device) -> _tensors.Place:
    if device.type == "cpu":
        return _tensors.Place()
    if device.type != "cuda":
        raise ValueError(f"a tensor must be on the CPU or on a CUDA GPU, not on {device}")
    stream = torch.cuda.current_stream(device)
    return _tensors.Place(stream.device.index, stream.cuda_stream or _tensors.LEGACY_STREAM)


def allocator(device: Device) -> Allocate:
    """Makes tensors on `device`, for work on the stream that is current now."""
    target = torch.device("cpu" if device is None else device)
    place = _place(target)

    def allocate(shape: tuple[int, ...], dtype: _dtypes.DType) -> Memory:
        tensor = torch.empty(shape, dtype=_dtypes.to_torch(torch, dtype), device=target)
        return Memory(tensor, tensor.data_ptr(), place)

    return allocate


def reserve(layouts: Iterable[Layout], device: Device) -> None:
    """Leaves one block in PyTorch's cache for all large tensors, which is quicker than one each."""
    if device is not None and torch.device(device).type == "cuda":
        # Its allocator rounds to 512 bytes, and keeps tensors of up to 1 MiB elsewhere.
        wanted = sum(it.size + 512 for it in layouts if it.size > 1 << 20)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if unused < wanted:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                torch.empty(wanted - unused, dtype=torch.uint8, device=device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its own memory has its items."""
    is_own = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return (
        is_own
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory has its items as a file does."""
    return is_plain(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def as_bytes(tensor: torch.Tensor) -> Any:
    """A NumPy array of the memory of a contiguous tensor on the CPU."""
    return tensor.reshape(-1).view(torch.uint8).numpy()


def fill(read: Read, targets: Iterable[tuple[Layout, torch.Tensor]], report: Report) -> None:
    """Does `tensor.copy_` with the items of each layout, and where it can with no second copy."""
    in_place, groups, room = [], list[list[tuple[Layout, torch.Tensor]]](), 0
    places: dict[torch.device, _tensors.Place] = {}
    allocators: dict[torch.device, Allocate] = {}
    for layout, tensor in targets:
        if (device := tensor.device) not in places:
            # A tensor on any other kind of device is filled from the CPU.
            own = device if device.type == "cuda" else torch.device("cpu")
            places[device], allocators[device] = _place(own), allocator(own)
        is_same = tensor.dtype == getattr(torch, layout.dtype.name, None)
        if is_same and device.type in ("cpu", "cuda") and _is_dense(tensor):
            in_place.append((layout, Memory(tensor, tensor.data_ptr(), places[device])))
            continue
        if layout.size > room or not groups or len(groups[-1]) == _STAGED_TENSORS:
            groups.append([])
            room = _STAGED_BYTES
        groups[-1].append((layout, tensor))
        room -= layout.size
    # Autograd must know that a value which it has saved is gone.
    torch.autograd.graph.increment_version([memory.array for _, memory in in_place])
    read(in_place, report)
    with torch.no_grad():
        for group in groups:
            staged = [(it, allocators[to.device](it.shape, it.dtype)) for it, to in group]
            read(staged, report)
            for (_, tensor), (_, memory) in zip(group, staged, strict=True):
                tensor.copy_(memory.array)
            del staged, memory


def dtype_to_save(name: str, tensor: object) -> _dtypes.DType:
    """Checks that the tensor `name` can be saved."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
    if not is_plain(tensor):
        raise ValueError(f"{name!r} is sparse, distributed or of another special kind")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and so has no data")
    return _dtypes.parse(tensor.dtype, repr(name))


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor, or else small copies of its parts, on the CPU or a CUDA GPU."""
    tensor = tensor.detach()
    if _is_dense(tensor) and tensor.device.type in ("cpu", "cuda"):
        yield tensor
        return
    for part in _saving.parts(tensor):
        part = part.resolve_conj().resolve_neg().contiguous()
        yield part if part.is_cuda else part.cpu()


class TensorWriter:
    """Appends tensors to a file, each after the work that was on its GPU's stream at first.

    The copies run on a stream of their own. So a save on one thread neither waits for the later
    steps of another, nor holds them up.
    """

    def __init__(self, file: _native.NewFile) -> None:
        self._file = file
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def catch_up(self) -> None:
        """Has the next tensors come after the work that is on their GPUs' streams now."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    def write(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda and tensor.device not in self._streams:
            self._streams[tensor.device] = torch.cuda.Stream(tensor.device)
            self.catch_up()
        stream = self._streams.get(tensor.device)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for part in dense_parts(tensor):
                self._file.write_array(part.data_ptr(), part.nbytes, _place(part.device))
