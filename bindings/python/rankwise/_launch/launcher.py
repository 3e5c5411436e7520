"""Runs this node's part of a job: decides when its ranks start, stop and restart."""

import contextlib
import os
import signal
import termios
from collections.abc import Iterator

import rankwise
from rankwise._launch import cpus, events, failures, newcomers, rank_variables
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.errors import CommandError, name_ranks
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.output import OutputOptions
from rankwise._launch.processes import Exit
from rankwise._launch.rendezvous import NodeGroup, host_store
from rankwise._launch.reports import Reporter
from rankwise._launch.supervisor import Supervisor

# After a failure, the other ranks have this long to print an error of their own.
_REPORT_SECONDS = 2.0
# SIGKILL cannot end a process that is stuck in the kernel, so that wait has a limit too.
_KILL_SECONDS = 10.0


class Launcher(Supervisor):
    def __init__(
        self, job: JobSpec, nodes: NodeGroup, state: AttemptState, options: OutputOptions | None
    ) -> None:
        super().__init__(options)
        self._job, self._nodes, self._state = job, nodes, state
        self._reporter = Reporter(job, self._output)
        # This raises on all nodes alike if the flags do not fit the job's size.
        self._variables = job.variables(state.world_size)
        self._cpu_shares = cpus.shares(cpus.topology(), job.ranks) if job.bind else [[]] * job.ranks

    def run(self) -> int:
        output = self._output
        with self._catching_signals():
            self._nodes.log.follow(self._wake)
            try:
                while not self._attempt() and self._may_restart:
                    self._reporter.failed(self._state, "the attempt failed")
                    self._state = self._state.next_attempt()
                    output.say(f"restart {self._state.restarts} of {self._job.max_restarts}")
                code = 128 + self._ended_by if self._ended_by else 0
                if self._state.failed and not (self._signal and self._job.is_elastic):
                    code = self._reporter.failed(self._state, "the job failed")
            finally:
                output.close_channels()
                self._wait(lambda: output.flushed or self._signal)
                self._wait(lambda: output.flushed, _REPORT_SECONDS)
        if self._signal and not output.flushed:
            return code or 128 + self._signal
        return code or int(bool(output.write_errors))

    @property
    def _ended_by(self) -> signal.Signals | None:
        """The signal to this launcher, or a signal to another one that ends the whole job."""
        theirs = self._state.ended_by
        return self._signal or (signal.Signals(theirs.number) if theirs else None)

    @property
    def _may_restart(self) -> bool:
        return self._state.may_restart and not (self._ended_by or self._output.reader_left)

    @property
    def _grace(self) -> float:
        return self._job.grace

    def _attempt(self) -> bool:
        """Runs the ranks once, and returns whether enough of them succeeded."""
        state, key = self._state, self._nodes.key
        self._succeeded = self._stopping = False
        self._store: rankwise.TCPStore | None = None
        self._has_told_store = False
        self._newcomers = newcomers.Newcomers()
        self._unjudged: set[int] = set()  # Failed ranks, of which the log may yet respawn some.
        self._left_behind: set[int] = set()
        with contextlib.ExitStack() as stack:
            has_place = self._await_start(stack)
            stack.enter_context(self._processes.managed())
            if has_place and not state.failed and not self._ended_by:
                with _restoring_terminal():
                    for rank in state.ranks_of(key):
                        self._start_rank(rank)
                    self._wait_for_ranks()
                    self._stop_ranks()
            self._stopping = True
            self._output.close_channels()
            if has_place:
                self._nodes.log.post(events.NodeDone(key))
            self._wait(lambda: state.complete or self._signal)
            if self._store is not None and has_place:  # The others need it while they stop.
                self._wait(
                    lambda: state.complete or state.goes_on_without(key) or self._second_interrupt,
                    self._job.grace + _KILL_SECONDS,
                )
            if not state.failed and not self._ended_by:
                self._processes.spare_daemons()
        return not state.failed

    def _await_start(self, stack: contextlib.ExitStack) -> bool:
        """Waits until the ranks may start. Returns whether this node has a place in the attempt."""
        state = self._state
        if self._nodes.key == 0:
            self._host_store(stack, state.nodes[0].address)
        self._wait(lambda: state.store or state.failed or self._ended_by)
        return True

    def _host_store(self, stack: contextlib.ExitStack, address: str) -> None:
        if self._store is None:
            self._store = host_store(address, 0, self._nodes.token)
            stack.callback(self._store.close, 0)
        self._nodes.log.post(events.StoreReady(self._nodes.key, self._store.port))

    def _start_rank(self, rank: int) -> None:
        job, state = self._job, self._state
        variables = {**rank_variables.of(job, self._nodes, state, rank), **self._variables}
        local_rank = state.ranks_of(self._nodes.key).index(rank)
        has_input = rank == (job.stdin_rank or 0)
        try:
            with self._output.streams(rank, local_rank, has_input) as streams:
                share = self._cpu_shares[local_rank]
                pid = self._processes.start(rank, job.command, variables, streams, share, has_input)
        except OSError as error:
            raise CommandError(f"cannot start rank {rank}: {error.strerror}") from error
        if rank in state.waiting:
            self._newcomers.waiting[rank] = pid

    def _wait_for_ranks(self) -> None:
        state, processes = self._state, self._processes
        ours = state.ranks_of(self._nodes.key)
        drivers = {rank: self._job.driver_of(rank, state.world_size) for rank in ours}

        def over() -> bool:
            may_respawn = self._unjudged and not state.failed
            return not (processes.running or may_respawn) or self._ended_by is not None

        def drivers_ended() -> bool:
            """Under --drive, the remaining ranks may all serve a program that has ended."""
            running = set(processes.running)
            return self._job.drive is not None and all(
                drivers[rank] in ours and drivers[rank] not in running for rank in running
            )

        def nobody_to_join() -> bool:
            only_wait = self._newcomers.waiting.keys() >= set(processes.running)
            return only_wait and not state.members

        while True:
            self._wait(lambda: over() or state.failed or drivers_ended() or nobody_to_join())
            if state.failed or not nobody_to_join():
                break
            # The news that a newcomer was admitted just before may still be on its way.
            self._wait(lambda: over() or not nobody_to_join(), _REPORT_SECONDS)
            if over() or nobody_to_join():
                return
        self._wait(over, _REPORT_SECONDS)
        self._wait(lambda: over() or state.failed, self._job.grace)

    def _stop_ranks(self) -> None:
        """Ends the remaining ranks and their descendants. Their exits do not count as failures."""
        job, state, processes, say = self._job, self._state, self._processes, self._output.say
        self._stopping = True
        if ended_by := self._ended_by:
            who = state.nodes[state.ended_by.node] if state.ended_by else ""
            whom = "the job" if job.nnodes == 1 else name_ranks(state.ranks_of(self._nodes.key))
            say(f"{'got' if self._signal else f'{who} got'} {ended_by.name}; stopping {whom}")
        elif processes.running:
            cause = "no job is left to join" if self._newcomers.waiting else "the program has ended"
            cause = failures.first_cause(state.failures).what if state.failed else cause
            say(f"{cause}; stopping {name_ranks(processes.running)}")
        number = ended_by or signal.SIGTERM
        self._ask_to_stop(number)
        processes.send(signal.SIGCONT)  # A stopped process acts on a signal only once it runs.
        self._wait(lambda: processes.all_gone or self._second_interrupt, self._grace)
        if processes.running:
            say(f"killing {name_ranks(processes.running)}, still running after {number.name}")
        processes.send(signal.SIGKILL)
        self._wait(lambda: processes.all_gone, _KILL_SECONDS)

    def _ask_to_stop(self, number: signal.Signals) -> None:
        self._processes.send(number)

    def _longest_sleep(self) -> float:
        return newcomers.POLL_SECONDS if self._newcomers.waiting else super()._longest_sleep()

    def _poll(self) -> None:
        state, log = self._state, self._nodes.log
        for rank in [] if self._stopping else self._newcomers.take_admitted():
            log.post(events.RankAdmitted(rank))
        # Events after this attempt's last one belong to the next attempt.
        while log.unread and not state.complete:
            self._apply(log.unread.popleft())
        if state.first_exit and self._store and not self._has_told_store:
            # Ranks that wait at the store for a group to form would otherwise have to time out.
            self._has_told_store = True
            gone, what = state.first_exit.ranks, os.fsencode(state.first_exit.what)
            with contextlib.suppress(rankwise.Error):  # The store closes when the attempt ends.
                self._store._store.report_exit(state.world_size, gone, what)
        self._kill_stopped_ranks()

    def _apply(self, event: events.Event) -> None:
        state = self._state
        failure = state.apply(event)
        if isinstance(event, events.RankWithdrawn):
            self._output.say(event.what)
        is_ours = False
        if isinstance(event, failures.Failure) and (is_ours := event.ranks[0] in self._unjudged):
            self._unjudged.remove(event.ranks[0])
        if failure is None or state.failed or self._signal:
            return
        is_replaced = failure is event and failure.ranks[0] in state.waiting
        self._reporter.survived(failure, state, is_replaced)
        self._processes.send(signal.SIGKILL, failure.ranks)  # Its children may hold memory.
        if is_replaced and is_ours and not self._stopping:
            self._start_rank(failure.ranks[0])

    def _kill_stopped_ranks(self) -> None:
        """Once the survivors have finished without a stopped rank, it has nothing left to do."""
        state, processes = self._state, self._processes
        if self._job.takes_newcomers:
            ranks = set(processes.running) - self._newcomers.waiting.keys()
            if state.some_rank_succeeded and processes.are_stopped(ranks):
                self._left_behind |= ranks
                processes.send(signal.SIGKILL, ranks)
        elif state.spare > 0 and (self._succeeded or state.some_node_succeeded):
            ranks = set(processes.running)
            if 0 < len(ranks) <= state.spare and processes.are_stopped(ranks):
                processes.send(signal.SIGKILL)

    def _on_exit(self, ended: Exit) -> None:
        log, rank = self._nodes.log, ended.rank
        what = ended.describe("rank", with_host=self._job.nnodes > 1)
        was_waiting = self._newcomers.waiting.pop(rank, None) is not None
        if ended.status == 0:
            if not self._stopping and (self._job.takes_newcomers or not self._succeeded):
                log.post(events.RankSucceeded([rank], what))
            self._succeeded = True
        elif not self._stopping and not self._signal:
            failure = failures.of_rank(ended, what, self._output.stderr_tail(rank))
            is_late = self._succeeded or self._state.some_rank_succeeded
            if rank in self._left_behind:
                log.post(events.RankWithdrawn(rank, f"{what}, as it was still stopped at the end"))
            elif was_waiting and (is_late or newcomers.gave_up(failure.exception)):
                log.post(events.RankWithdrawn(rank, f"{what} before the job had admitted it"))
            else:
                self._unjudged.update([rank] if self._job.respawn else [])
                log.post(failure)

    def _on_signal(self, number: signal.Signals) -> None:
        before = self._signal
        super()._on_signal(number)
        if self._signal != before:
            self._nodes.log.post(events.NodeSignalled(self._nodes.key, number))


@contextlib.contextmanager
def _restoring_terminal() -> Iterator[None]:
    """A rank that is killed at a debugger's prompt would leave the terminal without echo."""
    # If the output goes to a pager, the pager controls the terminal's modes.
    modes = termios.tcgetattr(0) if os.isatty(0) and os.isatty(1) else None
    try:
        yield
    finally:
        with contextlib.suppress(OSError, termios.error):
            if modes is not None and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)
