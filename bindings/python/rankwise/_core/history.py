"""What a group remembers of its calls."""

from typing import Literal, NamedTuple

from rankwise import _native


class CallRecord(NamedTuple):
    """One entry of `Group.history()`."""

    number: int | None
    """A collective's number in its group, as errors give it. None for a message."""
    call: str
    """Such as "all_reduce(float32[1024], sum)"."""
    state: Literal["running", "done", "failed"]
    start: float
    """As `time.time()`."""
    duration: float
    """In seconds; so far, if it is running."""


CallRecord.__module__ = "rankwise"


def record_of(call: _native.CallRecord) -> CallRecord:
    return CallRecord(call.number or None, call.call, call.state, call.start, call.duration)
