"""Finding a table's rows on a drive: from a file's header, or as the caller says."""

from __future__ import annotations

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

from . import _dtypes, _libraries, _native
from ._errors import CommandError, InvalidError, UnsupportedError
from ._layout import Header, Layout
from ._numbers import unsigned


class Source:
    """A drive or a file. Its header is read once, however many tables are found in it."""

    def __init__(
        self, origin: _native.Drive | str, name: str, size: int, may_have_header: bool = True
    ) -> None:
        self.origin, self.name, self.size = origin, name, size
        self._may_have_header = may_have_header
        self._contents: dict[int | None, _native.Contents | _LibraryContents | None] = {}

    @classmethod
    def of_file(cls, path: str) -> Source:
        return cls(path, path, _native.file_size(path))

    def has_header(self) -> bool:
        """Whether it starts as a file of any format that we know."""
        try:
            return self._may_have_header and _native.has_header(self.origin)
        except CommandError:
            # The rows that are wanted may still be readable.
            return False

    def contents(self, offset: int | None) -> _native.Contents | _LibraryContents | None:
        """Those of the file, or of its image from `offset` on, if a header is there."""
        if offset not in self._contents:
            found = _native.read_header(self.origin, offset)
            if isinstance(found, str) and (offset or not os.path.isfile(self.name)):
                raise InvalidError(f"{self.name} has a header that {found} reads only from a file")
            self._contents[offset] = (
                _LibraryContents(found, self.name) if isinstance(found, str) else found
            )
        return self._contents[offset]

    def checked(self, offset: int, shape: Sequence[SupportsIndex], dtype: _dtypes.DType) -> Layout:
        """The layout, if all of its bytes are here."""
        extents = tuple(unsigned(f"each extent of the table in {self.name}", n, 63) for n in shape)
        layout = Layout(offset, extents, dtype)
        unsigned("the size of a row", layout.row_size, 63)
        if offset + layout.size > self.size:
            raise InvalidError(
                f"{self.name} is truncated: a {dtype.name} table of shape {extents} ends at byte "
                f"{offset + layout.size}, but it has only {self.size}"
            )
        return layout


class _LibraryContents:
    """The arrays of a file whose header another library has read."""

    def __init__(self, module: str, path: str) -> None:
        self._path = path
        self._header, self._arrays = _libraries.read(module, path)

    def names(self) -> list[str]:
        return list(self._arrays)

    def shards(self, name: str | None) -> list[Layout]:
        if name is None or name not in self._arrays:
            name = _native.choose(self._path, name, self.names())
        if isinstance(parts := self._arrays[name], str):
            raise InvalidError(parts)
        if parts[0].strides is not None:
            raise InvalidError(
                f"the rows of {name!r} in {self._path} are not contiguous\n"
                "help: save tensor.contiguous() instead, or load it with nvm_gpu.torch.load_file"
            )
        return [part._replace(header=self._header) for part in parts]


def shards_of(contents: _native.Contents | _LibraryContents, name: str | None) -> list[Layout]:
    """The parts whose rows make up the array `name`, or the only array."""
    if isinstance(contents, _LibraryContents):
        return contents.shards(name)
    offset, shape, dtype, header = contents.layout(name)
    return [Layout(offset, tuple(shape), _dtypes.from_header(dtype), Header(*header))]


def require_dtype(place: str, layout: Layout) -> Layout:
    if not layout.dtype.is_named:
        raise InvalidError(
            f"{place} does not name its dtype, as NumPy saves those of ml_dtypes\n"
            f"help: open it as a Table with dtype= and shape={layout.shape}"
        )
    return layout


def _raw(source: Source, offset: int, dtype: _dtypes.DType, shape: Sequence[int]) -> Layout:
    """A first extent of -1 stands for all the rows from `offset` on."""
    if len(shape) == 0 or shape[0] != -1:
        return source.checked(offset, shape, dtype)
    row_size = source.checked(offset, [0, *shape[1:]], dtype).row_size
    if row_size == 0:
        raise InvalidError("cannot count rows that have no bytes")
    rows, rest = divmod(source.size - offset, row_size)
    if rest:
        raise InvalidError(
            f"{source.name} is truncated, or has other rows: {rest} bytes are left after {rows} "
            f"rows of {row_size}"
        )
    return source.checked(offset, [rows, *shape[1:]], dtype)


def joined(shards: list[Layout]) -> Layout:
    if len(shards) == 1:
        return shards[0]
    return shards[0]._replace(shape=(sum(it.shape[0] for it in shards), *shards[0].shape[1:]))


