"""The bytes that a header is read from."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ._errors import InvalidError, system_error


class Source(NamedTuple):
    """A drive or a file, of which a file's image may start at any byte."""

    name: str
    size: int
    reader: Callable[[int, int], bytes]
    """Takes an offset and a size."""
    may_have_header: bool = True

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise InvalidError(
                f"{self.name} is truncated: {what} ends at byte {end}, but it has only {self.size}"
            )

    def header(self, offset: int, size: int) -> bytes:
        self.require(offset + size, "the header")
        return self.reader(offset, size)

    def some(self, offset: int, size: int) -> bytes:
        """As much of `size` bytes as there is."""
        size = min(size, self.size - offset)
        return self.reader(offset, size) if size > 0 else b""


@contextmanager
def of_file(path: str) -> Iterator[Source]:
    """A regular file, which is quicker to open this way than as a drive."""
    try:
        # Opening a pipe would wait for its writer. O_NONBLOCK would fail beside a lease on a file.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InvalidError(f"{path} is not a regular file")
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise system_error(f"cannot open {path}", error) from None
    try:

        def read(offset: int, size: int) -> bytes:
            return os.pread(descriptor, size, offset)

        yield Source(path, os.fstat(descriptor).st_size, read)
    finally:
        os.close(descriptor)


class Window(io.RawIOBase):
    """A source from byte `start` on, for a library that wants a file."""

    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start, self._position = source, start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._source.size - self._start)[whence] + offset
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._source.some(self._start + self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
