"""Turns the workers' replies into results and exceptions."""

import collections
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwise import _native
from rankwise._errors import AbortedError, Error, PeerLostError
from rankwise._rpc import errors
from rankwise._rpc.pickling import loads
from rankwise._session import protocol
from rankwise._session.registry import Registry

Calls = Sequence[_native.RemoteCall]

# After a PeerLostError, the Registry has this long to say who was lost, and how.
_LOSS_SECONDS = 1.5
_NO_TASK = -2


class _Failure(NamedTuple):
    error: Exception
    # The key of the Ref whose task first raised it, -1 for another task, or _NO_TASK.
    origin: int = _NO_TASK


class Results:
    """Each call must have finished, and may be passed to of_all() only once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._watched: collections.deque[Calls] = collections.deque()
        self._unreported: dict[int, Exception] = {}  # The errors of watched tasks, by origin.
        self._reported: set[int] = set()
        self._first_current_key = 0  # Refs with lower keys predate the last replacement.

    def of_all(self, calls: Calls) -> list[Any]:
        if all(call.succeeded() for call in calls):
            return [loads(call.take()[1]) for call in calls]
        # Held in a variable, the exception would form a cycle that keeps Refs alive.
        raise self._report(self._first_cause(calls))

    def _report(self, failure: _Failure) -> Exception:
        with self._lock:
            self._collect_finished()
            self._reported.add(failure.origin)
            cause = self._unreported.pop(failure.origin, failure.error)
        return cause if isinstance(failure.error, AbortedError) else failure.error

    def watch(self, calls: Calls) -> None:
        """Tracks the unfinished task behind a Ref, which has no future to carry its error."""
        self._watched.append(calls)
        self._collect_finished()

    def take_unreported(self) -> Exception | None:
        """Returns the oldest error of a watched task that no call has raised yet."""
        with self._lock:
            self._collect_finished()
            if not self._unreported:
                return None
            self._reported.add(origin := next(iter(self._unreported)))
            return self._unreported.pop(origin)

    def forget_loss(self, next_key: int) -> None:
        """The lost workers are being replaced, so sync() is not to raise their loss afterwards."""
        with self._lock:
            self._collect_finished()
            self._unreported.pop(_NO_TASK, None)
            self._reported.discard(_NO_TASK)
            self._first_current_key = next_key

    def _collect_finished(self) -> None:
        with self._lock:
            while self._watched and all(call.wait(0) for call in self._watched[0]):
                calls = self._watched.popleft()
                if not all(call.succeeded() for call in calls):
                    error, origin = self._first_cause(calls)
                    if origin not in self._reported:
                        self._unreported.setdefault(origin, error)

    def _first_cause(self, calls: Calls) -> _Failure:
        failures = [_failure_of(call) for call in calls if not call.succeeded()]
        first = min(failures, key=lambda each: isinstance(each.error, AbortedError))
        if 0 <= first.origin < self._first_current_key:  # It is no news of the present workers.
            return first
        if isinstance(first.error, PeerLostError):
            self._registry.lost.wait(_LOSS_SECONDS)
        if not isinstance(first.error, PeerLostError | AbortedError):
            return first
        # A future whose task was abandoned may be completed only after the replacement.
        loss = self._registry.loss(replaced_too=str(first.error) == protocol.WORKER_LOST)
        return _Failure(loss) if loss else first


def _failure_of(call: _native.RemoteCall) -> _Failure:
    try:
        _, parts = call.take()
    except Error as error:
        return _Failure(error.with_traceback(None))
    return _Failure(errors.unpack(parts), int(bytes(parts[-1])))
