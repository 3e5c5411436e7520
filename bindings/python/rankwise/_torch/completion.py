"""Runs code once the calls of a Work have finished."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence

import rankwise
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
        self._calls = calls
        if not self.check():
            when_done(calls, self.check)

    def check(self) -> bool:
        """Returns whether the calls have finished. If so, every observer has run by then."""
        if self._calls is None or not all(call.done() for call in self._calls):
            return False
        with self._lock:
            observers, self._observers = self._observers, []
            error = _error_of(self._calls) if observers else None
            for observer in observers:
                observer(error)
        return True


def _error_of(finished: Sequence[Call]) -> Exception | None:
    try:
        for call in finished:
            call.wait() if isinstance(call, rankwise.Work) else call.result()
    except Exception as error:
        return error
    return None
