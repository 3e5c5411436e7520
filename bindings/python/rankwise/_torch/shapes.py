"""The shapes of the tensors in a call's lists, which the group sees only as bytes.

As in the group, only the dimensions longer than 1 count, and a flat tensor meets any shape.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from rankwise._arrays.views import Array

Shape = tuple[int, ...]

FLAT = (-1,)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _is_flat(shape: Shape) -> bool:
    return 0 in shape or len(_squeezed(shape)) < 2


def require_alike(sent: Shape, received: Shape) -> None:
    """A difference in size is left to the group, which can name the rank at fault."""
    if sent == received or _is_flat(sent) or _is_flat(received):
        return
    if _squeezed(sent) != _squeezed(received) and math.prod(sent) == math.prod(received):
        raise ValueError(
            f"a tensor of shape {tuple(sent)} is meant for an output of shape {tuple(received)}; "
            "give the output that shape, or make it flat"
        )


def common(shapes: Iterable[Shape]) -> Shape:
    """The shape that all but the flat ones have. If there is none, FLAT."""
    found = {_squeezed(shape) for shape in shapes if not _is_flat(shape)}
    return found.pop() if len(found) == 1 else FLAT


def _expecting(rows: set[Shape]) -> Array:
    """An uneven call's output is an empty array, whose rows have the shape that ranks compare."""
    return np.empty((0, *rows.pop()) if len(rows) == 1 else 0, np.uint8)


@functools.lru_cache(maxsize=256)
def rows_of_gathered(sent: Shape, targets: tuple[Shape, ...]) -> Array:
    """Every rank lists the same shapes, so any that is not flat can be compared between ranks."""
    even = len({math.prod(shape) for shape in targets}) == 1
    shapes = (sent, *targets) if even else targets
    return _expecting({_squeezed(shape)[1:] for shape in shapes if not _is_flat(shape)})


@functools.lru_cache(maxsize=256)
def rows_of_exchanged(parts: tuple[Shape, ...]) -> Array:
    """A rank knows only its own parts, so if one of them is flat it has no shape to compare."""
    flat = any(map(_is_flat, parts))
    return _expecting(set() if flat else {_squeezed(shape)[1:] for shape in parts})


@functools.lru_cache(maxsize=256)
def rows_of_split(sent: Shape, received: Shape) -> Array:
    """For one input and one output, each split along its first dimension."""
    return _expecting({_squeezed(sent), _squeezed(received)})
