"""Open tables by number, since a PyTorch operator takes no object of ours."""

import itertools
import weakref
from typing import Any

TABLES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def register(table: object) -> int:
    """Returns a number that no other table ever has."""
    number = next(_NUMBERS)
    TABLES[number] = table
    return number
