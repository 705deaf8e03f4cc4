"""Queues and buffers for your own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import _native, _tensors
from ._array import Array
from ._info import Info
from ._numbers import Size, size_of, unsigned

Argument = np.ndarray[Any, np.dtype[np.void]]


def _by_value(structure: bytes) -> Argument:
    """CuPy passes a NumPy array of one item to a kernel by value."""
    return np.frombuffer(bytearray(structure), [("words", np.uint64, len(structure) // 8)])


class Buffer:
    """Zeroed GPU memory that a kernel's requests may name. `Queues.buffer` makes one.

    `cupy.from_dlpack` and `torch.from_dlpack` view it as bytes, and keep it alive.
    """

    def __init__(self, native: _native.Buffer) -> None:
        self._native = native

    def __len__(self) -> int:
        return self._native.size

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self._native.size

    def close(self) -> None:
        """Frees it, as soon as no launch and no view uses it."""
        self._native.close()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._native.device
        return (1, 0) if device is None else (2, device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # No stream has anything to wait for: a launch ends with its kernels.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Buffer can only be viewed where it is; copy the view")
        return self._native.capsule()


class Queues:
    """A drive's queues for your own kernels on one GPU. `Drive.queues` makes them."""

    def __init__(self, native: _native.Queues) -> None:
        self._native = native

    @property
    def path(self) -> str:
        """How data gets into GPU memory: "direct" or "staged"."""
        return str(self.info().path)

    def info(self) -> Info:
        """The path, why it was chosen, and any warnings."""
        return Info(*self._native.info())

    def buffer(self, size: Size) -> Buffer:
        """Allocates `size` bytes, as in "1MiB", that requests on these queues may name."""
        return Buffer(self._native.buffer(size_of("size", size)))

    def array(
        self,
        cache: Size,
        *,
        offset: int = 0,
        size: Size | None = None,
        line_size: Size | None = None,
        writable: bool = False,
    ) -> Array:
        """Makes `size` bytes from `offset`, or all the rest, an array for these queues' kernels.

        Its cache takes at most `cache` bytes of GPU memory, as in "8GiB", in lines of `line_size`:
        4096 unless a block is larger. A `writable` array shares no block with another.
        """
        extent = unsigned("offset", offset), None if size is None else size_of("size", size)
        line = None if line_size is None else size_of("line_size", line_size)
        return Array(self._native.array(size_of("cache", cache), *extent, line, bool(writable)))

    @contextmanager
    def launch(
        self, *memory: Buffer | Array, stream: Any = None, check: bool = True
    ) -> Iterator[tuple[Argument, ...]]:
        """Lets the kernels that the `with` block puts on `stream` use the drive.

        It gives a `cupy.RawKernel`'s arguments: an `nvm::Drive`, then an `nvm::Buffer` or an
        `nvm::Array` for each of `memory`. They are valid only in the block. Its end waits for the
        stream, and raises if any request failed. Unless you name a stream, it waits for the current
        streams of both CuPy and PyTorch.

        With `check=False` it does not wait, and can be captured in a CUDA graph. Its failure is
        raised by `check`, `close` or the next launch that waits.
        """
        for item in memory:
            if not isinstance(item, (Buffer, Array)):
                raise TypeError(
                    f"a launch takes only a Buffer or an Array, not {type(item).__name__}"
                )
        arguments = [
            item._native.arg() if isinstance(item, Buffer) else self._native.array_arg(item._native)
            for item in memory
        ]
        streams = [stream]
        if stream is None:
            device = self._native.device
            streams = [] if device is None else _tensors.current_streams(device)
        handles = list({_tensors.stream_handle(one) for one in streams}) or [0]
        drive = self._native.begin(handles, bool(check))
        try:
            yield tuple(map(_by_value, [drive, *arguments]))
        finally:
            self._native.end()

    def check(self) -> None:
        """Waits for the launches that did not, and raises their first failure.

        If any is in a CUDA graph, it waits for the replays so far, and readies the graph for more.
        """
        self._native.check()

    def close(self) -> None:
        """Closes their arrays, and lets go of the drive. An error reports lost writes."""
        self._native.close()

    def __enter__(self) -> Queues:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
