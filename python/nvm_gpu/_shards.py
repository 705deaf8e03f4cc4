"""The shards of `Table.concat`, and the drive that has them all."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from . import _formats, _native
from ._drive import Drive
from ._errors import InvalidError
from ._layout import Layout
from ._paths import OneName, path_text

Shard = OneName | tuple[OneName, str]
"""A file, or a file or a model and the name of a tensor in it."""


def located(shards: Iterable[Shard], name: str | None) -> list[tuple[str, str | None]]:
    """Each one's file, by a path that holds in any working directory, and its tensor."""
    pairs = (shard if isinstance(shard, tuple) else (shard, name) for shard in shards)
    folder, locate = os.getcwd(), _formats.locator()
    return [locate(os.path.join(folder, path_text(path)), it) for path, it in pairs]


def check_alike(names: Sequence[str], layouts: Sequence[Layout]) -> None:
    def rows(layout: Layout) -> str:
        return f"rows of {layout.dtype.name} {layout.shape[1:]}"

    for name, layout in zip(names, layouts, strict=True):
        if (layout.dtype, layout.shape[1:]) != (layouts[0].dtype, layouts[0].shape[1:]):
            raise InvalidError(f"{name} has {rows(layout)}, but {names[0]} has {rows(layouts[0])}")


def join(
    shards: Sequence[tuple[str, str | None]], rows: dict[str, Any], options: dict[str, Any]
) -> tuple[Drive, list[Layout]]:
    """A drive of the files, and each shard's place on it. `rows` has dtype, shape and offset."""
    source_of = functools.lru_cache(maxsize=256)(_formats.Source.of_file)
    found = [
        (path, layout)
        for path, name in shards
        for layout in _formats.table(source_of(path), name, **rows)
    ]
    # A writer with no rows often does not know their shape either.
    full = [(path, layout) for path, layout in found if layout.shape[0]] or found[:1]
    check_alike([path for path, _ in full], [layout for _, layout in full])
    parts = [(path, (it.offset, it.offset + it.size), it.header) for path, it in full]
    drive, starts = Drive._join(functools.partial(_native.Drive.join, parts), **options)
    return drive, _moved([layout for _, layout in full], starts)


def join_tables(
    tables: Sequence[_native.Table], layouts: Sequence[Layout], options: dict[str, Any]
) -> tuple[Drive, list[Layout]]:
    """A drive of the files of open tables, and the place on it of each of their `layouts`."""
    full = [layout for layout in layouts if layout.size]
    # Rows of no bytes are in no file.
    join = functools.partial(_native.Table.join, tables if full else [])
    drive, starts = Drive._join(join, **options)
    return drive, _moved(full, starts) or _moved(layouts, [0] * len(layouts))


def _moved(layouts: Sequence[Layout], starts: Sequence[int]) -> list[Layout]:
    return [
        layout._replace(offset=start, header=None)
        for layout, start in zip(layouts, starts, strict=True)
    ]
