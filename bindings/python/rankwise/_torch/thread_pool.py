"""Threads for what an async call needs of Python: copies, and its future's callbacks."""

import atexit
import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable

import rankwise
from rankwise._core.group import close_all

_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()
_PARTING_SECONDS = 5.0
_IDLE_SECONDS = 5.0
_IN_LINE = "rankwise-torch"


class Task:
    """A function's turn, with the wait() and done() of a native call."""

    def __init__(self, function: Callable[[], object], lane: "Lane") -> None:
        self._lane = lane
        self._function: Callable[[], object] | None = function
        self._error: BaseException | None = None
        self._finished = threading.Event()
        self._callbacks: list[Callable[[Task], object]] = []

    def run(self) -> None:
        function, self._function = self._function, None
        try:
            assert function is not None
            function()
        except BaseException as error:
            self._error = error

    def finish(self) -> None:
        self._finished.set()
        with contextlib.suppress(IndexError):
            while True:
                self._callbacks.pop()(self)

    def add_done_callback(self, callback: Callable[["Task"], object]) -> None:
        self._callbacks.append(callback)
        if self.done():
            self.finish()

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout: float | None) -> None:
        if self._lane.is_current and not self.done():
            raise rankwise.Error(
                "a callback of a future from a backward pass cannot wait for a later call of its "
                "group, because that call waits for the callback"
            )
        if not self._finished.wait(timeout):
            raise rankwise.TimeoutError(
                f"the call has not finished within {timeout:g} s; it is still running"
            )
        if self._error is not None:
            raise self._error


class Lane:
    """Runs tasks in turn. While it has any, a group's other calls line up behind them.

    Calls that a task makes itself run at once, and so come before those.
    """

    def __init__(self, name: str = _IN_LINE) -> None:
        self._name = name
        self.tasks: collections.deque[Task] = collections.deque()
        """The first may be running."""
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def add(self, function: Callable[[], object]) -> Task:
        task = Task(function, self)
        if self.is_current:
            task.run()
            task.finish()
            return task
        with self._changed:
            self.tasks.append(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()
                _lanes.add(self)
            self._changed.notify_all()
        return task

    def drain(self) -> None:
        if not self.is_current:
            with self._changed:
                self._changed.wait_for(lambda: not self.tasks)

    def close(self, patience: float = 0) -> None:
        """The thread ends once it has nothing to do."""
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None and not self.is_current:
            thread.join(patience)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.tasks or self._closed, _IDLE_SECONDS)
                if not self.tasks:
                    self._thread = None
                    return
            self.tasks[0].run()
            with self._changed:
                # First, so that whoever has waited for it finds the lane free.
                self.tasks.popleft().finish()
                self._changed.notify_all()


def holding_a_lane() -> bool:
    """Whether some group's calls are lined up behind this thread."""
    return threading.current_thread().name == _IN_LINE


class _Crew:
    """Runs each function on a thread that has nothing else to do, so one may wait for another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: list[Lane] = []
        self._dismissed = False

    def run(self, function: Callable[[], object]) -> None:
        with self._lock:
            if self._dismissed:
                return
            if all(lane.tasks for lane in self._lanes):
                self._lanes.append(Lane("rankwise-futures"))
            next(lane for lane in self._lanes if not lane.tasks).add(function)

    def dismiss(self) -> None:
        with self._lock:
            self._dismissed = True


crew = _Crew()


@atexit.register
def _end_threads() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    crew.dismiss()
    close_all()
    for lane in list(_lanes):
        lane.close(_PARTING_SECONDS)


os.register_at_fork(after_in_child=_lanes.clear)
os.register_at_fork(after_in_child=lambda: _Crew.__init__(crew))
