"""The event loop that watches a node's processes, for `rankwise run` and for `rankwise worker`."""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator

from rankwise._launch.output import Output, OutputOptions
from rankwise._launch.processes import Exit, RankProcesses

# Programs such as timeout(1) send a signal twice, so a second Ctrl-C counts only after this long.
_REPEAT_SECONDS = 0.5
# poll(2) takes its timeout as a 32-bit count of milliseconds.
_LONGEST_POLL_SECONDS = 3600.0

_TERMINATING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH}


class Supervisor:
    """Handles signals, exits and output during _wait(). A subclass decides what to wait for."""

    def __init__(self, options: OutputOptions | None) -> None:
        # This is never closed, since another thread may write to it at any time.
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._output = Output(options, self._wake)
        self._processes = RankProcesses()
        self._signal: signal.Signals | None = None  # The first terminating signal.
        self._signalled_at = 0.0
        self._second_interrupt = False

    def _on_exit(self, ended: Exit) -> None:
        raise NotImplementedError

    def _poll(self) -> None:
        """A subclass may check its own source of events here, on each turn of the loop."""

    def _longest_sleep(self) -> float:
        """A subclass whose _poll() watches something that wakes nobody returns less."""
        return _LONGEST_POLL_SECONDS

    def _wake(self) -> None:
        """Makes the loop take a turn. Any thread may call this."""
        os.eventfd_write(self._wake_fd, 1)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Inside the block, signals interrupt nothing and are queued for _wait() instead."""
        numbers = {*_TERMINATING, *_FORWARDED, signal.SIGTSTP, signal.SIGCHLD}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # That is what nohup does.
            numbers.remove(signal.SIGHUP)
        with contextlib.ExitStack() as undo:
            self._signal_fd, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            undo.callback(os.close, self._signal_fd)
            undo.callback(os.close, writer)
            # The interpreter writes each signal's number here, whichever thread it arrived on.
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in numbers:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            yield

    def _wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._poll()
            # Ask before the pump too, so that it sees the error of a write that has just ended.
            finished = done()
            due = self._output.pump()
            if (finished and done()) or (now := time.monotonic()) >= deadline:
                return
            poll = select.poll()
            for descriptor in (self._signal_fd, self._wake_fd, *self._output.descriptors()):
                poll.register(descriptor, select.POLLIN)
            timeout = min(deadline - now, due - now, self._longest_sleep())
            ready = dict(poll.poll(1000 * max(timeout, 0)))
            if self._wake_fd in ready:
                os.eventfd_read(self._wake_fd)
            if self._signal_fd in ready:
                for number in os.read(self._signal_fd, 4096):
                    self._on_signal(signal.Signals(number))

    def _on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGCHLD:
            for ended in self._processes.reap():
                self._on_exit(ended)
        elif number in _FORWARDED:
            if number == signal.SIGWINCH:
                self._output.resize()
            self._processes.send(number)
        elif number == signal.SIGTSTP:
            self._processes.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._processes.send(signal.SIGCONT)
        elif number in _TERMINATING and self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _REPEAT_SECONDS:
            self._second_interrupt = True
