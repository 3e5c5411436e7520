"""The failures of communication. A bad argument is a TypeError or a ValueError instead."""

import builtins
from collections.abc import Iterable


class Error(RuntimeError):
    """A failure of communication. The group stays failed, and raises it again on every call."""

    __module__ = "rankwise"

    ranks: list[int]
    """The ranks at fault, ascending. They are global ranks, also when a subgroup failed."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class MismatchError(Error):
    """Ranks made different calls, or only some refused one. No output on the CPU was touched."""

    __module__ = "rankwise"


class PeerLostError(Error):
    """A rank or the store died, or a rank left while others still needed it."""

    __module__ = "rankwise"


class TimeoutError(Error, builtins.TimeoutError):
    """A wait ran out of time. It is also Python's own TimeoutError."""

    __module__ = "rankwise"


class AbortedError(Error):
    """A rank called abort(), was interrupted, or closed the group with work in flight."""

    __module__ = "rankwise"


class RendezvousError(Error):
    """A group could not be formed, or a store could not be opened."""

    __module__ = "rankwise"
