"""A thread for what an async call needs of Python: copies, and its future's callbacks."""

import atexit
import collections
import os
import threading
import weakref
from collections.abc import Callable

import rankwise
from rankwise._group import close_all

_lanes: "weakref.WeakSet[Lane]" = weakref.WeakSet()
_PARTING_SECONDS = 5.0


class Task:
    """A function's turn, with the wait() and done() of a native call."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function: Callable[[], object] | None = function
        self._error: BaseException | None = None
        self._finished = threading.Event()

    def run(self) -> None:
        function, self._function = self._function, None
        try:
            assert function is not None
            function()
        except BaseException as error:
            self._error = error

    def finish(self) -> None:
        self._finished.set()

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout: float | None) -> None:
        if not self._finished.wait(timeout):
            raise rankwise.TimeoutError(
                f"the call has not finished within {timeout:g} s; it is still running"
            )
        if self._error is not None:
            raise self._error


class Lane:
    """Runs tasks in turn. While it has any, a group's other calls line up behind them.

    A callback of a future may make calls itself, as DDP's hooks do. Those run at once, so on every
    rank they come before the calls that the program has made meanwhile.
    """

    def __init__(self) -> None:
        self.tasks: collections.deque[Task] = collections.deque()
        """The first may be running."""
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def add(self, function: Callable[[], object]) -> Task:
        task = Task(function)
        if self.is_current:
            task.run()
            task.finish()
            return task
        with self._changed:
            self.tasks.append(task)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="rankwise-torch", daemon=True
                )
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
                self._changed.wait_for(lambda: self.tasks or self._closed)
                if not self.tasks:
                    self._thread = None
                    return
            self.tasks[0].run()
            with self._changed:
                # First, so that whoever has waited for it finds the lane free.
                self.tasks.popleft().finish()
                self._changed.notify_all()


@atexit.register
def _end_threads() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    close_all()
    for lane in list(_lanes):
        lane.close(_PARTING_SECONDS)


os.register_at_fork(after_in_child=_lanes.clear)
