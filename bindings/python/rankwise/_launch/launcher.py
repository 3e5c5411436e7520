"""Runs this node's part of a job: decides when its ranks start, stop and restart."""

import contextlib
import os
import signal
import termios
from collections.abc import Iterator

import rankwise
from rankwise import _environment as env
from rankwise._launch import cpus, debugging, failures
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.errors import CommandError, name_ranks
from rankwise._launch.events import NodeDone, NodeSignalled, RankSucceeded, StoreReady
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.output import OutputOptions
from rankwise._launch.processes import Exit, base_environment
from rankwise._launch.rendezvous import NodeGroup, host_store, join_nodes
from rankwise._launch.supervisor import Supervisor

# After a failure, the other ranks have this long to print an error of their own.
_REPORT_SECONDS = 2.0
# SIGKILL cannot end a process that is stuck in the kernel, so that wait has a limit too.
_KILL_SECONDS = 10.0


def launch(job: JobSpec, options: OutputOptions | None = None) -> int:
    """Returns the exit code. Without `options`, the ranks inherit this process's streams."""
    # A standard stream that is closed must not become one of our sockets or pipes.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    # While the nodes gather, there is no rank to forward these signals to.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    with join_nodes(job) as nodes:
        return Launcher(job, nodes, options).run()


class Launcher(Supervisor):
    def __init__(self, job: JobSpec, nodes: NodeGroup, options: OutputOptions | None) -> None:
        super().__init__(options)
        self._job, self._nodes = job, nodes
        # This raises on all nodes alike if the flags do not fit the job's size.
        self._variables = job.variables(sum(node.ranks for node in nodes.members))

    def run(self) -> int:
        output, most = self._output, self._job.max_restarts
        with self._catching_signals():
            self._nodes.log.follow(self._wake)
            try:
                restarts = 0
                while not self._attempt(restarts) and restarts < most and self._may_restart:
                    restarts += 1
                    self._report_failure("the attempt failed")
                    output.say(f"restart {restarts} of {most}")
                code = 128 + self._ended_by if self._ended_by else 0
                if self._state.failed:
                    code = self._report_failure("the job failed")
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
        return not (self._ended_by or self._state.departed or self._output.reader_left)

    def _attempt(self, restarts: int) -> bool:
        """Runs the ranks once, and returns whether enough of them succeeded."""
        job, nodes = self._job, self._nodes
        state = self._state = AttemptState(nodes.members, job.min_ranks)
        self._succeeded = self._stopping = False
        self._store_to_notify: rankwise.TCPStore | None = None
        with contextlib.ExitStack() as stack:
            if job.node_rank == 0:
                store = self._store_to_notify = host_store(nodes.address, 0, nodes.token)
                stack.callback(store.close, 0)
                nodes.log.post(StoreReady(store.port))
            self._wait(lambda: state.store_port or state.failed or self._ended_by)
            stack.enter_context(self._processes.managed())
            if not state.failed and not self._ended_by:
                with _restoring_terminal():
                    self._start_ranks(restarts)
                    self._wait_for_ranks()
                    self._stop_ranks()
            self._output.close_channels()
            nodes.log.post(NodeDone(job.node_rank))
            self._wait(lambda: state.complete or self._signal)
            if job.node_rank == 0:  # The other nodes need its stores while they stop.
                seconds = job.grace + _KILL_SECONDS
                self._wait(lambda: state.complete or self._second_interrupt, seconds)
            if not state.failed and not self._ended_by:
                self._processes.spare_daemons()
        return not state.failed

    def _start_ranks(self, restarts: int) -> None:
        job, nodes, state = self._job, self._nodes, self._state
        shared: dict[str, object] = {
            **base_environment(job.ranks),
            **self._variables,
            "WORLD_SIZE": state.world_size,
            "MASTER_ADDR": nodes.address,
            "MASTER_PORT": nodes.master_port,
            "RANKWISE_STORE": f"{nodes.address} {nodes.master_port} {state.store_port}",
            "RANKWISE_TOKEN": nodes.token,
            "LOCAL_WORLD_SIZE": job.ranks,
            "NODE_RANK": job.node_rank,
            "RANKWISE_RESTART_COUNT": restarts,
            # Programs that were written for torchrun expect these names.
            "GROUP_RANK": job.node_rank,
            "GROUP_WORLD_SIZE": job.nnodes,
            "TORCHELASTIC_RESTART_COUNT": restarts,
        }
        if not env.TOKEN.read():
            shared[env.JOB_TOKEN] = nodes.token
        shares = cpus.shares(cpus.cores(), job.ranks) if job.bind else [[]] * job.ranks
        for local_rank, rank in enumerate(state.ranks_of(job.node_rank)):
            variables = {**shared, "RANK": rank, "LOCAL_RANK": local_rank}
            variables |= debugging.variables(rank, job.stdin_rank)
            has_input = rank == (job.stdin_rank or 0)
            try:
                with self._output.streams(rank, local_rank, has_input) as streams:
                    share = shares[local_rank]
                    self._processes.start(rank, job.command, variables, streams, share, has_input)
            except OSError as error:
                raise CommandError(f"cannot start rank {rank}: {error.strerror}") from error

    def _wait_for_ranks(self) -> None:
        state, processes = self._state, self._processes
        ours = state.ranks_of(self._job.node_rank)
        drivers = {rank: self._job.driver_of(rank, state.world_size) for rank in ours}

        def over() -> bool:
            return not processes.running or self._ended_by is not None

        def drivers_ended() -> bool:
            """Under --drive, the remaining ranks may all serve a program that has ended."""
            running = set(processes.running)
            return all(drivers[rank] in ours and drivers[rank] not in running for rank in running)

        self._wait(lambda: over() or state.failed or drivers_ended())
        self._wait(over, _REPORT_SECONDS)
        self._wait(lambda: over() or state.failed, self._job.grace)

    def _stop_ranks(self) -> None:
        """Ends the remaining ranks and their descendants. Their exits do not count as failures."""
        job, state, processes, say = self._job, self._state, self._processes, self._output.say
        self._stopping = True
        if ended_by := self._ended_by:
            who = self._nodes.members[state.ended_by.node] if state.ended_by else ""
            whom = "the job" if job.nnodes == 1 else name_ranks(state.ranks_of(job.node_rank))
            say(f"{'got' if self._signal else f'{who} got'} {ended_by.name}; stopping {whom}")
        elif processes.running:
            cause = failures.first_cause(state.failures).what if state.failed else ""
            say(f"{cause or 'the program has ended'}; stopping {name_ranks(processes.running)}")
        number = ended_by or signal.SIGTERM
        processes.send(number)
        processes.send(signal.SIGCONT)  # A stopped process acts on a signal only once it runs.
        self._wait(lambda: processes.all_gone or self._second_interrupt, job.grace)
        if processes.running:
            say(f"killing {name_ranks(processes.running)}, still running after {number.name}")
        processes.send(signal.SIGKILL)
        self._wait(lambda: processes.all_gone, _KILL_SECONDS)

    def _report_failure(self, heading: str) -> int:
        cause = failures.first_cause(self._state.failures)
        self._describe(cause, f"{heading}: {cause.what}")
        if others := self._state.failed_ranks.difference(cause.ranks):
            self._output.say(f"  {name_ranks(others)} also failed")
        return cause.code

    def _describe(self, failure: failures.Failure, message: str) -> None:
        if len(failure.ranks) == 1:
            self._output.show_hidden_tail(failure.ranks[0])
        self._output.say(message)
        if failure.exception:
            self._output.say(f"  {failure.exception}")
        if "BdbQuit" in failure.exception and failure.ranks != [self._job.stdin_rank or 0]:
            self._output.say(f"  {debugging.advice(failure.ranks[0])}")

    def _poll(self) -> None:
        state, processes, unread = self._state, self._processes, self._nodes.log.unread
        # Events after this attempt's last one belong to the next attempt.
        while unread and not state.complete:
            failure = state.apply(unread.popleft())
            if failure and not state.failed and not self._signal:
                self._describe(failure, f"{failure.what}; the job goes on without it")
                processes.send(signal.SIGKILL, failure.ranks)  # Its children may hold memory.
        if state.first_exit and self._store_to_notify:
            # Ranks that wait at the store for a group to form would otherwise have to time out.
            store, self._store_to_notify = self._store_to_notify, None
            gone, what = state.first_exit.ranks, os.fsencode(state.first_exit.what)
            with contextlib.suppress(rankwise.Error):  # The store closes when the attempt ends.
                store._store.report_exit(state.world_size, gone, what)
        # Once the survivors have finished without a stopped rank, it has nothing left to do.
        finished = state.spare > 0 and (self._succeeded or state.some_node_succeeded)
        if finished and 0 < len(processes.running) <= state.spare and processes.all_stopped:
            processes.send(signal.SIGKILL)

    def _on_exit(self, ended: Exit) -> None:
        log = self._nodes.log
        what = ended.describe("rank", with_host=self._job.nnodes > 1)
        if ended.status == 0:
            if not self._succeeded and not self._stopping:
                log.post(RankSucceeded([ended.rank], what))
            self._succeeded = True
        elif not self._stopping and not self._signal:
            log.post(failures.of_rank(ended, what, self._output.stderr_tail(ended.rank)))

    def _on_signal(self, number: signal.Signals) -> None:
        before = self._signal
        super()._on_signal(number)
        if self._signal != before:
            self._nodes.log.post(NodeSignalled(self._job.node_rank, number))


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
