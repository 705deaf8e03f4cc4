"""An open drive or file."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, cast

import numpy as np

from . import _dtypes, _exit, _formats, _native, _tensors
from ._errors import InvalidError
from ._info import Info
from ._numbers import Size, signed, size_of, unsigned
from ._paths import OneName, in_order, path_text
from ._queues import Queues

Name = OneName | Sequence[OneName]
Tensor = TypeVar("Tensor")

DataPath = Literal["auto", "direct", "staged"]
PageCache = Literal["auto", "fill", "bypass"]


def _is_direct(name: str, path: DataPath) -> bool | None:
    if path not in ("auto", "direct", "staged"):
        raise ValueError(f"{name} must be 'auto', 'direct' or 'staged', not {path!r}")
    return None if path == "auto" else path == "direct"


def _refuse_list_of_files(names: list[str]) -> None:
    """Nothing tells shards from a stripe's members, and the wrong guess gives wrong rows."""
    if len(names) > 1 and all(map(os.path.isfile, names)):
        raise InvalidError(
            f"{names[0]}, {names[1]}{', ...' * (len(names) > 2)} could be shards or a stripe\n"
            "help: Table.concat joins shards, one after another; "
            "pass stripe=True if the files each hold 128 KiB in turn"
        )


class Drive:
    """An NVMe drive, a file, a block device, or a stripe of them. `nvm_gpu.open` makes one.

    Threads may share it. A forked child cannot use it, but a pickled one opens again, for reading.
    """

    _paths: list[str] | None = None
    """The files of `Drive.concat`."""

    def __init__(
        self,
        path: Name,
        *,
        stripe: bool = False,
        writable: bool = False,
        namespace: int = 1,
        timeout: float = 30.0,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: Size | None = None,
        in_flight: int | None = None,
    ) -> None:
        is_list = isinstance(path, Sequence) and not isinstance(path, (str, bytes))
        names = [path_text(one) for one in cast("Sequence[OneName]", path if is_list else [path])]
        if not stripe:
            _refuse_list_of_files(names)
        options = self._configure(
            writable, namespace, timeout, threads, data_path, page_cache, pin, in_flight
        )
        self._adopt(_native.Drive(names, options))

    def _configure(
        self,
        writable: bool = False,
        namespace: int = 1,
        timeout: float = 30.0,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: Size | None = None,
        in_flight: int | None = None,
    ) -> _native.Options:
        self._writable = bool(writable)
        self._options = {
            "namespace": namespace,
            "timeout": timeout,
            "threads": threads,
            "data_path": data_path,
            "page_cache": page_cache,
            "pin": pin,
            "in_flight": in_flight,
        }
        return _native.Options(
            writable,
            unsigned("namespace", namespace, 32),
            timeout,
            None if threads is None else unsigned("threads", threads, 32),
            _is_direct("data_path", data_path),
            str(page_cache),
            None if pin is None else size_of("pin", pin),
            None if in_flight is None else unsigned("in_flight", in_flight, 32),
        )

    def _adopt(self, native: _native.Drive, name: str = "") -> None:
        self._native, self._name = native, name or ", ".join(native.names)
        _exit.finish_writes_at_exit()

    def _in_child(self) -> Drive:
        """For a forked child: the files that its parent has open, whatever has their names now."""
        drive = Drive.__new__(Drive)
        vars(drive).update(vars(self))
        drive._adopt(self._native.open_in_child(), self.name)
        return drive

    def _source(self) -> _formats.Source:
        self._native.ensure_open()
        # An emulated drive starts with its test pattern, and may be set to fail or stall any read.
        is_pattern = self.name.partition(":")[0] == "emu" and not self._writable
        return _formats.Source(self._native, self.name, self.size, not is_pattern)

    @classmethod
    def _join(
        cls, join: Callable[[_native.Options], tuple[_native.Drive, list[int]]], **options: Any
    ) -> tuple[Drive, list[int]]:
        """The drive that `join` makes of parts of files, and the offset of each there."""
        drive = cls.__new__(cls)
        native, offsets = join(drive._configure(**options))
        drive._adopt(native, f"{len(offsets)} joined parts of files")
        return drive, offsets

    @classmethod
    def concat(cls, paths: OneName | Iterable[OneName], **options: Any) -> Drive:
        """Opens whole files as one drive, each straight after the one before.

        `paths` is a list, or a pattern, whose files are taken in numeric order. `starts` has the
        offset of each, and a range may span several. There may be 25,000. The `options` are those
        of `nvm_gpu.open`.

            drive = nvm_gpu.Drive.concat("tokens-*.bin")
            windows = drive.read_ranges(drive.starts[shards] + offsets, 8192)
        """
        drive = cls.__new__(cls)
        drive._concat(in_order(paths, "files"), options)
        return drive

    def _concat(self, paths: Sequence[OneName], options: dict[str, Any]) -> None:
        self._paths = [os.path.join(os.getcwd(), path_text(path)) for path in paths]
        name = self._paths[0] + f" and {len(paths) - 1} more" * (len(paths) > 1)
        self._adopt(_native.Drive.concat(self._paths, self._configure(**options)), name)

    @classmethod
    def create(cls, path: OneName, size: Size, **options: Any) -> Drive:
        """Makes a file of `size` zeros, reserves their space, and opens it for writing.

        It raises if the file exists. The `options` are those of `nvm_gpu.open`.

            drive = nvm_gpu.Drive.create("blocks.bin", "64GiB")
        """
        drive = cls.__new__(cls)
        native = drive._configure(**{**options, "writable": True})
        drive._adopt(_native.Drive.create(path_text(path), size_of("size", size), native))
        return drive

    @property
    def name(self) -> str:
        """What it was opened by, with commas between a stripe's members. A path is absolute."""
        return self._name

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._native.size

    @functools.cached_property
    def starts(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        """The offset of each file of `Drive.concat`. Any other drive has one start, which is 0."""
        return np.array(self._native.starts, np.int64)

    @property
    def block_size(self) -> int:
        """The bytes in a block, the unit in which kernels read: 512 for a file."""
        return self._native.block_size

    @_tensors.untraced
    def read_into(self, tensor: Tensor, offset: int = 0) -> Tensor:
        """Fills all of a contiguous array or buffer from any byte `offset`, and returns it.

        On a GPU the read comes after the work on the current stream of the array's library. It has
        ended when this returns.
        """
        self._native.ensure_open()
        array = _tensors.as_array(tensor)
        place = _tensors.place_of(array, "the output")
        out = _tensors.borrow(array, place, "the output", writable=True)
        self._native.read_into(out.tensor, unsigned("offset", offset), place.stream)
        return tensor

    @_tensors.untraced
    def write_from(self, data: Any, offset: int = 0) -> None:
        """Writes all of an array or a buffer, in C's order, at any byte `offset`.

        The drive must be `writable`, and does not grow. On a GPU the write comes after the work on
        the current stream of the array's library. It has ended when this returns. A block that the
        data covers in part is read and written back whole, so no kernel of yours may write that
        block meanwhile.
        """
        self._native.ensure_open()
        data = _tensors.contiguous(_tensors.as_array(data))
        place = _tensors.place_of(data, "the data")
        source = _tensors.borrow(data, place, "the data", writable=False)
        self._native.write_from(source.tensor, unsigned("offset", offset), place.stream)

    @_tensors.untraced
    def read_ranges(
        self, offsets: Any, lengths: Any, out: Any = None, *, places: Any = None, check: bool = True
    ) -> Any:
        """Reads a batch of byte ranges into `out`, and returns it.

        `offsets` and `lengths` count bytes; `lengths` may be one number. Each range goes after the
        one before, or to its byte of `out` in `places`. Without `out` it makes an array of uint8
        beside `offsets`, for which it must wait for the sum of `lengths`.

        On a GPU it runs on the current stream, and `check` is as for `Table.gather`: this drive's
        `check` raises a pending failure. If any range is out of bounds, none is read.

            tokens = drive.read_ranges(starts[ids], starts[ids + 1] - starts[ids])
        """
        self._native.ensure_open()
        if out is None:
            if places is not None:
                raise ValueError("places= needs out=")
            offsets, lengths = self._lists(None, offsets, lengths, None)
            size = max(int(lengths.sum()), 0)
            # What cannot be on the drive is refused before memory is asked for.
            size = 0 if size > self.size * math.prod(lengths.shape) else size
            out = _tensors.empty_beside(offsets, (size,), _dtypes.BY_NAME["uint8"])
        self._move_ranges(_tensors.as_array(out), (offsets, lengths, places), False, check)
        return out

    @_tensors.untraced
    def write_ranges(
        self, offsets: Any, lengths: Any, data: Any, *, places: Any = None, check: bool = True
    ) -> None:
        """Writes a batch of byte ranges from `data`, as `read_ranges` reads one.

        Ranges that share a block all arrive. Where two overlap, each byte comes from one of them.

            drive.write_ranges(slots * size, size, cache, places=blocks * size, check=False)
        """
        self._native.ensure_open()
        data = _tensors.contiguous(_tensors.as_array(data))
        self._move_ranges(data, (offsets, lengths, places), True, check)

    @staticmethod
    def _lists(array: Any, offsets: Any, lengths: Any, places: Any) -> list[Any]:
        """Those that there are, as arrays on the device of `array`, or else of `offsets`."""
        offsets = _tensors.indices_for(offsets, array)
        if isinstance(lengths, (int, np.integer)):
            lengths = _tensors.repeated(signed("lengths", lengths), offsets)
        rest = [_tensors.indices_for(it, offsets) for it in (lengths, places) if it is not None]
        return [offsets, *rest]

    def _move_ranges(
        self, array: Any, lists: tuple[Any, Any, Any], writes: bool, check: bool
    ) -> None:
        what = "the data" if writes else "the output"
        if lists[1] is None:
            raise TypeError("lengths must be integers, not None")
        place = _tensors.place_of(array, what)
        named = zip(self._lists(array, *lists), ("offsets", "lengths", "places"), strict=False)
        borrowed = [_tensors.borrow_integers(it, place, name, what) for it, name in named]
        memory = _tensors.borrow(array, place, what, writable=not writes).tensor
        self._native.move_ranges(borrowed, memory, place.stream, writes, bool(check))

    def check(self) -> None:
        """Waits for all unchecked calls on it, and raises the failure of a batch of ranges.

        If any is in a CUDA graph, it waits for the replays so far, and readies the graph for more.
        """
        self._native.check()

    def resize(self, size: Size) -> None:
        """Gives a writable file `size` bytes: it loses its end, or gains zeros.

        It first waits and flushes. It is refused while a CUDA graph or `Queues` use the drive.
        """
        self._native.resize(size_of("size", size))

    def flush(self) -> None:
        """Waits for unchecked writes, and moves all to stable storage.

        It raises as `check`, and for any failed write to the drive that no call has raised.
        """
        self._native.flush()

    def info(self) -> Info:
        """The path of the queues that were last made on it, why it was chosen, and any warnings."""
        return Info(*self._native.info())

    def queues(
        self,
        device: int = 0,
        *,
        path: DataPath = "auto",
        requests: Size = 16384,
        request_size: Size = 4096,
    ) -> Queues:
        """Makes queues for your own kernels on a GPU.

        They are sized for `requests` of `request_size` bytes in flight. Further requests wait for
        room, and larger ones are split. A `path` that is named never degrades to another.
        """
        sizes = size_of("requests", requests, 32), size_of("request_size", request_size)
        device = unsigned("device", device, 32)
        return Queues(_native.Queues(self._native, device, _is_direct("path", path), *sizes))

    def close(self) -> None:
        """Waits for unchecked calls, flushes a writable drive, and raises what either met.

        Its `Queues` and their buffers keep the drive open until they are closed too.
        """
        self._native.close()

    def __enter__(self) -> Drive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._paths is None:
            return {"path": self._native.names, **self._options}
        return {
            "paths": self._paths,
            "bounds": [*self._native.starts, self.size],
            **self._options,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "path" in state:
            Drive.__init__(self, **state, stripe=True)
            return
        paths, bounds = state.pop("paths"), state.pop("bounds")
        self._concat(paths, state)
        # Offsets that were computed from the old starts would name other bytes.
        if [*self._native.starts, self.size] != bounds:
            raise InvalidError(f"a file of {self.name} has changed its size since it was pickled")

    def __repr__(self) -> str:
        return f"<nvm_gpu.Drive {self.name!r}, {self.size} bytes>"


def open(
    path: Name,
    *,
    stripe: bool = False,
    writable: bool = False,
    namespace: int = 1,
    timeout: float = 30.0,
    threads: int | None = None,
    data_path: DataPath = "auto",
    page_cache: PageCache = "auto",
    pin: Size | None = None,
    in_flight: int | None = None,
) -> Drive:
    """Opens a file, a block device, a PCIe drive ("/dev/libnvm0", "0000:05:00.0") or "emu".

    A list of them is a stripe, which gives each 128 KiB in turn; so is "stripe:FILE", by the
    manifest that `nvm-ctl stripe` saved there. A list of regular files needs `stripe=True`, since
    such files are more often shards, which `Table.concat` joins.

    `writable` allows writes. `timeout` is the seconds that one command may take. `threads` is the
    most CPU threads that serve GPUs with a file. A `data_path` that is named never degrades.

    `page_cache` says what reading a file adds to the page cache. `pin` is the most bytes of it, as
    in "16GiB", that are pinned for GPUs to read in place. Linux cannot reclaim pinned pages, so
    there are none unless `pin` or `NVM_PIN` asks for them.

    `in_flight` is the most commands that one set of GPU queues has on a drive: 512 on a PCIe drive.
    """
    return Drive(
        path,
        stripe=stripe,
        writable=writable,
        namespace=namespace,
        timeout=timeout,
        threads=threads,
        data_path=data_path,
        page_cache=page_cache,
        pin=pin,
        in_flight=in_flight,
    )
