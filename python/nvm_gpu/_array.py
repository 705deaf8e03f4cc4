"""Bytes of a drive that your own kernels index through a cache."""

from __future__ import annotations

from typing import NamedTuple

from . import _native


class Counts(NamedTuple):
    """What a cache has done since it was made.

    A table's cache counts rows. An index that a gather found there is a hit, and any other a miss.
    """

    hits: int
    """Accesses that found their line cached, or on its way."""
    misses: int
    """Lines that were brought in, by an access or a prefetch, or that `for_each` read in place."""
    evictions: int
    """Lines that made room for those."""
    write_backs: int
    """Dirty lines that reached the drive."""


class Array:
    """What a kernel takes as an `nvm::Array<T>`, and its cache. `Queues.array` makes one.

    One that is dropped unclosed flushes too, as does one that is open at exit, but can report a
    loss only on stderr.
    """

    def __init__(self, native: _native.Array) -> None:
        self._native = native

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self._native.size

    def counts(self) -> Counts:
        """What its cache has done so far."""
        return Counts(*self._native.counts())

    def flush(self) -> None:
        """Moves all that kernels have written to stable storage. Lines that fail stay dirty."""
        self._native.flush()

    def close(self) -> None:
        """Flushes it and frees its cache. An error says how many lines were lost."""
        self._native.close()

    def __enter__(self) -> Array:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
