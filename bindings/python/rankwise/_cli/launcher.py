"""The life of a job on one host: its store, its variables, and when and how it ends."""

import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence

import rankwise
from rankwise._cli.common import CommandError, name_ranks, say
from rankwise._cli.ranks import Exit, Ranks
from rankwise._cli.signals import SignalQueue

DEFAULT_GRACE = 5.0

_ADDRESS = "127.0.0.1"
# After a failure, how long the other ranks have to print an error of their own.
_REPORT_SECONDS = 2.0
# SIGKILL cannot end a process that is stuck in the kernel, so that wait has a limit too.
_KILL_SECONDS = 10.0
# Programs such as timeout(1) send a signal twice. Only a later Ctrl-C is a person insisting.
_ECHO_SECONDS = 0.5

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
# How a Python and a C++ program end when they do not catch the error of a lost peer.
_UNCAUGHT_ERROR = (1, -signal.SIGABRT)


def launch(command: Sequence[str], size: int, grace: float = DEFAULT_GRACE, spare: int = 0) -> int:
    """Runs `command` as `size` ranks, of which `spare` may fail, and returns the exit code."""
    token = secrets.token_hex(32)
    try:
        store = rankwise.TCPStore(_ADDRESS, 0, is_server=True, token=token)
    except rankwise.Error as error:
        raise CommandError(f"cannot host the job's store: {error}") from error
    shared = {
        **os.environ,
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": _ADDRESS,
        "MASTER_PORT": str(store.port),
        "RANKWISE_TOKEN": token,
    }
    # Otherwise every rank's BLAS starts a thread for every core.
    shared.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // size)))

    watched = (*_ENDING, *_PASSED_ON, signal.SIGTSTP, signal.SIGCHLD)
    try:
        with SignalQueue(watched) as signals, Ranks() as ranks:
            for rank in range(size):
                environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.start(rank, command, environment, with_stdin=rank == 0)
            return _Supervisor(ranks, signals, grace, spare).run()
    finally:
        store.close(linger=0)


def first_cause(failures: Sequence[Exit]) -> Exit:
    """Picks, from failures in the order of their exits, the one that set off the others.

    A failing rank leaves its group before its process ends, so the ranks that fail for lack of it
    can overtake it. Their statuses give them away.
    """
    return next((each for each in failures if each.status not in _UNCAUGHT_ERROR), failures[0])


class _Supervisor:
    def __init__(self, ranks: Ranks, signals: SignalQueue, grace: float, spare: int) -> None:
        self._ranks = ranks
        self._signals = signals
        self._grace = grace
        self._spare = spare
        self._failures: list[Exit] = []
        self._successes = 0
        self._ended_by: signal.Signals | None = None
        self._ended_at = 0.0
        self._insisted = False

    def run(self) -> int:
        def over() -> bool:
            return not self._ranks.running or self._ended_by is not None

        self._wait(lambda: over() or len(self._failures) > self._spare)
        self._wait(over, _REPORT_SECONDS)
        # Whatever fails from here on was told to stop.
        failures = list(self._failures)
        ended_by = self._ended_by

        if ended_by is not None:
            say(f"got {ended_by.name}; stopping the job")
        elif self._ranks.running:
            say(f"{first_cause(failures)}; stopping {name_ranks(self._ranks.running)}")
        self._stop(ended_by or signal.SIGTERM)

        if len(failures) <= self._spare:
            return 0 if ended_by is None else 128 + ended_by
        cause = first_cause(failures)
        if others := [each.rank for each in failures if each is not cause]:
            say(f"{name_ranks(others)} also failed")
        say(f"the job failed: {cause}")
        return cause.code

    def _stop(self, number: signal.Signals) -> None:
        """Ends the ranks and whatever they started."""
        self._ranks.send(number)
        # A stopped process acts on a signal only once it runs again.
        self._ranks.send(signal.SIGCONT)
        self._wait(lambda: self._ranks.all_gone or self._insisted, self._grace)
        if self._ranks.running:
            say(f"killing {name_ranks(self._ranks.running)}, still running after {number.name}")
        self._ranks.send(signal.SIGKILL)
        self._wait(lambda: self._ranks.all_gone, _KILL_SECONDS)

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            for number in self._signals.take(left):
                self._handle(number)
            exits = self._ranks.reap()
            if self._ended_by is None:
                self._count(exits)

    def _count(self, exits: Sequence[Exit]) -> None:
        for each in exits:
            if each.status == 0:
                self._successes += 1
                continue
            self._failures.append(each)
            if len(self._failures) <= self._spare:
                say(f"{each}; the job goes on without it")
        # Survivors that have finished without a stopped rank have nothing more for it to do.
        spare = self._spare - len(self._failures)
        if self._successes and 0 < len(self._ranks.running) <= spare and self._ranks.all_stopped:
            self._ranks.send(signal.SIGKILL)

    def _handle(self, number: signal.Signals) -> None:
        if number in _PASSED_ON:
            self._ranks.send(number)
        elif number == signal.SIGTSTP:
            self._ranks.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._ranks.send(signal.SIGCONT)
        elif number in _ENDING and self._ended_by is None:
            self._ended_by, self._ended_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._ended_at > _ECHO_SECONDS:
            self._insisted = True
