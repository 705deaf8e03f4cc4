"""Rows on a drive, gathered by indices that stay on the GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _formats, _native, _registry, _tensors
from ._array import Counts, size_of
from ._drive import DataPath, Drive, Name, PageCache
from ._info import Info, Stats
from ._numbers import signed, unsigned


def _is_compiling(torch: Any) -> bool:
    """The operator needs PyTorch 2.4."""
    return hasattr(torch.library, "custom_op") and torch.compiler.is_compiling()


class Table:
    """An array on a drive, whose first dimension counts rows. `Table.open` makes one.

    Threads may share it. A forked child cannot use it, but a pickled one opens again.
    """

    _drive: Drive
    _owns_drive: bool
    _options: dict[str, Any]
    _layout: _formats.Layout
    _native: _native.Table
    _number: int

    def __init__(self) -> None:
        raise TypeError("a Table is made by Table.open")

    @classmethod
    def open(
        cls,
        path: Name | Drive,
        *,
        name: str | None = None,
        dtype: Any = None,
        shape: Sequence[int] | None = None,
        offset: int = 0,
        cache: int | str | None = None,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: int | str | None = None,
    ) -> Table:
        """Opens an .npy file, the tensor `name` of a safetensors file, or raw rows.

        Raw rows need `dtype` and `shape`, whose first extent may be -1. `offset` is the byte at
        which they start, or at which a file's image does on a raw drive. `path` is what
        `nvm_gpu.open` takes, or a `Drive`, which several tables can share.

        `cache` is the GPU memory that may keep rows for later gathers, as in "8GiB", on each GPU
        that gathers. The other options are those of `nvm_gpu.open`.
        """
        if (dtype is None) != (shape is None):
            raise ValueError("raw rows need both dtype= and shape=")
        if name is not None and dtype is not None:
            raise ValueError("name= is for safetensors, and dtype= and shape= are for raw rows")
        if shape is not None and not isinstance(shape, Sequence):
            raise TypeError(f"shape must be a sequence of integers, not {type(shape).__name__}")
        offset = unsigned("offset", offset)
        cache = None if cache is None else size_of("cache", cache)
        if not isinstance(path, Drive):
            drive = Drive(
                path, threads=threads, data_path=data_path, page_cache=page_cache, pin=pin
            )
        elif (threads, data_path, page_cache, pin) == (None, "auto", "auto", None):
            drive = path
        else:
            raise ValueError("threads=, data_path=, page_cache= and pin= are the open Drive's own")
        table = cls.__new__(cls)
        table._open(drive, name, dtype, shape, offset, cache)
        table._owns_drive = drive is not path
        return table

    def _open(
        self,
        drive: Drive,
        name: str | None,
        dtype: Any,
        shape: Sequence[int] | None,
        offset: int,
        cache: int | None,
    ) -> None:
        self._options = {
            "name": name,
            "dtype": dtype,
            "shape": shape,
            "offset": offset,
            "cache": cache,
        }
        self._drive, self._number = drive, _registry.register(self)
        if shape is None:
            self._layout = _formats.described(drive, offset, name)
        else:
            self._layout = _formats.raw(drive, offset, dtype, shape)
            self._options.update(dtype=self.dtype, shape=self.shape)
        header = (offset, self._layout.header_end) if shape is None else None
        extent = self._layout.offset, self._layout.row_size, len(self)
        self._native = _native.Table(drive._native, *extent, cache, header)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self._layout.shape

    @property
    def dtype(self) -> str:
        """The type of an item, by its name in NumPy and PyTorch: "float32", "bfloat16"."""
        return self._layout.dtype.name

    @functools.cached_property
    def _dense(self) -> Callable[..., Any]:
        from ._torch import DenseGather

        return DenseGather(self._native, self.dtype, self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def gather(
        self, indices: Any, out: Any = None, *, check: bool = True, padding_index: int | None = None
    ) -> Any:
        """The rows that `indices` name, in an array of shape `indices.shape + table.shape[1:]`.

        That is `out`, or a new array of the same library and device as `indices`. `out` may be a
        slice of rows or columns. On a GPU the gather runs on the current stream of its library.
        `padding_index`, which need not name a row, gives zeros.

        A failure raises before this returns. With `check=False` a gather on a GPU does not wait,
        and its failure is raised by this table's `check`, `close` or next gather that waits. Such
        a gather can be captured in a CUDA graph.
        """
        padding = None if padding_index is None else signed("padding_index", padding_index)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(indices, torch.Tensor):
            if _is_compiling(torch):
                from ._torch_operator import gather_traced

                return gather_traced(self, indices, out, bool(check), padding)
            if (dense := self._dense(indices, out, bool(check), padding, True)) is not None:
                return dense
        self._native.ensure_open()
        if isinstance(indices, (list, tuple, range)):
            indices = np.asarray(indices, dtype=None if len(indices) else np.int64)
        indices = _tensors.indices_for(indices, out)
        if out is None:
            place = _tensors.place_of(indices, "the index array")
        else:
            place = _tensors.place_of(out, "the output")
        wanted = _tensors.borrow(indices, place, "the index array", writable=False)
        if "int" not in wanted.dtype.name:
            raise TypeError(f"indices must be integers, not {wanted.dtype.name}")
        layout, shape = self._layout, (*wanted.tensor.shape, *self.shape[1:])
        if out is None:
            out = _tensors.empty_beside(indices, shape, layout.dtype)
        rows = _tensors.borrow(out, place, "the output", writable=True)
        if rows.dtype != layout.dtype:
            raise TypeError(f"the output is {rows.dtype.name}, but the table is {self.dtype}")
        if tuple(rows.tensor.shape) != shape:
            raise ValueError(f"the output has shape {tuple(rows.tensor.shape)}, not {shape}")
        self._native.gather(wanted.tensor, rows.tensor, place.stream, bool(check), padding)
        return out

    def check(self) -> None:
        """Waits for the gathers of all tables on its drive, and raises this table's failure.

        If any is in a CUDA graph, it waits for all work on that GPU, and readies the graph for more
        replays.
        """
        self._native.check()

    def cache_counts(self) -> Counts:
        """What its cache has done so far, on all GPUs together. It raises if it has no `cache`."""
        return Counts(*self._native.cache_counts())

    def stats(self) -> Stats:
        """Where its rows have come from, in the gathers on GPUs that have ended."""
        return Stats(*self._native.stats())

    def warm(self, device: int | None = None) -> None:
        """Reads it into the page cache now, if it is in a file. It raises if it does not fit.

        It also pins it, as far as the budget allows, for the GPU `device`, or else for one that has
        gathered from it.
        """
        self._native.warm(None if device is None else unsigned("device", device, 32))

    def info(self) -> Info:
        """The path of its gathers on a GPU, why it was chosen, and any warnings."""
        return Info(*self._native.info())

    def close(self) -> None:
        """Frees its cache, and closes the drive unless it was passed in. It raises as `check`."""
        try:
            self._native.close()
        finally:
            if self._owns_drive:
                self._drive.close()

    def __enter__(self) -> Table:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._drive, self._owns_drive, self._options, self.dtype, self.shape

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        drive, owns_drive, options, dtype, shape = state
        self._open(drive, **options)
        self._owns_drive = owns_drive
        if (self.dtype, self.shape) != (dtype, shape):
            raise ValueError(
                f"{drive.name} has changed: the table was {dtype} {shape} when it was pickled, "
                f"and is now {self.dtype} {self.shape}"
            )

    def __repr__(self) -> str:
        return f"<nvm_gpu.Table {self.dtype} {self.shape} on {self._drive.name!r}>"
