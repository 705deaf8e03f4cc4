"""Another program that changes files. It runs one request from each line, and answers when done."""

import json
import mmap
import os
import sys

kept_mappings = {}


def map_for_writing(path):
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def write(path, offset, size, byte, flags):
    # An anonymous mapping is aligned as O_DIRECT needs.
    block = mmap.mmap(-1, size)
    block.write(bytes([byte]) * size)
    file = os.open(path, os.O_WRONLY | flags)
    os.pwrite(file, block, offset)
    os.close(file)


def buffered(path, offset, size, byte):
    write(path, offset, size, byte, 0)


def direct(path, offset, size, byte):
    write(path, offset, size, byte, os.O_DIRECT)


def mapped(path, offset, size, byte):
    with map_for_writing(path) as mapping:
        mapping[offset : offset + size] = bytes([byte]) * size


def mapped_for_good(path, offset, size, byte):
    """A store to a page that is dirty already moves no time of the file, and raises no event."""
    if path not in kept_mappings:
        kept_mappings[path] = map_for_writing(path)
    kept_mappings[path][offset : offset + size] = bytes([byte]) * size


def unmap():
    while kept_mappings:
        kept_mappings.popitem()[1].close()


def truncate(path, size):
    os.truncate(path, size)


def rename(path, new):
    """Moves the file to `new`, and gives its name to a file of other bytes."""
    size = os.path.getsize(path)
    os.rename(path, new)
    with open(path, "wb") as file:
        file.write(b"\xff" * size)


for line in sys.stdin:
    name, *arguments = json.loads(line)
    globals()[name](*arguments)
    print("done", flush=True)
