"""Where arrays are on a drive."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, SupportsIndex

from ._dtypes import DType
from ._numbers import unsigned
from ._source import Source


class Header(NamedTuple):
    """The bytes that describe an array. The library refuses a file that has other bytes there."""

    start: int
    end: int
    sha256: bytes

    @classmethod
    def of(cls, start: int, parsed: bytes) -> "Header":
        """The header whose bytes were `parsed`, from byte `start` of its file."""
        return cls(start, start + len(parsed), hashlib.sha256(parsed).digest())


class Layout(NamedTuple):
    """An array in C's order from byte `offset`."""

    offset: int
    shape: tuple[int, ...]
    dtype: DType
    header: Header | None = None

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.size

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Contents(NamedTuple):
    """What a file's header says."""

    arrays: Mapping[str, Callable[[Source], Layout]]
    """Each is checked when it is asked for, so one that we cannot read does not hide the others."""
    metadata: Mapping[str, str]


def checked(
    source: Source,
    offset: int,
    shape: Sequence[SupportsIndex],
    dtype: DType,
    header: Header | None = None,
) -> Layout:
    """The layout, if the source has all of its bytes."""
    extents = tuple(unsigned(f"each extent of the table in {source.name}", n, 63) for n in shape)
    layout = Layout(offset, extents, dtype, header)
    unsigned("the size of a row", layout.row_size, 63)
    source.require(offset + layout.size, f"a {dtype.name} table of shape {extents}")
    return layout
