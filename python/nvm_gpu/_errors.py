"""The package's exceptions. Each also inherits from the built-in class that suits it."""

from __future__ import annotations

import errno as numbers
import functools
from typing import Any


class Error(Exception):
    """A failure of a drive, a file, a GPU or a call. Its text ends with `help`, if there is any."""

    help: str | None = None
    """What to do about it."""
    nvme_status: int | None = None
    """The status of the command that failed, if one did: 0x281 is an unrecovered read error."""


class _PlainError(Error):
    errno: int | None = None
    """The error number of the system call that failed, if one did. An `OSError` has it too."""


class UsageError(_PlainError, ValueError):
    """The request makes no sense on any machine or drive."""


class InvalidError(_PlainError, ValueError):
    """The request does not fit this drive, file or buffer."""


class RowIndexError(_PlainError, IndexError):
    """An index names no row of its table, or one of a batch of ranges is out of bounds."""


class OutOfMemoryError(MemoryError, _PlainError):
    """Host or GPU memory is too small."""


class UnsupportedError(_PlainError, RuntimeError):
    """This machine, drive, GPU or process cannot do it."""


class GpuError(_PlainError, RuntimeError):
    """CUDA, its compiler or a kernel failed."""


class AbortedError(_PlainError, RuntimeError):
    """A gather was stopped, because a wait for another on the same queues was interrupted."""


class DriveTimeoutError(TimeoutError, Error):
    """The drive did not answer in time."""


class SystemCallError(OSError, Error):
    """The operating system refused. It is also a `FileNotFoundError` or the like, by its errno."""


class CommandError(OSError, Error):
    """The drive failed a command. `nvme_status` says how."""


class ControllerError(OSError, Error):
    """The drive broke the protocol, reported a fatal status, or is gone."""


@functools.cache
def _class_for(ours: type[Error], errno: int) -> type[Error]:
    """`OSError` picks a subclass by the errno, but does not for a class that inherits from it."""
    builtin = type(OSError(errno, ""))
    if builtin is OSError:
        return ours

    def reduce(error: Any) -> tuple[Any, ...]:
        return make, (ours.__name__, error.strerror, error.help, error.errno, error.nvme_status)

    return type(ours.__name__, (ours, builtin), {"__reduce__": reduce, "__module__": __name__})


def make(name: str, text: str, help: str | None, errno: int | None, status: int | None) -> Error:
    """The exception of the class `name`, for one of the library's errors."""
    kind: type[Error] = globals()[name]
    error: Error
    if kind in (SystemCallError, CommandError, ControllerError):
        error = _class_for(kind, errno or numbers.EIO)(errno or numbers.EIO, text)
    else:
        error = kind(text)
        if isinstance(error, _PlainError):
            error.errno = errno
    error.help, error.nvme_status = help, status
    return error
