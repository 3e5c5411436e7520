"""Calls in flight, and the thread that runs their callbacks."""

import contextlib
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

from rankwise import _native
from rankwise._arrays.gpu_arrays import GpuView
from rankwise._core.arguments import Time, listed, optional_seconds


class Work:
    """A call in flight. Until it has finished, leave its input unchanged and its output unread.

    Dropping a Work does not cancel the call, and its arrays stay alive. `await work` gives the
    result without blocking the event loop. Cancelling the await of a receive withdraws it.

    Until an async call on a CPU tensor has been waited for, its storage can be freed with
    `resize_(0)`, and any other resize raises. Before torch 2.16 that cannot be enforced, so do not
    resize a storage that a call is using.
    """

    __module__ = "rankwise"

    def __init__(
        self, pending: _native.PendingCall, finish: Callable[[Any], Any], gpu: GpuView | None = None
    ) -> None:
        self._pending = pending
        self._gpu = None if gpu is None else (gpu.library, gpu.memory.device)
        self._finish: Callable[[Any], Any] | None = finish
        self._taken = False
        self._value: Any = None
        self._lock = threading.RLock()
        self._awaiters = 0
        self._tasks: dict[object, Generator[Any, None, Any]] = {}

    def wait(self, timeout: Time | None = None) -> Any:
        """Returns what the blocking call would have, or raises its error.

        If `timeout` passes first, raises TimeoutError, and the call and the group carry on.
        On NCCL it makes the current stream wait for the call, and blocks only if given a timeout.
        """
        limit = optional_seconds(timeout)
        if self._gpu is not None and self._finish is not None:
            library, device = self._gpu
            if limit is None and not library.has_streams:
                limit = math.inf  # With any limit, the host waits.
            sender = self._pending.wait_on(library.stream(device), limit)
            return self._finish(None if sender < 0 else sender)
        self._pending.wait(limit)
        with self._lock:
            if not self._taken:
                self._value, self._taken = self._pending.take_result(), True
            if self._finish is not None:
                self._value, self._finish = self._finish(self._value), None
            return self._value

    def done(self) -> bool:
        """Whether the call has finished, by success or failure."""
        return self._pending.done()

    def cancel(self) -> bool:
        """Withdraws a receive that no wait or wait_any has returned, and says whether it was one.

        Its message is left for the next receive. If it has already reached the array, it is taken
        from there, so leave the array unchanged until then. `wait` then raises AbortedError, and
        the group stays usable. NCCL cannot withdraw a receive, so there this aborts the group.
        """
        return self._pending.cancel()

    def add_done_callback(self, callback: Callable[["Work"], object]) -> None:
        """Runs `callback(work)` once the call has finished, by success or failure.

        It runs at once if the call has finished, and otherwise on one thread that runs all
        callbacks in turn. What it raises is logged.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {type(callback).__name__}")
        if self.done():
            _run_callback(callback, self)
        else:
            when_done(self._pending, lambda: _run_callback(callback, self))

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # Slow to import, and whoever awaits has done so.

        if not self.done():
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            def wake(_: Work) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                    loop.call_soon_threadsafe(finished.set)

            self.add_done_callback(wake)
            self._awaiters += 1
            try:
                yield from finished.wait().__await__()
            except asyncio.CancelledError:
                if self._awaiters == 1:
                    self.cancel()
                raise
            finally:
                self._awaiters -= 1
        return self.wait()

    # asyncio wraps a mere awaitable in a coroutine, and never awaits it if the task is cancelled
    # before its first step, as by wait_for(work, 0). With a coroutine's three methods, a Work is
    # the task's own coroutine, so it sees that cancellation too.

    def send(self, _: None) -> Any:
        """For asyncio only."""
        task = sys.modules["asyncio"].current_task()
        steps = self._tasks.pop(task, None) or self.__await__()
        awaited = next(steps)
        self._tasks[task] = steps
        return awaited

    def throw(self, error: BaseException) -> Any:
        """For asyncio only."""
        if steps := self._tasks.pop(sys.modules["asyncio"].current_task(), None):
            steps.throw(error)
        if self._awaiters == 0:
            self.cancel()
        raise error

    def close(self) -> None:
        """For asyncio only."""


def wait_any(works: Iterable[Work], timeout: Time | None = None) -> int:
    """Waits until one of the calls has finished, and returns the lowest index of such a call.

    That Work's `wait` then returns its result or raises its error. The calls may belong to
    different groups. If `timeout` passes first, it raises TimeoutError, and the calls carry on.
    """
    given = listed(works, "works")
    for work in given:
        if not isinstance(work, Work):
            raise TypeError(f"wait_any takes Works, not {type(work).__name__}")
    return _native.wait_any([work._pending for work in given], optional_seconds(timeout))


def peek(work: Work) -> None:
    """Raises the call's error if it has one. Unlike a wait, that has no effect on the group."""
    work._pending.peek()


def _run_callback(callback: Callable[[Work], object], work: Work) -> None:
    try:
        callback(work)
    except Exception:
        logging.getLogger("rankwise").exception("a Work's callback raised")


def when_done(
    call: _native.PendingCall | _native.RemoteCall, callback: Callable[[], object]
) -> None:
    """Runs `callback` on the callback thread, so that no library thread ever needs the GIL."""
    if _first_use.acquire(blocking=False):
        threading.Thread(target=_run_callbacks, name="rankwise-callbacks", daemon=True).start()
    call.when_done(_completions, callback)


def _run_callbacks() -> None:
    while True:
        # Not even SystemExit may end the thread that the other callbacks need.
        with contextlib.suppress(BaseException):
            _completions.pop()()


def _reset_callbacks() -> None:
    global _completions, _first_use
    _completions, _first_use = _native.CompletionQueue(), threading.Lock()


_completions, _first_use = _native.CompletionQueue(), threading.Lock()
os.register_at_fork(after_in_child=_reset_callbacks)
