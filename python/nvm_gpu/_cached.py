"""What tables and stacks have in common: a drive, and a cache whose slots a caller may use."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from . import _dtypes, _registry, _tensors
from ._array import Counts
from ._drive import Drive
from ._errors import UsageError
from ._info import Info, Stats
from ._layout import Layout
from ._native import Table as NativeTable
from ._numbers import signed, unsigned

_Self = TypeVar("_Self", bound="CachedRows")


class _Exported(NamedTuple):
    """A DLPack capsule, as `from_dlpack` takes one."""

    capsule: Any
    device: int | None

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.device is None else (2, self.device)

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule


def _view(library: Any, memory: _Exported, count: int, row: Layout) -> Any:
    if library.__name__ != "torch":
        items = library.from_dlpack(memory).view(_dtypes.to_numpy(row.dtype))
        return items.reshape(count, *row.shape)
    # A tensor that is made in inference mode could not be used outside it.
    with library.inference_mode(False):
        items = library.from_dlpack(memory.capsule).view(_dtypes.to_torch(library, row.dtype))
        tensor = items.view(count, *row.shape).detach()
    # torch.compile's CUDA graphs may then use it where it is.
    tensor._dynamo_static_input_type = "unguarded"
    return tensor


@contextlib.contextmanager
def closing_on_failure(drive: Drive | None) -> Iterator[None]:
    """A traceback would keep the drive, and a writable one's lock."""
    try:
        yield
    except BaseException:
        if drive is not None:
            drive.close()
        raise


def _padding(padding_index: int | None) -> int | None:
    return None if padding_index is None else signed("padding_index", padding_index)


class CachedRows:
    """The base of `Table` and `Stack`."""

    _drive: Drive
    _owns_drive: bool
    _native: NativeTable
    _number: int
    _process: int
    _row: Mapping[str, Layout]
    """The dtype and shape of each tensor of a row. A table's one tensor has no name."""
    _views: dict[tuple[str, int | None], dict[str, Any]]
    """The slots' arrays, for each library and device."""
    _latest: dict[str, Any] | None

    def _adopt(self, native: NativeTable, tensors: Mapping[str, Layout]) -> None:
        self._native, self._row, self._views, self._latest = native, tensors, {}, None
        self._number, self._process = _registry.register(self), os.getpid()

    def _show_slots(self, library: Any, device: int | None) -> dict[str, Any]:
        if (key := (library.__name__, device)) not in self._views:
            count, capsules = self._native.slots(device)
            self._views[key] = {
                name: _view(library, _Exported(capsule, device), count, row)
                for (name, row), capsule in zip(self._row.items(), capsules, strict=True)
            }
        self._latest = self._views[key]
        return self._latest

    @property
    def slots(self) -> Any:
        """The cache as an array of one row for each slot. A stack has a dict of them, by name.

        They are of the library and the device of the last `acquire`'s indices. Do not write them.
        """
        if self._latest is None:
            raise UsageError("the slots are on no device yet\nhelp: call acquire first")
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            from ._torch_operator import note_slots_traced

            note_slots_traced(self)
        return self._latest.get("", self._latest)

    def acquire(self, ids: Any, *, check: bool = True, padding_index: int | None = None) -> Any:
        """Brings rows into the cache, and returns the number of each one's slot, beside `ids`.

        The slots keep those rows for the work that is put on the current stream before the next
        acquire. An acquire on another stream waits for that work. More distinct ids than slots are
        an error. `padding_index` takes no slot, and gives 0.

        With `check=False` a call on a GPU does not wait, can be captured in a CUDA graph, and
        leaves its failure for `check`.

            slots = table.acquire(ids, check=False)
            rows = table.slots[slots]
        """
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(ids, torch.Tensor) and torch.compiler.is_compiling():
            from ._torch_operator import acquire_traced

            return acquire_traced(self, ids, bool(check), _padding(padding_index))
        self._native.ensure_open()
        ids = _tensors.indices_for(ids, None)
        place, library = _tensors.place_of(ids, "the index array"), _tensors.library_of(ids)
        wanted = _tensors.borrow_integers(ids, place, "indices", "the index array")
        out = _tensors.empty_beside(ids, tuple(wanted.shape), _dtypes.BY_NAME["int64"])
        numbers = _tensors.borrow(out, place, "the output", writable=True).tensor
        views, owner = self._show_slots(library, place.device), None
        if torch is not None and library is torch:
            # Autograd must know that a value which it has saved may be gone.
            torch.autograd.graph.increment_version(views.values())
        if library is not torch or place.device is None:
            # PyTorch reuses a GPU's memory only in stream order, and destroys no stream.
            streams = [] if place.device is None else _tensors.current_streams(place.device)
            owner = wanted, numbers, streams
        padding = _padding(padding_index)
        self._native.acquire((wanted, numbers), place.stream, bool(check), padding, owner)
        return out

    @_tensors.untraced
    def prefetch(self, ids: Any, *, padding_index: int | None = None) -> None:
        """Starts to bring rows into the cache, beside the later work on the current stream.

        It leaves the rows of the last acquire alone, and skips any for which there is then no
        room. The next acquire waits for it. On the CPU, and in a CUDA graph, it runs in order.
        """
        self._prefetch(_tensors.indices_for(ids, None), _padding(padding_index), keeps=True)

    def _prefetch(self, ids: Any, padding: int | None, keeps: bool) -> None:
        """Unless it `keeps` the ids, the caller must, until its next acquire."""
        self._native.ensure_open()
        place = _tensors.place_of(ids, "the index array")
        wanted = _tensors.borrow_integers(ids, place, "indices", "the index array")
        self._native.prefetch(wanted, place.stream, padding, wanted if keeps else None)

    def check(self) -> None:
        """Waits for the unchecked calls on its drive, and raises this table's failure.

        If any is in a CUDA graph, it waits for the replays so far, and readies the graph for more.
        """
        self._native.check()

    def cache_counts(self) -> Counts:
        """What its cache has done so far, on all devices together. It raises if it has none."""
        return Counts(*self._native.cache_counts())

    def stats(self) -> Stats:
        """Where its rows have come from, in the gathers that have ended."""
        return Stats(*self._native.stats())

    def warm(self, device: int | None = None) -> None:
        """Reads it into the page cache now, if it is in a file. It raises if it does not fit.

        It also pins it, as far as `pin` allows, for the GPU `device`, or else for one that has
        gathered from it.
        """
        self._native.warm(None if device is None else unsigned("device", device, 32))

    def info(self) -> Info:
        """The path of its gathers on a GPU, why it was chosen, and any warnings."""
        return Info(*self._native.info())

    def close(self) -> None:
        """Frees its cache, and closes the drive unless it was passed in. It raises as `check`."""
        self._views, self._latest = {}, None
        try:
            self._native.close()
        finally:
            if self._owns_drive:
                self._drive.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
