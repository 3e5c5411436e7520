"""Tells the loss of a rank from the errors that a new group would not cure."""

import re
import time
import traceback
from collections.abc import Iterable, Iterator

from rankwise import _native
from rankwise._core.op import Op
from rankwise._errors import AbortedError, Error, PeerLostError, RendezvousError

_CHANGE = "the job's members are changing"
_NOTICE_SECONDS = 2.0


def interrupt(handles: Iterable[_native.Handle], cause: str) -> None:
    """Ends every wait on those groups, on all their ranks, with an error that counts as a loss."""
    for handle in handles:
        handle.abort(f"{_CHANGE}: {cause}".encode(errors="backslashreplace"))


def is_loss(error: Exception, handle: _native.Handle, outer: BaseException | None = None) -> bool:
    """Whether a lost rank is the cause of the error. `handle` is the group of all members.

    `outer` is an older error that the program is still handling, and so is no cause.
    """
    for each in _chain(error, outer):
        if isinstance(each, Error):
            # A group that was being formed or closed knows less about the cause than the job does.
            may_follow = isinstance(each, AbortedError | RendezvousError)
            return _is_own_loss(each) or (may_follow and _loss_of(handle) is not None)
        if not isinstance(each, RuntimeError):
            continue
        # A future of torch's keeps only the text of an error, and its other backends have theirs.
        if "PeerLostError: " in str(each) or _CHANGE in str(each):
            return True
        if _comes_from_torch(each) and re.search("gloo|nccl", str(each), re.IGNORECASE):
            _await_failure(handle)
        loss = _loss_of(handle)
        if loss and (_comes_from_torch(each) or str(loss).splitlines()[0] in str(each)):
            return True
    return False


def failure_of(handle: _native.Handle) -> Error | None:
    """Returns the error with which the group has failed, if it has."""
    if handle.failed():
        try:
            _native.run(handle, Op(_native.BARRIER))  # Any call raises that error at once.
        except Error as error:
            return error
    return None


def _await_failure(handle: _native.Handle) -> None:
    """Another library may see a connection close before the coordinator has told of the death."""
    deadline = time.monotonic() + _NOTICE_SECONDS
    while not handle.failed() and time.monotonic() < deadline:
        time.sleep(0.005)


def _loss_of(handle: _native.Handle) -> Error | None:
    failure = failure_of(handle)
    return failure if failure is not None and _is_own_loss(failure) else None


def _is_own_loss(error: Error) -> bool:
    return isinstance(error, PeerLostError) or (
        isinstance(error, AbortedError) and _CHANGE in str(error)
    )


def _chain(error: BaseException | None, outer: BaseException | None) -> Iterator[BaseException]:
    seen = {id(outer)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _comes_from_torch(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__name__", "").startswith("torch.")
