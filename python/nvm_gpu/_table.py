"""Rows on a drive, gathered by indices that stay on the GPU."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import _dtypes, _formats, _indexing, _native, _shards, _tensors
from ._cached import CachedRows, closing_on_failure
from ._drive import DataPath, Drive, Name, PageCache
from ._errors import RowIndexError
from ._layout import Header, Layout
from ._numbers import Size, signed, size_of, unsigned
from ._paths import OneName, in_order, path_text
from ._shards import Shard
from ._stack import Row, Stack

_SLICE_PART_BYTES = 1 << 20
_OTHER_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".gguf", ".h5", ".arrow", ".parquet")


def _drive_options(
    writable: bool,
    threads: int | None,
    data_path: DataPath,
    page_cache: PageCache,
    pin: Size | None,
) -> dict[str, Any]:
    """Those that are not the default."""
    given = {
        "writable": writable or None,
        "threads": threads,
        "data_path": data_path,
        "page_cache": page_cache,
        "pin": pin,
    }
    return {key: value for key, value in given.items() if value is not None and value != "auto"}


class Table(CachedRows):
    """An array on a drive, whose first dimension counts rows.

    `Table.open`, `Table.concat` and `Table.create` make one. Threads may share it. A pickled one
    opens its path again, for reading. A forked child can gather from a read-only one on the CPU.
    """

    _options: dict[str, Any]
    _layout: Layout
    _row_shape: tuple[int, ...]
    _shards: list[Layout]

    def __init__(self) -> None:
        raise TypeError("a Table is made by Table.open")

    @classmethod
    def open(
        cls,
        path: Name | Drive,
        *,
        name: str | None = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        offset: int | None = None,
        cache: Size | None = None,
        stripe: bool = False,
        writable: bool = False,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: Size | None = None,
    ) -> Table:
        """Opens an .npy or .fbin file, the tensor `name` of a file or a model, or raw rows.

        `path` is what `nvm_gpu.open` takes, a model's folder or index, or a `Drive`, which several
        tables can share. Safetensors, .npz, torch.save, GGUF, Arrow and HDF5 files have names.

        Raw rows need `dtype` and `shape`, whose first extent may be -1. They start at `offset`.
        Without one they start after a header that agrees with them, and otherwise at 0, with a
        warning if a header is there. For a file's image on a drive, `offset` is where that starts.

        `cache` is the GPU memory that may keep rows for later gathers or acquires, as in "8GiB", on
        each GPU that makes any. The other options are those of `nvm_gpu.open`.
        """
        shape = _formats.as_shape(shape)
        offset = None if offset is None else unsigned("offset", offset)
        if (
            isinstance(path, (str, bytes, os.PathLike))
            and offset is None
            and (name or dtype is None)
        ):
            path, name = _formats.locator()(path_text(path), name)
        options = _drive_options(writable, threads, data_path, page_cache, pin)
        if isinstance(path, Drive) and options:
            raise ValueError(
                "writable=, threads=, data_path=, page_cache= and pin= are the open Drive's own"
            )
        drive = path if isinstance(path, Drive) else Drive(path, stripe=stripe, **options)
        table = cls.__new__(cls)
        table._owns_drive = drive is not path
        with closing_on_failure(drive if table._owns_drive else None):
            table._open(drive, name, dtype, shape, offset, cache)
        return table

    @classmethod
    def concat(
        cls,
        shards: OneName | Iterable[Shard] | Iterable[Table],
        *,
        name: str | None = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        offset: int | None = None,
        cache: Size | None = None,
        writable: bool = False,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: Size | None = None,
    ) -> Table:
        """Opens the rows of many files, in the order given, as one table.

        A shard is a file, or a pair of a file or a model and the name of a tensor in it. A pattern
        stands for the files that it matches, in numeric order: part-9 comes before part-10. The
        options are those of `Table.open`, and apply to each; raw shards' `shape` starts with -1.
        There may be 25,000 files. Of more than 32, those that are written must keep their names.

        The shards may instead be open tables. Those that share one `Drive`, such as a raw one, go
        on using it. The files of any others are opened again, with these options.

            table = Table.concat("features/part-*.npy")
        """
        listed = in_order(shards, "shards")
        rows = {
            "dtype": dtype,
            "shape": _formats.as_shape(shape),
            "offset": None if offset is None else unsigned("offset", offset),
        }
        options = _drive_options(writable, threads, data_path, page_cache, pin)
        if not any(isinstance(shard, Table) for shard in listed):
            listed = _shards.located(listed, name)
        elif not all(isinstance(shard, Table) for shard in listed):
            raise TypeError("the shards must be all tables, or all files")
        elif any(it is not None for it in (name, dtype, shape, offset)):
            raise ValueError("shards that are tables take no name=, dtype=, shape= or offset=")
        table = cls.__new__(cls)
        table._concat(listed, rows, options, cache)
        return table

    @staticmethod
    def stack(
        rows: Iterable[Row],
        *,
        cache: Size,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: Size | None = None,
    ) -> Stack:
        """Opens a table whose rows are each several tensors, wherever those lie in their files.

        A row maps names to tensors. A tensor is `(path, name)`, as for a shard, or
        `(path, name, index)` for one row of that, or a list of such parts, which are joined along
        their first dimension. A path may be a `Drive`, if all are that one. The options are those
        of `Table.open`.

            experts = Table.stack(
                [{"up": ("model/", f"{n}.up"), "down": ("model/", f"{n}.down")} for n in range(64)],
                cache="8GiB",
            )
        """
        return Stack(rows, cache, _drive_options(False, threads, data_path, page_cache, pin))

    @classmethod
    def create(
        cls,
        path: OneName,
        *,
        dtype: Any,
        shape: int | Sequence[int],
        cache: Size | None = None,
        **options: Any,
    ) -> Table:
        """Makes an .npy file of zeros, reserves its space, and opens it for writing.

        It raises if the file exists. The other options are those of `nvm_gpu.open`.

            table = Table.create("features.npy", dtype="float16", shape=(10**9, 128))
        """
        if dtype is None or shape is None:
            raise ValueError("a new table needs both dtype= and shape=")
        if os.fsdecode(path).lower().endswith(_OTHER_SUFFIXES):
            raise ValueError(
                f"a new table is an .npy file, which {os.fsdecode(path)} would not be taken for\n"
                "help: end its name with .npy; save_file writes safetensors"
            )
        known = _dtypes.parse(dtype, "the table")
        extents = tuple(
            unsigned("each extent of the table", extent, 63)
            for extent in _formats.as_shape(shape) or ()
        )
        if not extents:
            raise ValueError("a table needs at least one dimension")
        header = _native.npy_header(known.name, extents)
        drive = Drive.create(path, len(header) + math.prod(extents) * known.size, **options)
        table = cls.__new__(cls)
        table._owns_drive = True
        try:
            with closing_on_failure(drive):
                drive.write_from(header)
                table._open(drive, None, known.name, extents, None, cache)
        except BaseException:
            os.remove(drive.name)
            raise
        return table

    def _open(
        self,
        drive: Drive,
        name: str | None,
        dtype: Any,
        shape: Sequence[int] | None,
        offset: int | None,
        cache: Size | None,
    ) -> None:
        shards = _formats.table(drive._source(), name, dtype, shape, offset)
        self._options = {
            "name": name,
            "dtype": dtype,
            "shape": shape,
            "offset": offset,
            "cache": cache,
        }
        self._attach(drive, shards, cache, shards[0].header)
        if dtype is not None:
            self._options["dtype"] = self.dtype
        if shape is not None:
            self._options["shape"] = self.shape

    def _concat(
        self, shards: list[Any], rows: dict[str, Any], options: dict[str, Any], cache: Size | None
    ) -> None:
        reading = {key: value for key, value in options.items() if key != "writable"}
        self._options = {"shards": shards, "rows": rows, "options": reading, "cache": cache}
        self._owns_drive, header = True, None
        if not isinstance(shards[0], Table):
            drive, layouts = _shards.join(shards, rows, options)
        else:
            names = [f"shard {number}" for number in range(len(shards))]
            _shards.check_alike(names, [table._layout for table in shards])
            layouts = [layout for table in shards for layout in table._shards]
            drive = shards[0]._drive
            if options or any(table._drive is not drive for table in shards):
                natives = [table._native for table in shards]
                drive, layouts = _shards.join_tables(natives, layouts, options)
            else:
                self._owns_drive, header = False, shards[0]._layout.header
        with closing_on_failure(drive if self._owns_drive else None):
            self._attach(drive, layouts, cache, header)

    def _attach(
        self, drive: Drive, shards: list[Layout], cache: Size | None, header: Header | None
    ) -> None:
        shape = (sum(shard.shape[0] for shard in shards), *shards[0].shape[1:])
        self._drive, self._shards = drive, shards
        self._layout = shards[0]._replace(shape=shape, header=header)
        self._row_shape = shape[1:]
        extents = [(shard.offset, shard.shape[0]) for shard in shards]
        cache = None if cache is None else size_of("cache", cache)
        native = _native.Table(drive._native, self._layout.row_size, extents, cache, header)
        self._adopt(native, {"": self._layout._replace(shape=self._row_shape)})
        vars(self).pop("_dense", None)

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
            if torch.compiler.is_compiling():
                from ._torch_operator import gather_traced

                return gather_traced(self, indices, out, bool(check), padding)
            if (dense := self._dense(indices, out, bool(check), padding, True)) is not None:
                return dense
        array = _tensors.as_array(out)
        if self._process != os.getpid():
            self._reopen_in_child(indices if out is None else array)
        self._native.ensure_open()
        indices = _tensors.indices_for(indices, array)
        if out is None and (jax := _tensors.jax_of(indices)):
            out = array = _tensors.empty_jax_array(jax, indices, self.shape[1:], self._layout.dtype)
            check = True
        elif out is None:
            _tensors.place_of(indices, "the index array")
            shape = (*indices.shape, *self.shape[1:]) if hasattr(indices, "shape") else ()
            out = array = _tensors.empty_beside(indices, shape, self._layout.dtype)
        self._move(indices, array, False, check, padding)
        return out

    @_tensors.untraced
    def scatter(
        self, indices: Any, rows: Any, *, check: bool = True, padding_index: int | None = None
    ) -> None:
        """Writes `rows`, of shape `indices.shape + table.shape[1:]`, where `indices` say.

        The table must be writable. Later gathers see the rows with no flush. Of a repeated index
        the last counts, `padding_index` is skipped, and if any other names no row, nothing is
        written. Streams, `check` and graphs are as for `gather`.

            table.scatter(ids, embeddings)
        """
        self._native.ensure_open()
        padding = None if padding_index is None else signed("padding_index", padding_index)
        rows = _tensors.contiguous(_tensors.as_array(rows))
        _tensors.place_of(rows, "the rows")
        self._move(_tensors.indices_for(indices, rows), rows, True, check, padding)

    def _move(
        self, indices: Any, array: Any, writes: bool, check: bool, padding: int | None
    ) -> None:
        what = "the array of rows" if writes else "the output"
        place = _tensors.place_of(array, what)
        wanted = _tensors.borrow_integers(indices, place, "indices", what)
        rows = _tensors.borrow(array, place, what, writable=not writes)
        if not self._layout.dtype.fits(rows.dtype):
            raise TypeError(f"{what} is {rows.dtype.name}, but the table is {self.dtype}")
        if tuple(rows.tensor.shape) != (shape := (*wanted.shape, *self.shape[1:])):
            raise ValueError(f"{what} has shape {tuple(rows.tensor.shape)}, not {shape}")
        move = self._native.scatter if writes else self._native.gather
        move(wanted, rows.tensor, place.stream, bool(check), padding)

    def _reopen_in_child(self, array: Any) -> None:
        """A forked child has no use of its parent's drive, nor of its GPU."""
        is_on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] != 1
        if not (is_on_gpu or self._drive._writable):
            cache = self._options["cache"]
            self._attach(self._drive._in_child(), self._shards, cache, self._layout.header)

    def __getitem__(self, key: Any) -> Any:
        """A copy of what a NumPy array gives: `table[5]`, `table[-3:]`, `table[ids, :8]`.

        With an array of indices or a mask, the result has its library and device.
        """
        if isinstance(key, np.ndarray) and key.dtype.kind == "i":
            # A pass over the indices for negative ones could take as long as the gather.
            with contextlib.suppress(RowIndexError):
                return self.gather(key)[()]
        rows, rest = _indexing.split(key, self.shape)
        if not isinstance(rows, range):
            return self.gather(rows)[rest]
        shape = (len(rows), *self._row_shape)
        out = np.empty(_indexing.shape_after(rest, shape), _dtypes.to_numpy(self._layout.dtype))
        if rows.step == 1 and _indexing.takes_all(rest):
            return self._read_slice(rows, out)
        # Only a part at a time is in memory beside the result.
        step = max(1, _SLICE_PART_BYTES // (self._layout.row_size + 8))
        for first in range(0, len(rows) or 1, step):
            part = rows[first : first + step]
            out[first : first + step] = self.gather(np.arange(part.start, part.stop, part.step))[
                rest
            ]
        return out

    def _read_slice(self, rows: range, out: Any) -> Any:
        if self._process != os.getpid():
            self._reopen_in_child(out)
        borrowed = _tensors.borrow(out, _tensors.Place(), "the output", writable=True)
        self._native.slice(rows.start, len(rows), borrowed.tensor)
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a table's rows can only be copied")
        return np.asarray(self[:], dtype)

    def flush(self) -> None:
        """Waits for unchecked scatters, and flushes the drive. It raises as `Drive.flush`."""
        self._native.flush()

    def __getstate__(self) -> tuple[Any, ...]:
        drive = None if "shards" in self._options else self._drive
        return drive, self._owns_drive, self._options, self.dtype, self.shape

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        drive, owns_drive, options, dtype, shape = state
        if drive is None:
            self._concat(**options)
        else:
            self._open(drive, **options)
        self._owns_drive = owns_drive
        if (self.dtype, self.shape) != (dtype, shape):
            raise ValueError(
                f"{self._drive.name} has changed: the table was {dtype} {shape} when it was "
                f"pickled, and is now {self.dtype} {self.shape}"
            )

    def __repr__(self) -> str:
        return f"<nvm_gpu.Table {self.dtype} {self.shape} on {self._drive.name!r}>"
