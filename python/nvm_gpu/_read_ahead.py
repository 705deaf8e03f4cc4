"""Loading tensors in batches for a caller that asks for one at a time, in a known order."""

import itertools
import threading
from collections.abc import Mapping
from typing import Any

from ._safe_open import TensorSlice

# A load of this size runs at the link's rate for nearly all of its time.
_BATCH_BYTES = 1 << 30


class ReadAhead:
    """Loads the tensors that follow one that is asked for, and keeps them until they are.

    What it has given out and what it keeps stay within `room` bytes together, so that tensors which
    are never asked for add nothing to the caller's peak of memory.
    """

    def __init__(self, ordered: Mapping[str, TensorSlice], room: int) -> None:
        self._slices, self._room = list(ordered.values()), room
        self._next = 0
        """The first tensor that no batch has reached."""
        self._kept: dict[int, Any] = {}
        self._lock = threading.Lock()

    def slices(self) -> dict[str, TensorSlice]:
        """Slices that use the batches when they are loaded whole."""
        return {it._name: _Slice(it, self, number) for number, it in enumerate(self._slices)}

    def take(self, number: int) -> Any:
        """The tensor `number`, or None if a batch has passed it and let it go."""
        with self._lock:
            if number >= self._next:
                self._load_from(number)
            self._room -= self._slices[number]._layout.size
            return self._kept.pop(number, None)

    def _load_from(self, first: int) -> None:
        size, kept = self._slices[first]._layout.size, sum(it.nbytes for it in self._kept.values())
        if size > self._room - kept:
            # These were skipped. If a thread asks for one after all, it is loaded again.
            self._kept, kept = {}, 0
        end, left = first + 1, min(_BATCH_BYTES, self._room - kept) - size
        while end < len(self._slices) and (left := left - self._slices[end]._layout.size) >= 0:
            end += 1
        self._next = end
        for file, numbers in itertools.groupby(range(first, end), lambda n: self._slices[n]._file):
            layouts = {number: self._slices[number]._layout for number in numbers}
            self._kept |= file._open().load(layouts, file._allocator())


class _Slice(TensorSlice):
    def __init__(self, plain: TensorSlice, batches: ReadAhead, number: int) -> None:
        super().__init__(plain._file, plain._name, plain._layout)
        self._batches, self._number = batches, number

    def __getitem__(self, index: Any) -> Any:
        tensor = self._batches.take(self._number) if index is ... else None
        return super().__getitem__(index) if tensor is None else tensor
