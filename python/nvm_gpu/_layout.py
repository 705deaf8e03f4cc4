"""Where arrays are on a drive."""

from __future__ import annotations

import math
import operator
from types import EllipsisType
from typing import Any, NamedTuple

from ._dtypes import DType

Slice = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]


class Header(NamedTuple):
    """The bytes that describe an array. The library refuses a file that has other bytes there."""

    start: int
    end: int
    sha256: bytes


class Layout(NamedTuple):
    """An array whose first item is at byte `offset`."""

    offset: int
    shape: tuple[int, ...]
    dtype: DType
    header: Header | None = None
    strides: tuple[int, ...] | None = None
    """The bytes from one item to the next in each dimension, unless those are of C's order."""

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.size

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def dimensions(self) -> list[tuple[int, int]]:
        """The extent and the stride of each."""
        if self.strides is not None:
            return list(zip(self.shape, self.strides, strict=True))
        found, stride = [], self.dtype.size
        for extent in reversed(self.shape):
            found.append((extent, stride))
            stride *= extent
        return found[::-1]

    def take(self, index: Slice, name: str) -> Layout:
        """The part of the tensor `name` that NumPy would give for `index`."""
        keys: list[Any] = list(index) if isinstance(index, tuple) else [index]
        if (at := next((at for at, key in enumerate(keys) if key is ...), None)) is not None:
            keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + 1)
        if len(keys) > len(self.shape):
            raise IndexError(f"{index} has too many indices for {name!r}, of shape {self.shape}")
        keys += [slice(None)] * (len(self.shape) - len(keys))
        offset, shape, strides = self.offset, [], []
        for (extent, stride), key in zip(self.dimensions(), keys, strict=True):
            try:
                picked = range(extent)[key if isinstance(key, slice) else operator.index(key)]
            except (IndexError, TypeError, ValueError) as error:
                what = f"cannot take {index} of {name!r}, of shape {self.shape}"
                raise type(error)(f"{what}: {error}") from None
            if isinstance(picked, int):
                offset += picked * stride
                continue
            offset += picked.start * stride if picked else 0
            shape.append(len(picked))
            strides.append(picked.step * stride if len(picked) > 1 else stride)
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))
