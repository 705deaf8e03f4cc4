"""Open tables by number, since a PyTorch operator takes no object of ours."""

import secrets
import weakref
from typing import Any

TABLES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(table: object) -> int:
    """Returns the table's number.

    `torch.export` saves that number in its program, so it is random: where the program is loaded,
    it must name no other table.
    """
    number = secrets.randbits(62)
    TABLES[number] = table
    return number


def find(number: int) -> Any:
    if (table := TABLES.get(number)) is None:
        raise ValueError(
            "the table of this compiled function has been deleted, or was another process's\n"
            "help: open the table here, and compile or export the function again"
        )
    return table
