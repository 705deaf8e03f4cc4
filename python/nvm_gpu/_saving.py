"""Writing tensors of any array library, in bounded memory."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _native
from ._dtypes import DType
from ._paths import OneName

# An array that is not contiguous is copied in parts of about this size.
_PART_BYTES = 32 << 20


@contextlib.contextmanager
def new_file(path: OneName) -> Iterator[_native.NewFile]:
    """A file that gets its name, on stable storage, only if the block ends well."""
    file, is_whole = _native.NewFile(os.fsdecode(path)), False
    try:
        yield file
        is_whole = True
    finally:
        file.end(is_whole)


def parts(array: Any) -> Iterator[Any]:
    """Small slices of an array, whose items follow each other in C's order."""
    if array.nbytes <= _PART_BYTES:
        yield array
    elif rows := _PART_BYTES // (array.nbytes // len(array)):
        yield from (array[first : first + rows] for first in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from parts(array[row])


def plan(
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None,
    dtype_of: Callable[[str, Any], DType],
) -> tuple[bytes, list[Any]]:
    """A safetensors file's header, and its tensors in order. `dtype_of` checks each."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("the tensors must be a dict whose keys are strings")
    if metadata is not None:
        metadata = dict(metadata)
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise TypeError("metadata must map strings to strings")
    described = [(name, dtype_of(name, it).name, tuple(it.shape)) for name, it in tensors.items()]
    header, order = _native.safetensors_header(described, metadata)
    listed = list(tensors.values())
    return header, [listed[number] for number in order]
