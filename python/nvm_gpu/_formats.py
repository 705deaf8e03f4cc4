"""Finding a table's rows on a drive: from a file's header, or as the caller says."""

import functools
import os
import struct
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from . import _dtypes, _foreign, _layout, _npy, _safetensors
from ._errors import CommandError, InvalidError
from ._layout import Contents, Header, Layout
from ._source import Source

# The vectors of the big-ann benchmarks and DiskANN: two 32-bit extents, and then the rows.
_VECTORS = {
    ".fbin": "float32",
    ".f16bin": "float16",
    ".u8bin": "uint8",
    ".i8bin": "int8",
    ".ibin": "int32",
}


def _vectors(dtype: str, source: Source) -> Layout:
    extents = source.header(0, 8)
    shape = struct.unpack("<II", extents)
    layout = _layout.checked(source, 8, shape, _dtypes.BY_NAME[dtype], Header.of(0, extents))
    # An .ibin file of neighbours may have their distances after them.
    if source.size - 8 not in (layout.size, 2 * layout.size):
        raise InvalidError(
            f"{source.name} has {source.size} bytes, but its header says {dtype} {shape}\n"
            "help: if it has no header, pass dtype=, shape= and offset=0"
        )
    return layout


def _recognise(
    source: Source, offset: int, *, surely: bool
) -> Callable[[], Contents] | InvalidError | None:
    """The parser of the header at `offset`, or the error for a format that we do not read."""
    start, suffix = source.some(offset, 512), os.path.splitext(source.name)[1].lower()
    # Its first bytes are a length, which may happen to be another format's magic.
    if _safetensors.is_start(start, surely=True):
        return lambda: _safetensors.contents(source, offset)
    if start.startswith(_npy.MAGIC) or (not surely and _npy.MAGIC.startswith(start)):
        return lambda: Contents({"": functools.partial(_npy.array, offset=offset)}, {})
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return lambda: _npy.archive(source, offset)
    if refusal := _foreign.by_start(source.name, start):
        return refusal
    if suffix in _VECTORS and start and offset == 0:
        return lambda: Contents({"": functools.partial(_vectors, _VECTORS[suffix])}, {})
    if not surely and _safetensors.is_start(start, surely=False):
        return lambda: _safetensors.contents(source, offset)
    return _foreign.by_suffix(source.name) if start and offset == 0 else None


def has_header(source: Source) -> bool:
    """Whether it starts as a file of any format that we know."""
    try:
        return source.may_have_header and _recognise(source, 0, surely=True) is not None
    except CommandError:
        # The rows that are wanted may still be readable.
        return False


def contents(source: Source, offset: int = 0, help: str = "") -> Contents:
    """The contents of the file that starts at `offset`.

    `help` is for the error if there is none.
    """
    if source.size == 0:
        raise InvalidError(f"{source.name} is empty, and so has no header")
    source.require(offset + 1, "the first byte")
    parse = _recognise(source, offset, surely=False)
    if parse is None:
        advice = help and f"\nhelp: {help}"
        raise InvalidError(
            f"{source.name} has no .npy or safetensors header at byte {offset}{advice}"
        )
    if isinstance(parse, InvalidError):
        raise parse
    return parse()


def no_such_tensor(where: str, name: str | None, names: Sequence[str]) -> InvalidError:
    listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
    problem = "needs name= to choose a tensor" if name is None else f"has no tensor {name!r}"
    return InvalidError(f"{where} {problem}; it has {len(names)}: {listed}")


def require_dtype(source: Source, layout: Layout) -> Layout:
    if not layout.dtype.is_named:
        raise InvalidError(
            f"{source.name} does not name its dtype, as NumPy saves those of ml_dtypes\n"
            f"help: open it as a Table with dtype= and shape={layout.shape}"
        )
    return layout


def _described(source: Source, offset: int, name: str | None) -> Layout:
    nameless = f"name= needs a safetensors file or an .npz file, and {source.name} is neither"
    arrays = contents(
        source, offset, "for raw rows, pass dtype= and shape=" if name is None else nameless
    ).arrays
    if name is None and len(arrays) == 1:
        [name] = arrays
    if name and len(arrays) == 1 and "" in arrays:
        raise InvalidError(nameless)
    if name is None or name not in arrays:
        raise no_such_tensor(source.name, name, list(arrays))
    return require_dtype(source, arrays[name](source))


def _raw(source: Source, offset: int, dtype: _dtypes.DType, shape: Sequence[int]) -> Layout:
    """A first extent of -1 stands for all the rows from `offset` on."""
    if len(shape) == 0 or shape[0] != -1:
        return _layout.checked(source, offset, shape, dtype)
    row_size = _layout.checked(source, offset, [0, *shape[1:]], dtype).row_size
    if row_size == 0:
        raise InvalidError("cannot count rows that have no bytes")
    rows, rest = divmod(source.size - offset, row_size)
    if rest:
        raise InvalidError(
            f"{source.name} is truncated, or has other rows: {rest} bytes are left after {rows} "
            f"rows of {row_size}"
        )
    return _layout.checked(source, offset, [rows, *shape[1:]], dtype)


def _agrees(layout: Layout, dtype: _dtypes.DType, shape: Sequence[int]) -> bool:
    is_like = layout.dtype == dtype or (
        not layout.dtype.is_named and layout.dtype.size == dtype.size
    )
    return is_like and tuple(shape) in (layout.shape, (-1, *layout.shape[1:]))


def _warn(text: str) -> None:
    """Blames the first caller that is outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


def _after_header(source: Source, dtype: _dtypes.DType, shape: Sequence[int]) -> Layout:
    """The array of the file's header if that agrees, and otherwise raw rows from byte 0."""
    try:
        layouts = [find(source) for find in contents(source).arrays.values()]
    except ValueError as error:
        why = str(error).partition("\n")[0]
    else:
        agreeing = [layout for layout in layouts if _agrees(layout, dtype, shape)]
        if len(agreeing) == 1:
            return agreeing[0]._replace(dtype=dtype)
        says = f"{len(layouts)} arrays"
        if len(layouts) == 1:
            says = f"{layouts[0].dtype.name} {layouts[0].shape}"
        why = f"{source.name} has a header that says {says}"
    _warn(
        f"{why}; it is read as raw rows of {dtype.name} from byte 0, header and all\n"
        "help: leave out dtype= and shape=, or pass offset="
    )
    return _raw(source, 0, dtype, shape)


def check_options(name: str | None, dtype: Any, shape: Sequence[int] | None) -> None:
    if (dtype is None) != (shape is None):
        raise ValueError("raw rows need both dtype= and shape=")
    if name is not None and dtype is not None:
        raise ValueError("name= is for safetensors, and dtype= and shape= are for raw rows")
    if shape is not None and not isinstance(shape, Sequence):
        raise TypeError(f"shape must be a sequence of integers, not {type(shape).__name__}")


def table(
    source: Source, name: str | None, dtype: Any, shape: Sequence[int] | None, offset: int | None
) -> Layout:
    """The rows that these options of `Table.open` mean."""
    if shape is None:
        layout = _described(source, offset or 0, name)
    elif offset is None and has_header(source):
        layout = _after_header(source, _dtypes.parse(dtype, "the table"), shape)
    else:
        layout = _raw(source, offset or 0, _dtypes.parse(dtype, "the table"), shape)
    if not layout.shape:
        raise InvalidError(
            f"the array in {source.name} is a scalar, which has no rows\n"
            "help: nvm_gpu.numpy.load_file reads it"
        )
    return layout
