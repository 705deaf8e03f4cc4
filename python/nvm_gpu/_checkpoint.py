"""Loading and saving whole tensors, for any array library."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _formats, _model, _native, _safetensors, _source
from ._drive import Drive
from ._dtypes import DType
from ._layout import Layout
from ._paths import OneName, path_text
from ._tensors import Place

Slice = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]
Slices = Mapping[str, Slice] | Callable[[str, tuple[int, ...]], Slice | None]
Progress = Callable[[int, int], object]


class TensorInfo(NamedTuple):
    """One tensor of a file."""

    dtype: str
    """As `Table.dtype` gives it."""
    shape: tuple[int, ...]


class Tensors(dict[str, TensorInfo]):
    """The tensors of a file or a model, by name."""

    metadata: dict[str, str]
    """That of its safetensors files together."""


class Part(NamedTuple):
    """All or a slice of one tensor: runs of `length` bytes at `offsets` of a drive."""

    dtype: DType
    shape: tuple[int, ...]
    offsets: NDArray[np.int64]
    length: int

    @property
    def size(self) -> int:
        return len(self.offsets) * self.length


class Memory(NamedTuple):
    """A contiguous array."""

    array: Any
    address: int
    place: Place


def _part(name: str, layout: Layout, index: Slice | None) -> Part:
    keys: list[Any] = list(index) if isinstance(index, tuple) else [] if index is None else [index]
    if ... in keys:
        at = keys.index(...)
        keys[at : at + 1] = [slice(None)] * (len(layout.shape) - len(keys) + 1)
    if len(keys) > len(layout.shape):
        raise IndexError(f"{index} has too many indices for {name!r}, of shape {layout.shape}")
    keys += [slice(None)] * (len(layout.shape) - len(keys))
    try:
        picks: list[int | range] = [
            range(extent)[key] for extent, key in zip(layout.shape, keys, strict=True)
        ]
    except (IndexError, TypeError, ValueError) as error:
        raise type(error)(
            f"cannot take {index} of {name!r}, of shape {layout.shape}: {error}"
        ) from None
    shape = tuple(len(pick) for pick in picks if isinstance(pick, range))
    if 0 in shape:
        return Part(layout.dtype, shape, np.zeros(0, np.int64), 0)
    offsets = np.array([layout.offset], np.int64)
    length = stride = layout.dtype.size
    for extent, pick in zip(reversed(layout.shape), reversed(picks), strict=True):
        pick = pick if isinstance(pick, range) else range(pick, pick + 1)
        if length == stride and len(offsets) == 1 and pick.step == 1:
            offsets, length = offsets + pick.start * stride, len(pick) * stride
        else:
            offsets = np.add.outer(
                np.arange(pick.start, pick.stop, pick.step) * stride, offsets
            ).ravel()
        stride *= extent
    return Part(layout.dtype, shape, offsets, length)


class _File(NamedTuple):
    """One file of a model, and the tensors that are wanted of it."""

    size: int
    names: list[str]


class Checkpoint:
    """The tensors of a file, a folder, an index or a drive, or those of them that `names` lists."""

    def __init__(self, path: OneName | Drive, names: Iterable[str] | None = None) -> None:
        if isinstance(names, str):
            raise TypeError("names must be a list of names, not one string")
        self.layouts: dict[str, Layout] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[str, _File] = {}
        self._drive: Drive | None = None
        wanted = None if names is None else list(names)
        with ExitStack() as stack:
            if isinstance(path, Drive) or not _model.is_model(path_text(path)):
                self._drive = (
                    path if isinstance(path, Drive) else stack.enter_context(Drive(path, pin=0))
                )
                self._version = self._drive._native.version()
                self._add(self._drive._source(), wanted)
            else:
                self._add_model(path_text(path), wanted)
            self._stack = stack.pop_all()

    def _add(self, source: _source.Source, names: list[str] | None) -> None:
        contents = _formats.contents(source)
        self.metadata.update(contents.metadata)
        for name in contents.arrays if names is None else names:
            if name not in contents.arrays:
                raise _formats.no_such_tensor(source.name, name, list(contents.arrays))
            self.layouts[name] = _formats.require_dtype(source, contents.arrays[name](source))

    def _add_model(self, path: str, names: list[str] | None) -> None:
        files, by_file = _model.files(path), dict[str, list[str]]()
        for name in dict.fromkeys(files if names is None else names):
            if name not in files:
                raise _formats.no_such_tensor(path, name, list(files))
            by_file.setdefault(files[name], []).append(name)
        for file, own in sorted(by_file.items()):
            with _source.of_file(file) as source:
                self._files[file] = _File(source.size, own)
                self._add(source, own)

    def _open(self) -> Drive:
        """A model's files are joined, so that one call reads them all."""
        if self._drive is None:
            parts = [
                (path, (0, file.size), header)
                for path, file in self._files.items()
                for header in {self.layouts[name].header for name in file.names}
            ]
            drive, starts = Drive._join(functools.partial(_native.Drive.join, parts), pin=0)
            self._drive = self._stack.enter_context(drive)
            self._version = drive._native.version()
            start_of = {path: start for (path, _, _), start in zip(parts, starts, strict=True)}
            for path, file in self._files.items():
                for name in file.names:
                    layout = self.layouts[name]
                    self.layouts[name] = layout._replace(offset=start_of[path] + layout.offset)
        return self._drive

    def parts(self, slices: Slices | None) -> dict[str, Part]:
        """What is to be loaded of each tensor."""
        self._open()
        for name in slices if isinstance(slices, Mapping) else ():
            if name not in self.layouts:
                raise ValueError(f"slices has {name!r}, which is not among the tensors to load")

        def index(name: str, shape: tuple[int, ...]) -> Slice | None:
            return slices(name, shape) if callable(slices) else (slices or {}).get(name)

        return {name: _part(name, it, index(name, it.shape)) for name, it in self.layouts.items()}

    def read(
        self, targets: Iterable[tuple[Part, Memory]], progress: Callable[[int], object] | None
    ) -> None:
        """Fills each array with its part. `progress` gets the bytes that have newly arrived."""
        by_place: dict[Place, list[tuple[Part, Memory]]] = {}
        for part, memory in targets:
            by_place.setdefault(memory.place, []).append((part, memory))
        for place, own in by_place.items():
            arrays = [(part.offsets.tobytes(), part.length, to.address) for part, to in own]
            drive = self._open()._native
            _native.load(drive, arrays, place, own, progress and _increments(progress))
            # The headers and every read must all be of one version.
            drive.check_unchanged(self._version)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _increments(report: Callable[[int], object]) -> Progress:
    last = 0

    def progress(done: int, total: int) -> None:
        nonlocal last
        report(done - last)
        last = done

    return progress


