"""Turns SIGTERM into a request to leave the job at the next commit."""

import os
import signal
import threading

EXIT_CODE = 128 + signal.SIGTERM


class Termination:
    """As a context manager it handles the signal, unless the program has its own use for it."""

    def __init__(self, enabled: bool) -> None:
        self.requested = False
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._pid = os.getpid()

    def __enter__(self) -> None:
        if self._enabled and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def __exit__(self, *_: object) -> None:
        if self._enabled and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        self.requested = True
        if os.getpid() != self._pid:  # A forked child, such as a pool's worker, never commits.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
