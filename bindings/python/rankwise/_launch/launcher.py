"""The life of a job on one node: when its ranks start, stop and start again."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Sequence

import rankwise
from rankwise._cli.common import name_ranks
from rankwise._launch import failures
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.events import NodeDone, NodeSignalled, RankSucceeded, StoreReady
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.output import Output
from rankwise._launch.processes import Exit, RankProcesses
from rankwise._launch.rendezvous import NodeGroup
from rankwise._launch.signals import SignalQueue
from rankwise._launch.starting import start_ranks, terminal_kept

# After a failure, how long the other ranks have to print an error of their own.
_REPORT_SECONDS = 2.0
# SIGKILL cannot end a process that is stuck in the kernel, so that wait has a limit too.
_KILL_SECONDS = 10.0
# Programs such as timeout(1) send a signal twice. Only a later Ctrl-C is a person insisting.
_ECHO_SECONDS = 0.5

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
WATCHED = (*_ENDING, *_PASSED_ON, signal.SIGTSTP, signal.SIGCHLD)


class Supervisor:
    def __init__(
        self, job: JobSpec, group: NodeGroup, signals: SignalQueue, output: Output
    ) -> None:
        self._job = job
        self._group = group
        self._signals = signals
        self._output = output
        self._signal: signal.Signals | None = None
        self._signalled_at = 0.0
        self._insisted = False

    def run(self) -> int:
        """Returns the exit code."""
        job = self._job
        try:
            restarts = 0
            while not self._attempt(restarts) and restarts < job.max_restarts and self._all_stay():
                restarts += 1
                self._report("the attempt failed")
                self._output.say(f"restart {restarts} of {job.max_restarts}")
            code = self._conclude()
        finally:
            self._output.end_attempt()
            self._wait(lambda: self._output.flushed or self._signal is not None)
            self._wait(lambda: self._output.flushed, _REPORT_SECONDS)
        if self._signal is not None and not self._output.flushed:
            return code or 128 + self._signal
        return code or int(self._output.lost)

    def _attempt(self, restarts: int) -> bool:
        """Returns whether no more ranks failed than may."""
        job, log = self._job, self._group.log
        state = self._state = AttemptState(self._group.nodes, job.min_ranks)
        self._succeeded = self._stopping = False
        self._ranks = RankProcesses()
        self._untold: rankwise.TCPStore | None = None
        """The ranks' store, on node 0, until it has been told of an exit."""
        with contextlib.ExitStack() as stack:
            if job.node == 0:
                store = self._untold = self._group.host_store()
                stack.callback(store.close, 0)
                log.post(StoreReady(store.port))
            self._wait(lambda: state.port is not None or state.failed or bool(self._ended_by))
            stack.enter_context(self._ranks)
            if not state.failed and not self._ended_by:
                with terminal_kept():
                    start_ranks(job, self._group, state, restarts, self._ranks, self._output)
                    self._watch()
            self._output.end_attempt()
            log.post(NodeDone(job.node))
            self._wait(lambda: state.complete or self._signal is not None)
            if job.node == 0:  # The others need its stores while they stop.
                patience = job.grace + _KILL_SECONDS
                self._wait(lambda: state.complete or self._insisted, patience)
            if not state.failed and not self._ended_by:
                self._ranks.leave_daemons()
        return not state.failed

    @property
    def _ended_by(self) -> signal.Signals | None:
        """A signal to this launcher, or one to another that ends the whole job."""
        theirs = self._state.ended_by
        return self._signal or (signal.Signals(theirs.number) if theirs else None)

    def _all_stay(self) -> bool:
        return not self._ended_by and not self._state.left and not self._output.deserted

    def _watch(self) -> None:
        state, ranks = self._state, self._ranks

        def over() -> bool:
            return not ranks.running or self._ended_by is not None

        ours = state.ranks_of(self._job.node)
        drivers = {rank: self._job.driver_of(rank, state.world_size) for rank in ours}

        def undriven() -> bool:
            """Whether only such ranks are left as serve a program that has ended."""
            running = set(ranks.running)
            return all(drivers[rank] in ours and drivers[rank] not in running for rank in running)

        self._wait(lambda: over() or state.failed or undriven())
        self._wait(over, _REPORT_SECONDS)
        self._wait(lambda: over() or state.failed, self._job.grace)
        # Whatever fails from here on was told to stop.
        self._stopping = True
        if ended_by := self._ended_by:
            who = self._group.nodes[state.ended_by.node] if state.ended_by else ""
            told = "got" if self._signal else f"{who} got"
            whom = "the job" if self._job.nodes == 1 else name_ranks(state.ranks_of(self._job.node))
            self._output.say(f"{told} {ended_by.name}; stopping {whom}")
        elif ranks.running and not state.failed:
            self._output.say(f"the program has ended; stopping {name_ranks(ranks.running)}")
        elif ranks.running:
            cause = failures.first_cause(state.failures)
            self._output.say(f"{cause.what}; stopping {name_ranks(ranks.running)}")
        self._stop(ended_by or signal.SIGTERM)

    def _stop(self, number: signal.Signals) -> None:
        """Ends the ranks and whatever they started."""
        ranks = self._ranks
        ranks.send(number)
        # A stopped process acts on a signal only once it runs again.
        ranks.send(signal.SIGCONT)
        self._wait(lambda: ranks.all_gone or self._insisted, self._job.grace)
        if ranks.running:
            stubborn = name_ranks(ranks.running)
            self._output.say(f"killing {stubborn}, still running after {number.name}")
        ranks.send(signal.SIGKILL)
        self._wait(lambda: ranks.all_gone, _KILL_SECONDS)

    def _conclude(self) -> int:
        if self._state.failed:
            return self._report("the job failed")
        return 128 + self._ended_by if self._ended_by else 0

    def _report(self, heading: str) -> int:
        cause = failures.first_cause(self._state.failures)
        if len(cause.ranks) == 1:
            self._output.reveal(cause.ranks[0])
        for line in failures.summary(heading, self._state.failures):
            self._output.say(line)
        return cause.code

    def _wait(self, done: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._read_events()
            finished = done()  # Before the pump, which must see what ended a write.
            due = self._output.pump()
            if (finished and done()) or (now := time.monotonic()) >= deadline:
                return
            timeout = max(min(deadline, due) - now, 0)
            for number in self._signals.take(timeout, self._output.descriptors()):
                self._handle(number)

    def _read_events(self) -> None:
        state, ranks, unread = self._state, self._ranks, self._group.log.unread
        # Those after the attempt's last one belong to the next attempt.
        while unread and not state.complete:
            failure = state.enter(unread.popleft())
            if failure and not state.failed and not self._signal:
                self._tolerate(failure)
        if state.first_exit and self._untold:
            # Ranks that wait there for a group to form would otherwise wait out their timeout.
            store, self._untold = self._untold, None
            gone, what = state.first_exit.ranks, os.fsencode(state.first_exit.what)
            with contextlib.suppress(rankwise.Error):  # It is closed once the attempt is over.
                store._store.report_exit(state.world_size, gone, what)
        # Survivors that have finished without a stopped rank have nothing more for it to do.
        finished = state.spare > 0 and (self._succeeded or state.has_finishers)
        if finished and 0 < len(ranks.running) <= state.spare and ranks.all_stopped:
            ranks.send(signal.SIGKILL)

    def _tolerate(self, failure: failures.Failure) -> None:
        self._output.reveal(failure.ranks[0])
        self._output.say(f"{failure.what}; the job goes on without it")
        if failure.quote:
            self._output.say(f"  {failure.quote}")
        self._ranks.send(signal.SIGKILL, failure.ranks)  # What it started may hold memory.

    def _count(self, exits: Sequence[Exit]) -> None:
        where = f"{self._group.nodes[self._job.node].host}, " if self._job.nodes > 1 else ""
        for rank, pid, status in exits:
            if status == 0:
                if not self._succeeded and not self._stopping:
                    what = f"rank {rank} ({where}pid {pid}) {failures.ending(status)}"
                    self._group.log.post(RankSucceeded([rank], what))
                self._succeeded = True
            elif not self._stopping and not self._signal:
                words = self._output.last_words(rank)
                self._group.log.post(failures.of_rank(rank, f"{where}pid {pid}", status, words))

    def _handle(self, number: signal.Signals) -> None:
        if number == signal.SIGCHLD:
            self._count(self._ranks.reap())
        elif number in _PASSED_ON:
            if number == signal.SIGWINCH:
                self._output.resize()
            self._ranks.send(number)
        elif number == signal.SIGTSTP:
            self._ranks.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._ranks.send(signal.SIGCONT)
        elif number in _ENDING and self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
            self._group.log.post(NodeSignalled(self._job.node, number))
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            self._insisted = True
