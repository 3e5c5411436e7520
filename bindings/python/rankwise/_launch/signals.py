"""Signals as values that a loop takes when it is ready for them."""

import contextlib
import os
import select
import signal
from collections.abc import Iterable

# poll(2) takes its timeout as a 32-bit count of milliseconds.
_LONGEST_POLL_SECONDS = 3600.0


class SignalQueue:
    """While entered, the given signals interrupt nothing and are queued instead."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._numbers = set(numbers)
        # Under nohup the job is meant to outlive its terminal.
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            self._numbers.discard(signal.SIGHUP)
        self._undo = contextlib.ExitStack()
        # Never closed, since a thread may ring it at any time.
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def __enter__(self) -> "SignalQueue":
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._undo.callback(os.close, self._reader)
        self._undo.callback(os.close, writer)
        # The interpreter writes each signal's number here, whichever thread it arrived on.
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in self._numbers:
            self._undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        self._undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def wake(self) -> None:
        """Ends the present or the next take(). Any thread may call it."""
        os.eventfd_write(self._bell, 1)

    def take(self, timeout: float, others: Iterable[int]) -> list[signal.Signals]:
        """Returns the signals that have arrived.

        It waits at most `timeout`, for the first or until one of `others` is readable.
        """
        poll = select.poll()
        for descriptor in (self._reader, self._bell, *others):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(1000 * min(timeout, _LONGEST_POLL_SECONDS)))
        if self._bell in ready:
            os.eventfd_read(self._bell)
        numbers = os.read(self._reader, 4096) if self._reader in ready else b""
        return [signal.Signals(number) for number in numbers]
