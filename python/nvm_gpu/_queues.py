"""Lending a drive to your own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import _arrays, _native
from ._numbers import unsigned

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
        return self._native.path

    def buffer(self, size: int) -> Buffer:
        """Allocates `size` bytes that requests on these queues may name."""
        return Buffer(self._native.buffer(unsigned("size", size)))

    @contextmanager
    def launch(self, *buffers: Buffer, stream: Any = None) -> Iterator[tuple[Argument, ...]]:
        """Lends the drive to the kernels that the `with` block puts on `stream`.

        It gives a `cupy.RawKernel`'s arguments: an `nvm::Drive`, then an `nvm::Buffer` for each of
        `buffers`. They are valid only in the block. Its end waits for the stream, and raises if any
        request failed. The stream is CuPy's current one unless you name another.
        """
        for buffer in buffers:
            if not isinstance(buffer, Buffer):
                raise TypeError(f"requests can name only a Buffer, not {type(buffer).__name__}")
        if stream is None:
            device = self._native.device
            stream = 0 if device is None else _arrays.current_stream(device)
        natives = [buffer._native for buffer in buffers]
        drive = self._native.begin(_arrays.stream_handle(stream), natives)
        try:
            yield _by_value(drive), *(_by_value(native.descriptor()) for native in natives)
        finally:
            self._native.end()
