"""The workers' replies as results and errors."""

import collections
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwise import _native
from rankwise._errors import AbortedError, Error, PeerLostError
from rankwise._remote import errors
from rankwise._remote.pickling import loads
from rankwise._session.desk import Desk

Calls = Sequence[_native.RemoteCall]

# How long the sign of a loss waits for the Desk to say who was lost, and how.
_LOSS_SECONDS = 1.5


class _Failure(NamedTuple):
    error: Exception
    origin: int | None = None
    """The task that raised it first, and whose Ref a later one may have needed."""


class Outcomes:
    """Its methods take calls that have finished, each once."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._lock = threading.RLock()
        self._watched: collections.deque[Calls] = collections.deque()
        self._errors: dict[int | None, Exception | None] = {}
        """By origin. None once the program has been told."""

    def of_one(self, call: _native.RemoteCall) -> Any:
        return self.of_all([call])[0]

    def of_all(self, calls: Calls) -> list[Any]:
        """Raises the first cause, if any failed."""
        if (failure := self._first_cause(calls)) is None:
            return [loads(call.take()[1]) for call in calls]
        with self._lock:
            self._review()
            cause, self._errors[failure.origin] = self._errors.get(failure.origin), None
        raise cause if cause and isinstance(failure.error, AbortedError) else failure.error

    def watch(self, calls: Calls) -> None:
        """For the unfinished task behind a Ref, which has no future to fail."""
        self._watched.append(calls)
        self._review()

    def take_untold(self) -> Exception | None:
        """The oldest error of a watched task that no call has raised."""
        with self._lock:
            self._review()
            for origin, error in self._errors.items():
                if error is not None:
                    self._errors[origin] = None
                    return error
        return None

    def _review(self) -> None:
        with self._lock:
            while self._watched and all(call.wait(0) for call in self._watched[0]):
                if failure := self._first_cause(self._watched.popleft()):
                    self._errors.setdefault(failure.origin, failure.error)

    def _first_cause(self, calls: Calls) -> _Failure | None:
        failures = [self._failure(call) for call in calls if not call.succeeded()]
        if not failures:
            return None
        first = min(failures, key=lambda each: isinstance(each.error, AbortedError))
        if isinstance(first.error, PeerLostError):
            self._desk.lost.wait(_LOSS_SECONDS)
        if isinstance(first.error, PeerLostError | AbortedError) and (loss := self._desk.loss()):
            return _Failure(loss)
        return first

    def _failure(self, call: _native.RemoteCall) -> _Failure:
        try:
            _, parts = call.take()
        except Error as error:
            return _Failure(error)
        return _Failure(errors.unpack(parts), int(bytes(parts[-1])))
