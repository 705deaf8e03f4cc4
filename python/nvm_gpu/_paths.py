"""Paths as users give them: one, a list, or a pattern."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from ._errors import InvalidError

OneName = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def path_text(path: OneName) -> str:
    """pathlib drops the "./" that tells a file called emu from the emulated drive."""
    text = os.fsdecode(path)
    is_relative = isinstance(path, os.PathLike) and not os.path.isabs(text)
    return os.path.join(os.getcwd(), text) if is_relative else text


def _numeric_order(path: str) -> tuple[list[str | int], str]:
    """Sorts "part-9" before "part-10". Text and numbers alternate, so like meets like."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


def in_order(given: OneName | Iterable[Any], what: str) -> list[Any]:
    """A list as it is, or the files that a pattern matches, in numeric order."""
    if isinstance(given, (set, frozenset)):
        raise TypeError(f"{what} must be a list, in order, not a {type(given).__name__}")
    if not isinstance(given, (str, bytes, os.PathLike)):
        if listed := list(given):
            return listed
        raise ValueError(f"the list of {what} is empty")
    pattern = os.fsdecode(given)
    # The pattern starts after the folders that exist, whose own names may have brackets.
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    rest = pattern[len(folder) :].lstrip("/")
    found = glob.glob(os.path.join(glob.escape(folder), rest), recursive=True)
    if files := sorted(filter(os.path.isfile, found), key=_numeric_order):
        return files
    raise InvalidError(
        f"no file matches {pattern}\nhelp: pass a list of {what}, or a pattern such as part-*.npy"
    )
