"""Gives up root and io_uring, and then reads a table of consecutive numbers that is not cached."""

import ctypes
import errno
import os
import struct
import sys

import numpy as np
from residency import cached_pages

import nvm_gpu

NOBODY = 65534
IO_URING_SETUP = 425
libc = ctypes.CDLL(None, use_errno=True)


def forbid_io_uring():
    """As Docker does, with a seccomp filter."""
    load_number, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, IO_URING_SETUP),
        (give, 0, 0, fail | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, by_filter = 38, 22, ctypes.c_ulong(2)
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.prctl(set_seccomp, by_filter, program) == 0
    assert (libc.syscall(IO_URING_SETUP, 1, None), ctypes.get_errno()) == (-1, errno.EPERM)


path, on_gpu = sys.argv[1], sys.argv[2] == "torch-gpu"
if on_gpu:
    import torch

    # The package imports this at its first tensor, when its directory may be closed to us.
    import nvm_gpu._torch
if cached_pages(path):
    print("this file system keeps its files in memory")
    sys.exit(77)
wanted = np.arange(20_000 * 100, dtype=np.int32).reshape(-1, 100)
indices = np.random.default_rng(0).integers(20_000, size=2000)
if os.geteuid() == 0:
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
forbid_io_uring()
assert not os.access(path, os.W_OK)


def put(array):
    return torch.from_numpy(array).cuda() if on_gpu else array


table = nvm_gpu.Table.open(path, pin="1G")
# The first row comes by a command, and the others once the file has been read and pinned.
for part in (indices[:1], indices):
    assert (table.gather(put(part)) == put(wanted[part])).all()
assert sys.argv[2] == "numpy" or table.stats().page_cache > 0 < table.stats().drive, table.info()
assert (nvm_gpu.open(path).read_into(put(np.zeros_like(wanted)), 128) == put(wanted)).all()
print("right")
