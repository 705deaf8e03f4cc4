"""What `table[key]` means, which is what it means for a NumPy array."""

import operator
from typing import Any

import numpy as np

from . import _tensors
from ._errors import RowIndexError


def _wrapped(indices: Any, rows: int) -> Any:
    """Negative indices count from the end. One that lies before the start stays as it is."""
    wide = indices.long() if hasattr(indices, "long") else indices.astype(int)
    return wide + ((wide < 0) & (wide >= -rows)) * rows


def _rows(key: Any, rows: int) -> Any:
    if isinstance(key, slice):
        return range(rows)[key]
    if isinstance(key, (bool, np.bool_)) or key is None:
        raise TypeError(f"{key!r} cannot choose rows")
    if isinstance(key, (list, tuple, range)):
        key = np.asarray(key, dtype=None if len(key) else np.int64)
    if not hasattr(key, "__dlpack_device__"):
        index = operator.index(key)
        if not -rows <= index < rows:
            raise RowIndexError(f"index {index} is out of range for {rows} rows")
        return np.array(index % rows)
    kind = str(key.dtype).removeprefix("torch.")
    jax = _tensors.jax_of(key)
    library = jax.numpy if jax else _tensors.library_of(key)
    if kind == "bool":
        if tuple(key.shape) != (rows,):
            raise IndexError(f"a mask of shape {tuple(key.shape)} does not fit {rows} rows")
        return library.where(key)[0]
    return library.asarray(_wrapped(key, rows)) if kind.startswith("int") else key


def split(key: Any, shape: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The indices of the rows that `key` takes, and the key that takes its part of those.

    A slice's indices are a `range`.
    """
    first, *rest = (key or (...,)) if isinstance(key, tuple) else (key,)
    for later in rest:
        if not (later is None or later is ... or isinstance(later, (slice, int, np.integer))):
            raise TypeError("only the first index of a table can be an array")
    if first is ...:
        if sum(later is not None for later in rest) == len(shape):
            return split(tuple(rest), shape)
        return range(shape[0]), (..., *rest)
    indices = _rows(first, shape[0])
    dimensions = 1 if isinstance(indices, range) else indices.ndim
    return indices, (*[slice(None)] * dimensions, *rest)


def shape_after(key: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of what `key` takes from an array of `shape`."""
    return shape if takes_all(key) else tuple(np.broadcast_to(0, shape)[key].shape)


def takes_all(key: tuple[Any, ...]) -> bool:
    """Whether `key` is one of the two that `split` gives for whole rows."""
    return key in ((...,), (slice(None),))
