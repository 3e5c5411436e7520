"""Checks of plain arguments, with errors that name them."""

import operator
from collections.abc import Iterable
from datetime import timedelta
from numbers import Real
from typing import Any, TypeVar

import numpy as np

Time = float | timedelta
T = TypeVar("T")


def seconds(value: Time, name: str = "timeout") -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Real):
        return float(value)
    raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")


def optional_seconds(value: Time | None) -> float | None:
    return None if value is None else seconds(value)


def integer(value: Any, name: str, bits: int = 32) -> int:
    """`value` as an int that fits a signed integer of `bits`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError(f"{name} is {number}, which is out of range")
    return number


def positive(value: Any, name: str, bits: int = 32) -> int:
    if (number := integer(value, name, bits)) < 1:
        raise ValueError(f"{name} must be 1 or more, not {number}")
    return number


def optional_integer(value: Any, name: str, bits: int = 32) -> int | None:
    return None if value is None else integer(value, name, bits)


def shape_of(value: Any) -> tuple[int, ...]:
    """An array's shape, given as NumPy takes it: one length, or several."""
    lengths = value if np.ndim(value) else [value]
    shape = tuple(integer(length, "a length in shape", 64) for length in lengths)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative length")
    return shape


def text(value: str | bytes, name: str) -> bytes:
    """Encodes as the operating system's own text is, so that any argument or path passes."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"{name} must be str or bytes, not {type(value).__name__}")


def optional_text(value: str | bytes | None, name: str) -> bytes | None:
    return None if value is None else text(value, name)


def listed(values: Iterable[T], name: str) -> list[T]:
    """Refuses what iterates as something else than the caller meant."""
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)
