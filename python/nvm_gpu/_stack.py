"""Tables whose rows are each several tensors, such as the weights of an expert."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _formats, _native
from ._cached import CachedRows, closing_on_failure
from ._drive import Drive
from ._errors import InvalidError
from ._layout import Layout
from ._numbers import Size, size_of
from ._paths import OneName, path_text

Part = tuple[OneName | Drive, str | None] | tuple[OneName | Drive, str | None, int]
Row = Mapping[str, Part | list[Part]]


class _Found(NamedTuple):
    origin: str | Drive
    layout: Layout


class _Finder:
    """Finds parts. It reads each folder and header once."""

    def __init__(self) -> None:
        self._locate = _formats.locator()
        self._sources: dict[str | Drive, _formats.Source] = {}

    def find(self, part: Part) -> _Found:
        if not isinstance(part, tuple) or len(part) not in (2, 3):
            raise TypeError(f"a part is (path, name) or (path, name, index), not {part!r:.200}")
        origin: str | Drive
        if isinstance(part[0], Drive):
            origin, name = part[0], part[1]
        else:
            origin, name = self._locate(os.path.abspath(path_text(part[0])), part[1])
        if origin not in self._sources:
            self._sources[origin] = (
                _formats.Source.of_file(origin) if isinstance(origin, str) else origin._source()
            )
        source = self._sources[origin]
        layout, *further = _formats.described(source, None, name, None, None)
        if further:
            raise InvalidError(f"{name!r} in {source.name} is in several batches")
        if len(part) == 3:
            layout = layout.take(operator.index(part[2]), name or "")
        return _Found(origin, layout)


def _kinds(row: Mapping[str, list[_Found]]) -> dict[str, list[str]]:
    return {
        name: [f"{it.layout.dtype.name} {it.layout.shape}" for it in parts]
        for name, parts in row.items()
    }


def _joined(name: str, parts: list[Layout]) -> Layout:
    """The dtype and shape of a tensor of these parts."""
    if len(parts) == 1:
        return parts[0]
    if len({(it.dtype, it.shape[1:]) for it in parts}) != 1 or not all(it.shape for it in parts):
        raise InvalidError(f"the parts of {name!r} cannot be joined along their first dimension")
    return _formats.joined(parts)


def _drive_of(parts: list[_Found], options: dict[str, Any]) -> tuple[Drive, dict[str | Drive, int]]:
    """One drive of the files of `parts`, and what to add to an offset in each file."""
    spans: dict[str | Drive, tuple[int, int, Any]] = {}
    for origin, layout in parts:
        start, end, _ = spans.get(origin, (layout.offset, layout.offset, None))
        end = max(end, layout.offset + layout.size)
        spans[origin] = min(start, layout.offset), end, layout.header
    files = [(path, it[:2], it[2]) for path, it in spans.items() if isinstance(path, str)]
    if len(files) < len(spans):
        drive = parts[0].origin
        if len(spans) > 1 or options or not isinstance(drive, Drive):
            raise ValueError("with a Drive, all parts must be on it, and the options are its own")
        return drive, {drive: 0}
    drive, starts = Drive._join(functools.partial(_native.Drive.join, files), **options)
    return drive, {path: at - span[0] for (path, span, _), at in zip(files, starts, strict=True)}


class Stack(CachedRows):
    """A table whose rows are each several tensors. `Table.stack` makes one.

    Its rows are used where they are cached, by `acquire` and `slots`.
    """

    def __init__(self, rows: Iterable[Row], cache: Size, options: dict[str, Any]) -> None:
        finder, found, cache = _Finder(), list[dict[str, list[_Found]]](), size_of("cache", cache)
        for row in rows:
            if not isinstance(row, Mapping) or not row or not all(row):
                raise TypeError(f"row {len(found)} must be a dict from names to tensors")
            listed = {name: it if isinstance(it, list) else [it] for name, it in row.items()}
            found.append({name: list(map(finder.find, it)) for name, it in listed.items()})
        if not found:
            raise ValueError("a stack needs at least one row")
        first, wanted = found[0], _kinds(found[0])
        for number, own in enumerate(found):
            if _kinds(own) != wanted:
                raise InvalidError(f"row {number} has {_kinds(own)}, but row 0 has {wanted}")
        tensors = {name: _joined(name, [it.layout for it in own]) for name, own in first.items()}
        parts = [[part for name in first for part in own[name]] for own in found]
        drive, shifts = _drive_of([part for own in parts for part in own], options)
        self._drive, self._owns_drive, self._count = drive, drive not in shifts, len(found)
        sizes = [[it.layout.size for it in own] for own in first.values()]
        offsets = [[shifts[it.origin] + it.layout.offset for it in own] for own in parts]
        # A drive of joined files checks their headers by itself.
        header = None if self._owns_drive else parts[0][0].layout.header
        with closing_on_failure(drive if self._owns_drive else None):
            self._adopt(_native.Table.stack(drive._native, sizes, offsets, cache, header), tensors)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> Any:
        raise TypeError("a stack cannot be pickled; open it again in the other process")

    def __repr__(self) -> str:
        return f"<nvm_gpu.Stack of {len(self)} rows of {', '.join(self._row)}>"
