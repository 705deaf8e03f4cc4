"""An open drive or file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast

from . import _arrays, _native
from ._numbers import unsigned
from ._queues import Queues

OneName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Name = OneName | Sequence[OneName]
Array = TypeVar("Array")

_IS_DIRECT = {"auto": None, "direct": True, "staged": False}


def _absolute(path: str) -> str:
    """Unlike `abspath` it keeps "..", which may follow a link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _text(path: OneName) -> str:
    """pathlib drops the "./" that tells a file called emu from the emulated drive."""
    return _absolute(os.fsdecode(path)) if isinstance(path, os.PathLike) else os.fsdecode(path)


class Drive:
    """An NVMe drive, a file, a block device, or a stripe of them. `nvm_gpu.open` makes one.

    Threads may share it. A forked child cannot use it, but a pickled one opens again, for reading.
    """

    def __init__(
        self, path: Name, *, writable: bool = False, namespace: int = 1, timeout: float = 30.0
    ) -> None:
        is_list = isinstance(path, Sequence) and not isinstance(path, (str, bytes))
        names = [_text(one) for one in cast("Sequence[OneName]", path if is_list else [path])]
        self._native = _native.Drive(names, writable, unsigned("namespace", namespace, 32), timeout)
        self._names = [
            name if prefix is None else prefix + _absolute(name.removeprefix(prefix))
            for name, prefix in zip(names, self._native.path_prefixes, strict=True)
        ]
        self._options = {"namespace": namespace, "timeout": timeout}

    @property
    def name(self) -> str:
        """What it was opened by, with commas between a stripe's members. A path is absolute."""
        return ", ".join(self._names)

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._native.size

    @property
    def block_size(self) -> int:
        """The bytes in a block, the unit in which kernels read: 512 for a file."""
        return self._native.block_size

    def read_into(self, tensor: Array, offset: int = 0) -> Array:
        """Fills all of a contiguous array from any byte `offset`, and returns it.

        On a GPU the read comes after the work on the current stream of the array's library. It has
        ended when this returns.
        """
        self._native.require_open()
        place = _arrays.place_of(tensor, "the output")
        out = _arrays.borrow(tensor, place, "the output", writable=True)
        self._native.read_into(out.tensor, unsigned("offset", offset), place.stream)
        return tensor

    def queues(
        self,
        device: int = 0,
        *,
        path: Literal["auto", "direct", "staged"] = "auto",
        requests: int = 16384,
        request_size: int = 4096,
    ) -> Queues:
        """Makes queues for your own kernels on a GPU.

        They are sized for `requests` of `request_size` bytes in flight. Further requests wait for
        room, and larger ones are split. A `path` that is named never degrades to another.
        """
        if path not in _IS_DIRECT:
            raise ValueError(f"path must be 'auto', 'direct' or 'staged', not {path!r}")
        sizes = unsigned("requests", requests, 32), unsigned("request_size", request_size)
        return Queues(self._native.queues(unsigned("device", device, 32), _IS_DIRECT[path], *sizes))

    def close(self) -> None:
        """Waits for unchecked gathers, flushes a writable drive, and raises what either met.

        Its `Queues` and their buffers keep the drive open for themselves.
        """
        self._native.close()

    def __enter__(self) -> Drive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._names, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Drive.__init__(self, **state)

    def __repr__(self) -> str:
        return f"<nvm_gpu.Drive {self.name!r}, {self.size} bytes>"


def open(path: Name, *, writable: bool = False, namespace: int = 1, timeout: float = 30.0) -> Drive:
    """Opens a file, a block device, a PCIe drive ("/dev/libnvm0", "0000:05:00.0") or "emu".

    A list of them is a stripe, which gives each 128 KiB in turn; so is "stripe:FILE", by the
    manifest that `nvm-ctl stripe` saved there.

    `writable` lets your own kernels write it. `timeout` is the seconds that one command may take.
    """
    return Drive(path, writable=writable, namespace=namespace, timeout=timeout)
