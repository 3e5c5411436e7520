"""The description of one call, as Python hands it to the native module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final


class AnySource(Enum):
    """As the `src` of a receive: whichever rank sends first."""

    ANY_SOURCE = "any"

    def __repr__(self) -> str:
        return "rankwise.ANY_SOURCE"


ANY_SOURCE: Final = AnySource.ANY_SOURCE

Source = int | AnySource


def _unchanged(returned: Any) -> Any:
    return returned


@dataclass(slots=True)
class Op:
    """native/call.cpp reads all but `finish` into the C++ Op of include/rankwise/op.h."""

    kind: int
    input: Any = None
    output: Any = None
    """To work in place, it is the same object as `input`."""
    reduce_op: str = "sum"
    peer: Source | None = 0
    finish: Callable[[Any], Any] = _unchanged
    """Turns what the native call returns into the caller's result."""
    tag: int = 0
    parts: Sequence[Any] = ()
    row: int = 1
    inbox: list[Any] | Callable[[Any], Any] | bool | None = None
    """Where the parts of an uneven call arrive, if not in new arrays of bytes: in a list with an
    array for each rank, or in the GpuMemory that a function allocates. For a reduction, True asks
    for every rank's value. For a tree, it is the function that plans a leaf."""
    variant: int = 0
    ordered: bool = False
    timeout: float = 0.0
