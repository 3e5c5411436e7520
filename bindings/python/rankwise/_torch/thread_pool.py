"""Threads for the parts of an async call that run Python: copies, and its future's callbacks."""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

_EXIT_SECONDS = 5.0
_IDLE_SECONDS = 5.0

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()
_this_thread = threading.local()


def current_pool() -> "ThreadPool | None":
    return getattr(_this_thread, "pool", None)


class ThreadPool:
    """A serial pool runs its tasks in order on one thread. Any other gives each task a thread of
    its own, so that one task may wait for another.

    ThreadPoolExecutor does not serve, because Python joins its threads before the groups close at
    exit, and a task may be waiting in a collective that only closing can end.
    """

    def __init__(self, serial: bool) -> None:
        self.serial = serial
        self.unfinished = 0
        self._waiting: collections.deque[tuple[Callable[[], object], Future[None]]]
        self._waiting = collections.deque()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def submit(self, task: Callable[[], object]) -> Future[None]:
        """What a serial pool's own task submits runs at once, ahead of the tasks that wait."""
        future: Future[None] = Future()
        if self.serial and current_pool() is self:
            _complete(future, _error_of(task))
            return future
        with self._changed:
            if self._closed and not self.serial:
                return future
            self._waiting.append((task, future))
            self.unfinished += 1
            if len(self._threads) < (1 if self.serial else self.unfinished):
                thread = threading.Thread(target=self._serve, name="rankwise-torch", daemon=True)
                thread.start()
                self._threads.add(thread)
                _pools.add(self)
            self._changed.notify_all()
        return future

    def run(self, task: Callable[[], object]) -> None:
        """Runs the task on another thread and waits for it. At exit it drops the task."""
        with self._changed:
            future = None if self._closed else self.submit(task)
        if future is not None:
            future.result()

    def drain(self) -> None:
        if self.unfinished and current_pool() is not self:
            with self._changed:
                self._changed.wait_for(lambda: not self.unfinished)

    def close(self, timeout: float = 0) -> None:
        """Lets the threads end once they have nothing to do, and waits that long for each."""
        with self._changed:
            self._closed, others = True, self._threads - {threading.current_thread()}
            self._changed.notify_all()
        for thread in others:
            thread.join(timeout)

    def _serve(self) -> None:
        _this_thread.pool = self
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed, _IDLE_SECONDS)
                if not self._waiting:
                    return self._threads.remove(threading.current_thread())
                task, future = self._waiting.popleft()
            error = _error_of(task)
            del task  # It may hold tensors.
            with self._changed:
                self.unfinished -= 1  # First, so that whoever waited for it finds the pool idle.
                _complete(future, error)
                self._changed.notify_all()
            del future, error


def _error_of(task: Callable[[], object]) -> BaseException | None:
    try:
        task()
    except BaseException as error:
        return error
    return None


def _complete(future: Future[None], error: BaseException | None) -> None:
    if error is None:
        future.set_result(None)
    else:
        future.set_exception(error)


callback_pool = ThreadPool(serial=False)
"""Completes torch's futures, and so runs their callbacks."""


def close_pools() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    for pool in list(_pools):
        pool.close(_EXIT_SECONDS)


os.register_at_fork(after_in_child=_pools.clear)
os.register_at_fork(after_in_child=lambda: ThreadPool.__init__(callback_pool, serial=False))