def totals(progress: Progress | None, parts: Iterable[Part]) -> Callable[[int], object] | None:
    """Turns the increments of any number of reads into calls of `progress` for all of `parts`."""
    if progress is None:
        return None
    done, total = 0, sum(part.size for part in parts)

    def report(more: int) -> None:
        nonlocal done
        done += more
        progress(done, total)

    return report


def tensors(path: OneName | Drive) -> Tensors:
    """The dtype and shape of each tensor in a file, a model's folder or its index.

    It reads only headers. The one array of an .npy file has the name "".

        for name, (dtype, shape) in nvm_gpu.tensors("model/").items():
            print(name, dtype, shape)
    """
    with Checkpoint(path) as checkpoint:
        found = Tensors(
            (name, TensorInfo(it.dtype.name, it.shape)) for name, it in checkpoint.layouts.items()
        )
        found.metadata = checkpoint.metadata
    return found


def load(
    path: OneName | Drive,
    allocate: Callable[[tuple[int, ...], DType], Memory],
    names: Iterable[str] | None,
    slices: Slices | None,
    progress: Progress | None,
    reserve: Callable[[list[int]], None] | None = None,
) -> dict[str, Any]:
    """Each tensor in a new array from `allocate`. `reserve` first gets all their sizes."""
    with Checkpoint(path, names) as checkpoint:
        parts = checkpoint.parts(slices)
        if reserve:
            reserve([part.size for part in parts.values()])
        arrays = {name: allocate(part.shape, part.dtype) for name, part in parts.items()}
        checkpoint.read(
            zip(parts.values(), arrays.values(), strict=True), totals(progress, parts.values())
        )
    return {name: memory.array for name, memory in arrays.items()}


def save(
    tensors: Mapping[str, Any],
    path: OneName,
    metadata: Mapping[str, str] | None,
    describe: Callable[[str, Any], tuple[DType, Memory]],
) -> None:
    """Replaces a safetensors file. `describe` takes a name and a tensor."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("the tensors must be a dict whose keys are strings")
    described = [(name, *describe(name, tensor)) for name, tensor in tensors.items()]
    # Large items come first, so that every tensor is aligned with no gap, which the format forbids.
    described.sort(key=lambda it: (-it[1].size, it[0]))
    header = _safetensors.header_for(
        [(name, dtype, tuple(it.array.shape)) for name, dtype, it in described], metadata
    )
    arrays = [
        (it.address, math.prod(it.array.shape) * dtype.size, it.place) for _, dtype, it in described
    ]
    _native.save(os.fsdecode(path), header, arrays, described)


def check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise ValueError(f"backend must be 'mmap' or 'pread', not {backend!r}")
