"""Runs code once the calls of a Work have finished."""

import collections
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Sequence

import rankwise
from rankwise._core.work import peek
from rankwise._torch.thread_pool import callback_pool

Call = rankwise.Work | concurrent.futures.Future[None]
"""A native call, or a task in the group's queue."""

Observer = Callable[[Exception | None], object]


def when_done(calls: Sequence[Call], task: Callable[[], object]) -> None:
    """Runs the task on a thread of its own."""
    call = next((call for call in calls if not call.done()), None)
    if call is None:
        callback_pool.submit(task)
    else:
        call.add_done_callback(lambda _: when_done(calls, task))


class Completion:
    """Gives its observers the calls' error, or None. It holds no tensors, which on a GPU must be
    free before the calls have finished.
    """

    def __init__(self) -> None:
        self._calls: Sequence[Call] | None = None
        self._observers: list[Observer] = []
        self._lock = threading.RLock()

    def add(self, observer: Observer) -> None:
        with self._lock:
            self._observers.append(observer)

    def watch(self, calls: Sequence[Call]) -> None:
        """Whoever waits for the calls should check(). If nobody does, the poller will."""
        self._calls = calls
        if not self.check():
            _poller.add(self)

    def is_done(self) -> bool:
        return (calls := self._calls) is not None and all(call.done() for call in calls)

    def has_observers(self) -> bool:
        return bool(self._observers)

    def check(self) -> bool:
        """Returns whether the calls have finished. If so, every observer has run by then."""
        if not self.is_done():
            return False
        with self._lock:
            observers, self._observers = self._observers, []
            error = _error_of(self._calls or ()) if observers else None
            for observer in observers:
                observer(error)
            self._calls = ()  # They hold their arrays.
        return True


class _Poller:
    """torch's flight recorder observes every call. Waking a thread for each would cost several
    times as much as the call, so this looks at them now and then.
    """

    _SECONDS = 0.05

    def __init__(self) -> None:
        self._unfinished: collections.deque[Completion] = collections.deque()
        self._running = threading.Lock()

    def add(self, completion: Completion) -> None:
        self._unfinished.append(completion)
        if self._running.acquire(blocking=False):
            callback_pool.submit(self._poll)

    def _poll(self) -> None:
        time.sleep(self._SECONDS)
        for _ in range(len(self._unfinished)):
            completion = self._unfinished.popleft()
            # An observer may block, so each gets a thread of its own.
            if not completion.is_done():
                self._unfinished.append(completion)
            elif completion.has_observers():
                callback_pool.submit(completion.check)
        self._running.release()
        if self._unfinished and self._running.acquire(blocking=False):
            callback_pool.submit(self._poll)


_poller = _Poller()
os.register_at_fork(after_in_child=_poller.__init__)  # type: ignore[misc]


def _error_of(finished: Sequence[Call]) -> Exception | None:
    try:
        for call in finished:
            peek(call) if isinstance(call, rankwise.Work) else call.result()
    except Exception as error:
        return error
    return None
