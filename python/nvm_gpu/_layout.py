"""Where arrays are on a drive."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, SupportsIndex

from ._dtypes import DType
from ._numbers import unsigned
from ._source import Source


class Layout(NamedTuple):
    """An array in C's order from byte `offset`."""

    offset: int
    shape: tuple[int, ...]
    dtype: DType
    header: tuple[int, int] | None = None
    """The start and end of the bytes that describe it, if any do."""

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
    header: tuple[int, int] | None = None,
) -> Layout:
    """The layout, if the source has all of its bytes."""
    extents = tuple(unsigned(f"each extent of the table in {source.name}", n, 63) for n in shape)
    layout = Layout(offset, extents, dtype, header)
    unsigned("the size of a row", layout.row_size, 63)
    source.require(offset + layout.size, f"a {dtype.name} table of shape {extents}")
    return layout
