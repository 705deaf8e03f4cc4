"""Finishing unchecked writes and arrays' dirty lines as the process exits."""

import multiprocessing.util
import os

from . import _native

_registered_in: set[int] = set()


def finish_writes_at_exit() -> None:
    """Has the library finish this process's writes before Python frees their memory.

    A worker of `multiprocessing` ends with `os._exit`, which runs no handler of `atexit` or of the
    C library. Its finalizers run in workers and in the main process alike, but are not inherited.
    """
    if os.getpid() not in _registered_in:
        _registered_in.add(os.getpid())
        multiprocessing.util.Finalize(None, _native.finish_all, exitpriority=-100)
