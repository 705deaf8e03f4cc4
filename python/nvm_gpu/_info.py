"""Which path is in use, and why."""

from typing import NamedTuple


class Info(NamedTuple):
    """How a drive's data reaches a GPU."""

    path: str | None
    """Either "direct" or "staged", or None until a GPU has used the drive."""
    reason: str
    """Why it is that path."""
    warnings: list[str]
    """What makes it slower than it could be."""
