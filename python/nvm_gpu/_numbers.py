"""Checking a caller's integers before they reach code in which they have a fixed width."""

import math
import numbers
import operator
from typing import SupportsIndex

from . import _native

Size = int | float | str


def unsigned(name: str, value: SupportsIndex, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def signed(name: str, value: SupportsIndex) -> int:
    """The value, if it is an integer that fits 64 bits with a sign."""
    number = operator.index(value)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"{name} must fit 64 bits, and is {number}")
    return number


def size_of(name: str, value: Size, bits: int = 64) -> int:
    """A size or a count, from text such as "1.5GiB", or from a number, which is rounded down."""
    if isinstance(value, str):
        try:
            value = _native.parse_size(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    elif isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        if not (math.isfinite(value) and (value == 0 or value >= 1)):
            raise ValueError(f"{name} must be 0, or a finite number from 1, not {value}")
        value = int(value)
    return unsigned(name, value, bits)  # type: ignore[arg-type]
