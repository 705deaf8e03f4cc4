"""The header of a safetensors file: reading one, and making one."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from . import _dtypes, _layout
from ._dtypes import DType
from ._errors import InvalidError
from ._layout import Contents, Header, Layout
from ._source import Source

# The limit that safetensors sets itself.
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
# Tensors that start at a multiple of this are the quickest to load.
_ALIGNMENT = 64


def is_start(start: bytes, *, surely: bool) -> bool:
    """Whether a file that starts so is one, or else may be a damaged one.

    White space may come before its JSON.
    """
    length = int.from_bytes(start[:8], "little")
    text = start[8 : 8 + length]
    opening = b"".join(text.split())[:2]
    if length > _LONGEST_HEADER:
        return length < 1 << 40 and opening == b'{"'
    if len(text) >= 64 and not opening:
        return True
    return opening in (b'{"', b"{}") if surely else opening[:1] == b"{"


def _tensor(name: str, entry: object, header: Header, source: Source) -> Layout:
    damaged = f"{source.name} has a damaged safetensors header"
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(isinstance(extent, int) for extent in shape)
        ):
            if kind not in _dtypes.BY_SAFETENSORS:
                raise InvalidError(f"{name!r} in {source.name} has the unknown dtype {kind}")
            dtype = _dtypes.BY_SAFETENSORS[kind]
            bits = _dtypes.PACKED_BITS.get(kind, 8 * dtype.size)
            if 8 * (end - start) != math.prod(shape) * bits:
                raise InvalidError(f"{damaged}: {name!r} is {kind} {shape} in {end - start} bytes")
            if kind in _dtypes.PACKED_BITS:
                last, rest = divmod(shape[-1] * bits, 8)
                shape = [end - start] if rest else [*shape[:-1], last]
            return _layout.checked(source, header.end + start, shape, dtype, header)
    raise InvalidError(f"{damaged}: {name!r} lacks a valid dtype, shape or data_offsets")


@functools.lru_cache(maxsize=2)
def _parse(text: bytes, offset: int) -> Contents:
    entries = json.loads(text)
    header = Header.of(offset, len(text).to_bytes(8, "little") + text)
    if not isinstance(entries, dict):
        raise ValueError("it is no JSON object")
    metadata = entries.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is no JSON object")
    arrays = {name: functools.partial(_tensor, name, it, header) for name, it in entries.items()}
    return Contents(arrays, metadata)


def contents(source: Source, offset: int) -> Contents:
    """Those of the file that starts at `offset`."""
    length = int.from_bytes(source.header(offset, 8), "little")
    if length > _LONGEST_HEADER:
        raise InvalidError(
            f"{source.name} has a safetensors header of {length} bytes, and the format's limit is "
            f"{_LONGEST_HEADER}"
        )
    text = source.header(offset + 8, length)
    try:
        return _parse(text, offset)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{source.name} has a damaged safetensors header: {error}") from None


def header_for(
    tensors: Iterable[tuple[str, DType, tuple[int, ...]]], metadata: Mapping[str, str] | None
) -> bytes:
    """The header of a file in which these tensors follow it in turn."""
    entries: dict[str, Any] = {}
    if metadata is not None:
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise TypeError("metadata must map strings to strings")
        entries[_METADATA] = dict(metadata)
    start = 0
    for name, dtype, shape in tensors:
        if name == _METADATA:
            raise ValueError(f"a tensor cannot be called {_METADATA}")
        if not (kind := dtype.safetensors_name):
            raise ValueError(f"{name!r} is {dtype.name}, which safetensors lacks")
        end = start + math.prod(shape) * dtype.size
        if kind in _dtypes.PACKED_BITS:
            shape = (*shape[:-1], math.prod(shape[-1:]) * 8 // _dtypes.PACKED_BITS[kind])
        entries[name], start = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}, end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise ValueError(f"the header would have {len(text)} bytes, over {_LONGEST_HEADER}")
    return len(text).to_bytes(8, "little") + text