def _agrees(shards: list[Layout], dtype: _dtypes.DType, shape: Sequence[int] | None) -> bool:
    layout = joined(shards)
    is_like = layout.dtype == dtype or (
        not layout.dtype.is_named and layout.dtype.size == dtype.size
    )
    return is_like and (shape is None or tuple(shape) in (layout.shape, (-1, *layout.shape[1:])))


def described(
    source: Source, offset: int | None, name: str | None, dtype: Any, shape: Sequence[int] | None
) -> list[Layout]:
    """The array of the file's header. A `dtype` and a `shape` must agree with it."""
    contents = source.contents(offset)
    if contents is None:
        advice = "for raw rows, pass dtype= and shape=" + ", and no name=" * (name is not None)
        raise InvalidError(
            f"{source.name} has no .npy or safetensors header at byte {offset or 0}\nhelp: {advice}"
        )
    shards = shards_of(contents, name)
    if dtype is None and shape is None:
        return [require_dtype(source.name, shard) for shard in shards]
    wanted = shards[0].dtype if dtype is None else _dtypes.parse(dtype, "the table")
    if not _agrees(shards, wanted, shape):
        found = joined(shards)
        raise InvalidError(
            f"{source.name} has a header that says {found.dtype.name} {found.shape}\n"
            "help: leave out dtype= and shape=; a table converts nothing"
        )
    return [require_dtype(source.name, shard._replace(dtype=wanted)) for shard in shards]


def _warn(text: str) -> None:
    """Blames the first caller that is outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


def _after_header(source: Source, dtype: _dtypes.DType, shape: Sequence[int]) -> list[Layout]:
    """The array of the file's header if that agrees, and otherwise raw rows from byte 0."""
    try:
        contents = source.contents(None)
        arrays = [shards_of(contents, name) for name in contents.names()] if contents else []
    except (ValueError, UnsupportedError) as error:
        why = str(error).partition("\n")[0]
    else:
        agreeing = [shards for shards in arrays if _agrees(shards, dtype, shape)]
        if len(agreeing) == 1:
            return [shard._replace(dtype=dtype) for shard in agreeing[0]]
        says = f"{len(arrays)} arrays"
        if len(arrays) == 1:
            says = f"{arrays[0][0].dtype.name} {joined(arrays[0]).shape}"
        why = f"{source.name} has a header that says {says}"
    _warn(
        f"{why}; it is read as raw rows of {dtype.name} from byte 0, header and all\n"
        "help: leave out dtype= and shape=, or pass offset="
    )
    return [_raw(source, 0, dtype, shape)]


def as_shape(shape: Any) -> Sequence[int] | None:
    """One integer is a shape of one dimension, as in NumPy."""
    if shape is None or isinstance(shape, Sequence):
        return shape
    if not hasattr(shape, "__index__"):
        raise TypeError(f"shape must be a sequence of integers, not {type(shape).__name__}")
    return (operator.index(shape),)


def table(
    source: Source, name: str | None, dtype: Any, shape: Sequence[int] | None, offset: int | None
) -> list[Layout]:
    """The parts of the rows that these options of `Table.open` mean."""
    is_raw = name is None and (dtype is not None or shape is not None)
    if is_raw and (dtype is None or shape is None):
        if offset is not None or not source.has_header():
            raise ValueError("raw rows need both dtype= and shape=")
        is_raw = False
    if not is_raw or shape is None:
        shards = described(source, offset, name, dtype, shape)
    elif offset is None and source.has_header():
        shards = _after_header(source, _dtypes.parse(dtype, "the table"), shape)
    else:
        shards = [_raw(source, offset or 0, _dtypes.parse(dtype, "the table"), shape)]
    if not shards[0].shape:
        raise InvalidError(
            f"the array in {source.name} is a scalar, which has no rows\n"
            "help: nvm_gpu.numpy.load_file reads it"
        )
    return shards


def locator() -> Callable[[str, str | None], tuple[str, str | None]]:
    """A function from a path and a name to the file and the tensor that they mean.

    It reads each model's folder or index once.
    """

    @functools.cache
    def files_of(path: str) -> Mapping[str, str] | None:
        return _native.model_files(path, _libraries.describe)

    def locate(path: str, name: str | None) -> tuple[str, str | None]:
        if (files := files_of(path)) is None:
            return path, name
        if name is None or name not in files:
            name = _native.choose(path, name, list(files))
        return files[name], name

    return locate
