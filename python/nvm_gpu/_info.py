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
    """Bytes of a table's rows, by where they came from. A GPU's large batch has each row once."""

    gpu_cache: int
    """From the table's cache."""
    page_cache: int
    """From the page cache: read in place by a GPU, or copied by the CPU."""
    drive: int
    """By NVMe commands, or by read calls for what was not known to be cached."""
    pinned: int
    """The bytes of its file that are pinned now. Unlike the others, it is not a running total."""
