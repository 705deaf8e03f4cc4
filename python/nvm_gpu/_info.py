"""Which path is in use and why, and where rows have come from."""

from typing import NamedTuple


class Info(NamedTuple):
    """How a drive's data reaches a GPU."""

    path: str | None
    """Either "direct" or "staged", or None until a GPU has used the drive."""
    reason: str
    """Why it is that path."""
    warnings: list[str]
    """What makes it slower than it could be."""


class Stats(NamedTuple):
    """Bytes of a table's rows, by where a GPU got them. In a large batch, a row counts once."""

    gpu_cache: int
    """Through the table's cache, whose misses `cache_counts` counts."""
    page_cache: int
    """From the page cache, in place."""
    drive: int
    """By NVMe commands, which for a file may also be served from the page cache."""
    pinned: int
    """The bytes of its file that are pinned now. Unlike the others, it is not a running total."""
