"""Listing and loading whole tensors, for any array library."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from . import _dtypes, _formats, _libraries, _native
from ._drive import Drive
from ._dtypes import DType
from ._errors import InvalidError
from ._layout import Layout, Slice
from ._paths import OneName, path_text
from ._tensors import Place

Slices = Mapping[str, Slice] | Callable[[str, tuple[int, ...]], Slice | None]
Progress = Callable[[int, int], object]
Report = Callable[[int], object] | None
"""It gets the bytes that have newly arrived."""
_Key = TypeVar("_Key")


class _TypeAndShape(NamedTuple):
    dtype: str
    """As `Table.dtype` gives it."""
    shape: tuple[int, ...]


class TensorInfo(_TypeAndShape):
    """One tensor of a file. It unpacks into its `dtype` and its `shape`."""

    file: str
    """The file or drive that has it."""
    offset: int
    """The byte of that file at which it starts."""
    nbytes: int


class Tensors(dict[str, TensorInfo]):
    """The tensors of a file or a model, by name."""

    metadata: dict[str, str]
    """That of its safetensors files together."""


class Memory(NamedTuple):
    """A contiguous array."""

    array: Any
    address: int
    place: Place


Allocate = Callable[[tuple[int, ...], DType], Memory]
Read = Callable[[Iterable[tuple[Layout, Memory]], Report], None]


def read(
    origin: _native.Checkpoint | _native.Drive,
    targets: Iterable[tuple[Layout, Memory]],
    report: Report,
) -> None:
    """Fills each array with the items of its layout."""
    # Only numbers are kept. Further objects for each array would set off the garbage collector.
    described, owners = defaultdict[Place, list[Any]](list), []
    for layout, memory in targets:
        if layout.strides is None:
            described[memory.place].append((layout.offset, layout.size, (), memory.address))
        else:
            dimensions = layout.dimensions()
            described[memory.place].append(
                (layout.offset, layout.dtype.size, dimensions, memory.address)
            )
        owners.append(memory.array)
    for place, arrays in described.items():
        _native.load(origin, arrays, place, owners, report and _increments(report))


class Checkpoint:
    """The tensors of a file, a folder, an index or a drive."""

    def __init__(self, path: OneName | Drive, variant: str | None = None) -> None:
        location = path._native if isinstance(path, Drive) else path_text(path)
        self.native = _native.Checkpoint(location, variant, _libraries.describe)
        self._process = os.getpid()

    def layout(self, name: str) -> Layout:
        dtype, shape, strides, address, file, _ = self.native.tensor(name)
        order = None if strides is None else tuple(strides)
        layout = Layout(address, tuple(shape), _dtypes.from_header(dtype), None, order)
        return _formats.require_dtype(file, layout)

    def layouts(self, names: Iterable[str] | None, slices: Slices | None) -> dict[str, Layout]:
        """What is to be loaded of each of those tensors, or of all."""
        if isinstance(names, str):
            raise TypeError("names must be a list of names, not one string")
        layouts = {
            name: self.layout(name) for name in (self.native.names() if names is None else names)
        }
        if slices is None:
            return layouts
        for name in slices if isinstance(slices, Mapping) else ():
            if name not in layouts:
                raise ValueError(f"slices has {name!r}, which is not among the tensors to load")
        for name, layout in layouts.items():
            index = slices(name, layout.shape) if callable(slices) else slices.get(name)
            if index is not None:
                layouts[name] = layout.take(index, name)
        return layouts

    def read(self, targets: Iterable[tuple[Layout, Memory]], report: Report) -> None:
        """Fills each array with the items of its layout. A forked child may do so too."""
        if self._process != os.getpid():
            self.native, self._process = self.native.open_in_child(), os.getpid()
        read(self.native, targets, report)

    def load(
        self, layouts: Mapping[_Key, Layout], allocate: Allocate, progress: Progress | None = None
    ) -> dict[_Key, Any]:
        """Each of `layouts` in a new array."""
        arrays = {}

        def targets() -> Iterator[tuple[Layout, Memory]]:
            for name, layout in layouts.items():
                memory = allocate(layout.shape, layout.dtype)
                arrays[name] = memory.array
                yield layout, memory

        self.read(targets(), totals(progress, layouts.values()))
        return arrays

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.native.close()


def _increments(report: Callable[[int], object]) -> Progress:
    last = 0

    def progress(done: int, total: int) -> None:
        nonlocal last
        report(done - last)
        last = done

    return progress


def totals(progress: Progress | None, layouts: Iterable[Layout]) -> Report:
    """Turns the increments of any number of reads into calls of `progress` for all of `layouts`."""
    if progress is None:
        return None
    done, total = 0, sum(layout.size for layout in layouts)

    def report(more: int) -> None:
        nonlocal done
        done += more
        progress(done, total)

    return report


def tensors(path: OneName | Drive, *, variant: str | None = None) -> Tensors:
    """The dtype, shape, file, offset and size of each tensor in a file, a folder or an index.

    It reads only headers. The one array of an .npy file has the name "".

        for name, (dtype, shape) in nvm_gpu.tensors("model/").items():
            print(name, dtype, shape)
    """
    found = Tensors()
    with Checkpoint(path, variant) as checkpoint:
        for name, layout in checkpoint.layouts(None, None).items():
            info = found[name] = TensorInfo(layout.dtype.name, layout.shape)
            info.file, info.offset = checkpoint.native.tensor(name)[4:]
            info.nbytes = layout.size
        found.metadata = checkpoint.native.metadata() or {}
    return found


def from_bytes(data: bytes, allocate: Allocate, as_bytes: Callable[[Any], Any]) -> dict[str, Any]:
    """Each tensor of a file's `data` in a new array, whose memory `as_bytes` shows."""
    data = bytes(memoryview(data)) if not isinstance(data, bytes) else data
    contents = _native.read_header(data, None)
    if not isinstance(contents, _native.Contents):
        raise InvalidError("the data has no safetensors header")
    arrays, view = {}, memoryview(data)
    for name in contents.names():
        layout = _formats.require_dtype("the data", _formats.shards_of(contents, name)[0])
        arrays[name] = allocate(layout.shape, layout.dtype).array
        if layout.size:
            memoryview(as_bytes(arrays[name]))[:] = view[layout.offset :][: layout.size]
    return arrays


def check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise InvalidError(f"backend must be 'mmap' or 'pread', not {backend!r}")
