"""Checking a caller's integers before they reach code in which they have a fixed width."""

import operator
from typing import SupportsIndex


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
