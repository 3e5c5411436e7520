"""The description of one call, as Python hands it to the native module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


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
    peer: int | None = 0
    finish: Callable[[Any], Any] = _unchanged
    """Turns what the native call returns into the caller's result."""
    tag: int = 0
    parts: Sequence[Any] = ()
    row: int = 1
    inbox: list[Any] | Callable[[int], Any] | bool | None = None
    """Where the parts of an uneven call arrive, if not in new arrays of bytes: in a list with an
    array for each rank, or in the GpuMemory that a function allocates. For a reduction, True asks
    for every rank's value."""
    variant: int = 0
    ordered: bool = False
    timeout: float = 0.0
