"""A Session's end, whether it is shut down, dropped, or left open at exit."""

import atexit
import contextlib
import os
import threading

from rankwise._session.controller import Controller

SHUTDOWN_SECONDS = 5.0


class Life:
    def __init__(self, start: contextlib.AbstractContextManager[Controller]) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.callback(_living.discard, self)
        self.controller = self._stack.enter_context(start)
        self._ending = threading.RLock()
        self._pid = os.getpid()
        _living.add(self)

    def end(self, patience: float = SHUTDOWN_SECONDS) -> None:
        """A forked child leaves its parent's workers alone."""
        if self._pid != os.getpid():
            return
        with self._ending:
            if self in _living:
                with self._stack:
                    self.controller.close(patience)


_living: set[Life] = set()


@atexit.register
def _end_all() -> None:
    for life in list(_living):
        life.end()
