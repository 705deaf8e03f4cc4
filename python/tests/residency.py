"""What the page cache holds of a file."""

import ctypes
import mmap

import numpy as np


def cached_pages(path):
    data = np.memmap(path, mode="r")
    states = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(len(data)), states.ctypes) == 0
    return int((states & 1).sum())
