"""Finding a table's rows on a drive: from an .npy or safetensors header, or as the caller says."""

import io
import json
import math
import tokenize
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

from numpy.lib import format as npy

from . import _dtypes
from ._drive import Drive
from ._dtypes import DType
from ._errors import InvalidError
from ._numbers import unsigned

# The limits that NumPy and safetensors set themselves.
_LONGEST_NPY_HEADER = 10_000
_LONGEST_SAFETENSORS_HEADER = 100_000_000


class Layout(NamedTuple):
    """An array in C's order from byte `offset`. Its first dimension counts rows."""

    offset: int
    shape: tuple[int, ...]
    dtype: DType
    header_end: int = 0
    """Where the header that describes it ends, if there is one."""

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.size


def _require(drive: Drive, end: int, what: str) -> None:
    if end > drive.size:
        raise InvalidError(
            f"{drive.name} is truncated: {what} ends at byte {end}, but it has only {drive.size}"
        )


def _header(drive: Drive, offset: int, size: int) -> bytes:
    _require(drive, offset + size, "the header")
    return drive._native.read(offset, size)


def _start(drive: Drive, offset: int, size: int) -> bytes:
    """As much of `size` bytes as there is."""
    _require(drive, offset + 1, "the first byte")
    return drive._native.read(offset, min(size, drive.size - offset))


def _layout(drive: Drive, offset: int, shape: Sequence[SupportsIndex], dtype: DType) -> Layout:
    extents = tuple(unsigned(f"each extent of the table in {drive.name}", n, 63) for n in shape)
    if not extents:
        raise InvalidError(f"the array in {drive.name} is a scalar, which has no rows")
    layout = Layout(offset, extents, dtype)
    unsigned("the size of a row", layout.row_size, 63)
    what = f"a {dtype.name} table of shape {extents}"
    _require(drive, offset + extents[0] * layout.row_size, what)
    return layout


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _LONGEST_SAFETENSORS_HEADER


def _npy(drive: Drive, offset: int) -> Layout:
    version = _header(drive, offset, npy.MAGIC_LEN)[-2:]
    if version not in (b"\1\0", b"\2\0", b"\3\0"):
        raise InvalidError(f"{drive.name} has the unknown .npy version {version[0]}.{version[1]}")
    # Version 3 differs from 2 only in how it encodes the names of fields, which no table has.
    width, parse = (
        (2, npy.read_array_header_1_0) if version[0] == 1 else (4, npy.read_array_header_2_0)
    )
    offset += npy.MAGIC_LEN
    length = int.from_bytes(_header(drive, offset, width), "little")
    if length > _LONGEST_NPY_HEADER:
        raise InvalidError(f"{drive.name} has a damaged .npy header: it claims {length} bytes")
    header = _header(drive, offset, width + length)
    try:
        shape, is_fortran, dtype = parse(io.BytesIO(header))
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise InvalidError(f"{drive.name} has a damaged .npy header: {error}") from None
    if is_fortran and sum(extent > 1 for extent in shape) > 1:
        raise InvalidError(
            f"the array in {drive.name} is Fortran-ordered, so its rows are not contiguous\n"
            "help: save numpy.ascontiguousarray(array) instead"
        )
    known = _dtypes.parse(dtype, f"the array in {drive.name}")
    offset += len(header)
    return _layout(drive, offset, shape, known)._replace(header_end=offset)


def _safetensors(drive: Drive, offset: int, name: str | None) -> Layout:
    length = int.from_bytes(_header(drive, offset, 8), "little")
    header = _header(drive, offset + 8, length)
    damaged = f"{drive.name} has a damaged safetensors header"
    try:
        tensors = json.loads(header)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{damaged}: {error}") from None
    tensors.pop("__metadata__", None)
    if name is None and len(tensors) == 1:
        [name] = tensors
    if name not in tensors:
        listed = ", ".join(list(tensors)[:10]) + (", ..." if len(tensors) > 10 else "")
        problem = "needs name= to choose a tensor" if name is None else f"has no tensor {name!r}"
        raise InvalidError(f"{drive.name} {problem}; it has {len(tensors)}: {listed}")
    match tensors[name]:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(isinstance(extent, int) for extent in shape)
        ):
            if kind not in _dtypes.BY_SAFETENSORS:
                raise InvalidError(f"{name!r} in {drive.name} has the unsupported dtype {kind}")
            dtype = _dtypes.BY_SAFETENSORS[kind]
            if end - start != math.prod(shape) * dtype.size:
                raise InvalidError(f"{damaged}: {name!r} is {kind} {shape} in {end - start} bytes")
            offset += 8 + length
            return _layout(drive, offset + start, shape, dtype)._replace(header_end=offset)
    raise InvalidError(f"{damaged}: {name!r} lacks a valid dtype, shape or data_offsets")


def described(drive: Drive, offset: int, name: str | None) -> Layout:
    """By the header of the file that starts at `offset`."""
    start = _start(drive, offset, 9)
    if _is_safetensors(start):
        return _safetensors(drive, offset, name)
    if name is not None:
        raise InvalidError(f"name= needs a safetensors file, and {drive.name} is not one")
    if npy.MAGIC_PREFIX.startswith(start[: len(npy.MAGIC_PREFIX)]):
        return _npy(drive, offset)
    if start.startswith(b"PK\3\4"):
        raise InvalidError(
            f"{drive.name} is a zip archive, as .npz and .pt files are\n"
            "help: save the array with numpy.save or safetensors"
        )
    raise InvalidError(
        f"{drive.name} has no .npy or safetensors header at byte {offset}\n"
        "help: for raw rows, pass dtype= and shape="
    )


def raw(drive: Drive, offset: int, dtype: Any, shape: Sequence[int]) -> Layout:
    """A first extent of -1 stands for all the rows from `offset` on."""
    known = _dtypes.parse(dtype, "the table")
    if len(shape) == 0 or shape[0] != -1:
        return _layout(drive, offset, shape, known)
    row_size = _layout(drive, offset, [0, *shape[1:]], known).row_size
    if row_size == 0:
        raise InvalidError("cannot count rows that have no bytes")
    rows, rest = divmod(drive.size - offset, row_size)
    if rest:
        raise InvalidError(
            f"{drive.name} is truncated, or has other rows: {rest} bytes are left after {rows} "
            f"rows of {row_size}"
        )
    return _layout(drive, offset, [rows, *shape[1:]], known)
