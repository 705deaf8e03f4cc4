"""An open drive or file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast

import numpy as np

from . import _native, _tensors
from ._array import size_of
from ._info import Info
from ._numbers import unsigned
from ._queues import Queues

OneName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Name = OneName | Sequence[OneName]
Tensor = TypeVar("Tensor")

DataPath = Literal["auto", "direct", "staged"]
PageCache = Literal["auto", "fill", "bypass"]


def _is_direct(name: str, path: DataPath) -> bool | None:
    if path not in ("auto", "direct", "staged"):
        raise ValueError(f"{name} must be 'auto', 'direct' or 'staged', not {path!r}")
    return None if path == "auto" else path == "direct"


def _text(path: OneName) -> str:
    """pathlib drops the "./" that tells a file called emu from the emulated drive."""
    text = os.fsdecode(path)
    is_relative = isinstance(path, os.PathLike) and not os.path.isabs(text)
    return os.path.join(os.getcwd(), text) if is_relative else text


class Drive:
    """An NVMe drive, a file, a block device, or a stripe of them. `nvm_gpu.open` makes one.

    Threads may share it. A forked child cannot use it, but a pickled one opens again, for reading.
    """

    def __init__(
        self,
        path: Name,
        *,
        writable: bool = False,
        namespace: int = 1,
        timeout: float = 30.0,
        threads: int | None = None,
        data_path: DataPath = "auto",
        page_cache: PageCache = "auto",
        pin: int | str | None = None,
    ) -> None:
        is_list = isinstance(path, Sequence) and not isinstance(path, (str, bytes))
        names = [_text(one) for one in cast("Sequence[OneName]", path if is_list else [path])]
        tuning = (
            None if threads is None else unsigned("threads", threads, 32),
            _is_direct("data_path", data_path),
            str(page_cache),
            None if pin is None else size_of("pin", pin),
        )
        namespace = unsigned("namespace", namespace, 32)
        self._native = _native.Drive(names, writable, namespace, timeout, tuning)
        self._options = {
            "namespace": namespace,
            "timeout": timeout,
            "threads": threads,
            "data_path": data_path,
            "page_cache": page_cache,
            "pin": pin,
        }

    @property
    def name(self) -> str:
        """What it was opened by, with commas between a stripe's members. A path is absolute."""
        return ", ".join(self._native.names)

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._native.size

    @property
    def block_size(self) -> int:
        """The bytes in a block, the unit in which kernels read: 512 for a file."""
        return self._native.block_size

    def read_into(self, tensor: Tensor, offset: int = 0) -> Tensor:
        """Fills all of a contiguous array from any byte `offset`, and returns it.

        On a GPU the read comes after the work on the current stream of the array's library. It has
        ended when this returns.
        """
        self._native.ensure_open()
        place = _tensors.place_of(tensor, "the output")
        out = _tensors.borrow(tensor, place, "the output", writable=True)
        self._native.read_into(out.tensor, unsigned("offset", offset), place.stream)
        return tensor

    def write_from(self, data: Any, offset: int = 0) -> None:
        """Writes all of a contiguous array in host memory, or of bytes, at any byte `offset`.

        The drive must be `writable`. A block that the data covers in part is read and written back
        whole, so no kernel may write that block meanwhile.
        """
        self._native.ensure_open()
        if isinstance(data, (bytes, bytearray, memoryview)):
            data = np.frombuffer(data, np.uint8)
        source = _tensors.borrow(
            data, _tensors.place_of(data, "the data"), "the data", writable=False
        )
        self._native.write_from(source.tensor, unsigned("offset", offset))

    def flush(self) -> None:
        """Moves the writes that have ended to stable storage."""
        self._native.flush()

    def info(self) -> Info:
        """The path of the queues that were last made on it, why it was chosen, and any warnings."""
        return Info(*self._native.info())

    def queues(
        self,
        device: int = 0,
        *,
        path: DataPath = "auto",
        requests: int = 16384,
        request_size: int = 4096,
    ) -> Queues:
        """Makes queues for your own kernels on a GPU.

        They are sized for `requests` of `request_size` bytes in flight. Further requests wait for
        room, and larger ones are split. A `path` that is named never degrades to another.
        """
        sizes = unsigned("requests", requests, 32), unsigned("request_size", request_size)
        device = unsigned("device", device, 32)
        return Queues(_native.Queues(self._native, device, _is_direct("path", path), *sizes))

    def close(self) -> None:
        """Waits for unchecked gathers, flushes a writable drive, and raises what either met.

        Its `Queues` and their buffers keep the drive open until they are closed too.
        """
        self._native.close()

    def __enter__(self) -> Drive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._native.names, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Drive.__init__(self, **state)

    def __repr__(self) -> str:
        return f"<nvm_gpu.Drive {self.name!r}, {self.size} bytes>"


def open(
    path: Name,
    *,
    writable: bool = False,
    namespace: int = 1,
    timeout: float = 30.0,
    threads: int | None = None,
    data_path: DataPath = "auto",
    page_cache: PageCache = "auto",
    pin: int | str | None = None,
) -> Drive:
    """Opens a file, a block device, a PCIe drive ("/dev/libnvm0", "0000:05:00.0") or "emu".

    A list of them is a stripe, which gives each 128 KiB in turn; so is "stripe:FILE", by the
    manifest that `nvm-ctl stripe` saved there.

    `writable` allows writes. `timeout` is the seconds that one command may take. `threads` is the
    most CPU threads that serve a file's commands. A `data_path` that is named never degrades.

    `page_cache` says what reading a file adds to the page cache. `pin` is the most bytes of it, as
    in "16GiB", that are pinned for GPUs to read in place.
    """
    return Drive(
        path,
        writable=writable,
        namespace=namespace,
        timeout=timeout,
        threads=threads,
        data_path=data_path,
        page_cache=page_cache,
        pin=pin,
    )
