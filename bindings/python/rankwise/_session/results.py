"""The workers' replies as results and errors."""

import collections
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwise import _native
from rankwise._errors import AbortedError, Error, PeerLostError
from rankwise._rpc import errors
from rankwise._rpc.pickling import loads
from rankwise._session.registry import Registry

Calls = Sequence[_native.RemoteCall]

# How long the sign of a loss waits for the Registry to say who was lost, and how.
_LOSS_SECONDS = 1.5


class _Failure(NamedTuple):
    error: Exception
    origin: int = -2
    """The key of the Ref whose task raised it first. It is -1 for another task, and -2 for none."""


class Results:
    """Its methods take calls that have finished, each once."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._watched: collections.deque[Calls] = collections.deque()
        self._unreported: dict[int, Exception] = {}
        """The errors of watched tasks, by origin."""
        self._reported: set[int] = set()

    def of_one(self, call: _native.RemoteCall) -> Any:
        return self.of_all([call])[0]

    def of_all(self, calls: Calls) -> list[Any]:
        """Raises the first cause, if any failed."""
        if all(call.succeeded() for call in calls):
            return [loads(call.take()[1]) for call in calls]
        raise self._tell(self._first_cause(calls))  # In a variable, it would keep Refs in a cycle.

    def _tell(self, failure: _Failure) -> Exception:
        with self._lock:
            self._review()
            self._reported.add(failure.origin)
            cause = self._unreported.pop(failure.origin, failure.error)
        return cause if isinstance(failure.error, AbortedError) else failure.error

    def watch(self, calls: Calls) -> None:
        """For the unfinished task behind a Ref, which has no future to fail."""
        self._watched.append(calls)
        self._review()

    def take_unreported(self) -> Exception | None:
        """The oldest error of a watched task that no call has raised."""
        with self._lock:
            self._review()
            if not self._unreported:
                return None
            self._reported.add(origin := next(iter(self._unreported)))
            return self._unreported.pop(origin)

    def _review(self) -> None:
        with self._lock:
            while self._watched and all(call.wait(0) for call in self._watched[0]):
                calls = self._watched.popleft()
                if not all(call.succeeded() for call in calls):
                    error, origin = self._first_cause(calls)
                    if origin not in self._reported:
                        self._unreported.setdefault(origin, error)

    def _first_cause(self, calls: Calls) -> _Failure:
        failures = [self._failure(call) for call in calls if not call.succeeded()]
        first = min(failures, key=lambda each: isinstance(each.error, AbortedError))
        if isinstance(first.error, PeerLostError):
            self._registry.lost.wait(_LOSS_SECONDS)
        if isinstance(first.error, PeerLostError | AbortedError) and (
            loss := self._registry.loss()
        ):
            return _Failure(loss)
        return first

    def _failure(self, call: _native.RemoteCall) -> _Failure:
        try:
            _, parts = call.take()
        except Error as error:
            return _Failure(error.with_traceback(None))
        return _Failure(errors.unpack(parts), int(bytes(parts[-1])))
