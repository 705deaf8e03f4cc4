"""Rows on a drive, gathered by indices that stay on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _arrays, _formats
from ._drive import Drive, Name
from ._numbers import unsigned


class Table:
    """An array on a drive, whose first dimension counts rows. `Table.open` makes one.

    Threads may share it. A forked child cannot use it, but a pickled one opens again.
    """

    _drive: Drive
    _owns_drive: bool
    _options: dict[str, Any]
    _layout: _formats.Layout
    _closed: bool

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
    ) -> Table:
        """Opens an .npy file, the tensor `name` of a safetensors file, or raw rows.

        Raw rows need `dtype` and `shape`, whose first extent may be -1. `offset` is the byte at
        which they start, or at which a file's image does on a raw drive. `path` is what
        `nvm_gpu.open` takes, or a `Drive`, which several tables can share.
        """
        if (dtype is None) != (shape is None):
            raise ValueError("raw rows need both dtype= and shape=")
        if name is not None and dtype is not None:
            raise ValueError("name= is for safetensors, and dtype= and shape= are for raw rows")
        if shape is not None and not isinstance(shape, Sequence):
            raise TypeError(f"shape must be a sequence of integers, not {type(shape).__name__}")
        offset = unsigned("offset", offset)
        table = cls.__new__(cls)
        table._options = {"name": name, "dtype": dtype, "shape": shape, "offset": offset}
        table._drive = drive = path if isinstance(path, Drive) else Drive(path)
        table._owns_drive, table._closed = drive is not path, False
        if shape is None:
            table._layout = _formats.described(drive, offset, name)
        else:
            table._layout = _formats.raw(drive, offset, dtype, shape)
            table._options.update(dtype=table.dtype, shape=table.shape)
        return table

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and then the shape of one."""
        return self._layout.shape

    @property
    def dtype(self) -> str:
        """The type of an item, by its name in NumPy and PyTorch: "float32", "bfloat16"."""
        return self._layout.dtype.name

    def __len__(self) -> int:
        return self.shape[0]

    def gather(self, indices: Any, out: Any = None, *, check: bool = True) -> Any:
        """The rows that `indices` name, in an array of shape `indices.shape + table.shape[1:]`.

        That is `out`, or a new array of the same library and device as `indices`. `out` may be a
        slice of rows or columns. On a GPU the gather runs on the current stream of its library.

        A failure raises before this returns. With `check=False` a gather on a GPU does not wait,
        and its failure is raised by the next such call on the drive that does, such as `check`.
        """
        self._require_open()
        if isinstance(indices, (list, tuple, range)):
            indices = np.asarray(indices, dtype=None if len(indices) else np.int64)
        if out is None:
            place = _arrays.place_of(indices, "the index array")
        else:
            place = _arrays.place_of(out, "the output")
        wanted = _arrays.borrow(indices, place, "the index array", writable=False)
        if "int" not in wanted.dtype.name:
            raise TypeError(f"indices must be integers, not {wanted.dtype.name}")
        layout, shape = self._layout, (*wanted.tensor.shape, *self.shape[1:])
        if out is None:
            out = _arrays.empty_beside(indices, shape, layout.dtype)
        rows = _arrays.borrow(out, place, "the output", writable=True)
        if rows.dtype != layout.dtype:
            raise TypeError(f"the output is {rows.dtype.name}, but the table is {self.dtype}")
        if tuple(rows.tensor.shape) != shape:
            raise ValueError(f"the output has shape {tuple(rows.tensor.shape)}, not {shape}")
        extent = layout.offset, layout.row_size, len(self)
        self._drive._native.gather(extent, wanted.tensor, rows.tensor, place.stream, bool(check))
        return out

    def check(self) -> None:
        """Waits for the unchecked gathers of all tables on its drive, and raises if any failed."""
        self._require_open()
        self._drive._native.check()

    def close(self) -> None:
        """Closes the drive, unless it was passed in. That raises as `check` does."""
        self._closed = True
        if self._owns_drive:
            self._drive.close()

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("the table is closed")
        self._drive._native.require_open()

    def __enter__(self) -> Table:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._drive, self._owns_drive, self._options, self.dtype, self.shape

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        drive, owns_drive, options, dtype, shape = state
        vars(self).update(vars(Table.open(drive, **options)), _owns_drive=owns_drive)
        if (self.dtype, self.shape) != (dtype, shape):
            raise ValueError(
                f"{drive.name} has changed: the table was {dtype} {shape} when it was pickled, "
                f"and is now {self.dtype} {self.shape}"
            )

    def __repr__(self) -> str:
        return f"<nvm_gpu.Table {self.dtype} {self.shape} on {self._drive.name!r}>"
