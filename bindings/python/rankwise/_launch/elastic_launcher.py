"""Runs this node's part of a job under --nnodes MIN:MAX, in which no node is vital."""

import contextlib
import os
import signal
import time

from rankwise._launch import discovery, events
from rankwise._launch.elastic_rendezvous import Membership, join_launchers
from rankwise._launch.elastic_state import ElasticState
from rankwise._launch.errors import CommandError, name_ranks
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.job_traces import Caller
from rankwise._launch.launcher import Launcher
from rankwise._launch.output import OutputOptions
from rankwise._launch.processes import Exit
from rankwise._launch.rendezvous import NodeGroup

# The ranks start once no node has arrived for this long, so that nodes which were started together
# begin together. A new job also listens this long for the survivors of a running one.
_LAST_CALL_SECONDS = 2.0
_REPORT_WAIT_SECONDS = 10.0
_TURN_SECONDS = 0.05
# Without a round for this long, a launcher may have vanished together with its host.
_STALL_SECONDS = 0.5
_CALLERS = 3


class _RunsElsewhereError(Exception):
    """The launchers that have gathered here are to join a job that is already running."""

    def __init__(self, hosts: list[str]) -> None:
        self.hosts = hosts


def launch_elastic(job: JobSpec, options: OutputOptions | None) -> int:
    hosts: list[str] = []
    while True:
        try:
            with join_launchers(job, hosts) as membership:
                return ElasticLauncher(job, membership, options).run()
        except _RunsElsewhereError as found:
            hosts = found.hosts


class ElasticLauncher(Launcher):
    _state: ElasticState

    def __init__(self, job: JobSpec, membership: Membership, options: OutputOptions | None) -> None:
        log, self._membership = membership.log, membership
        self._began = self._last_arrival = time.monotonic()
        self._present: list[events.NodeArrived] = []  # The caller's thread reads this too.
        state = ElasticState(job, {})
        while log.unread and not (state.complete and not (state.failed and state.may_restart)):
            state = state.next_attempt() if state.complete else state
            _follow_call(event := log.unread.popleft(), state)
            state.apply(event)
        nodes = NodeGroup(log.key, log, job.master_port or 0, membership.token)
        super().__init__(job, nodes, state, options)

    def run(self) -> int:
        created, launcher_list = self._membership.created, self._membership.launcher_list
        master = created.master_addr, self._nodes.master_port
        with contextlib.closing(Caller(master, created.ids, self._hosts_to_announce)):
            code = super().run()
        state = self._state
        has_left_early = self._signal and not state.ended_by and not state.complete
        if launcher_list is None or (has_left_early and state.present):
            return code
        if code != 0 and state.may_run_elsewhere:
            launcher_list.write([(node.address, node.port) for node in state.arrivals.values()])
        else:
            launcher_list.remove()
        return code

    def _await_start(self, stack: contextlib.ExitStack) -> bool:
        state, key = self._state, self._nodes.key
        self._gather(stack)
        self._wait(lambda: key in state.present or state.complete or self._ended_by)
        if key not in state.nodes and not (state.complete or self._ended_by):
            self._output.say("the job has no place for this node now, so it waits as a spare")
        self._wait(lambda: key in state.nodes or state.complete or self._ended_by)
        return key in state.nodes and not state.complete

    def _gather(self, stack: contextlib.ExitStack) -> None:
        """Waits for the attempt to start. The leader starts it."""
        state, job, key = self._state, self._job, self._nodes.key
        began, has_reported, posted_for = time.monotonic(), False, None
        while not (state.store or state.complete or self._ended_by):
            now, calls = time.monotonic(), self._membership.calls
            if calls is not None and (hosts := calls.hosts_of_running_job()):
                self._nodes.log.post(events.RunsElsewhere(hosts))
                self._wait(lambda: state.complete or self._ended_by)
            elif shortfall := state.shortfall if key in state.present else "":
                if now - began >= job.join_timeout:
                    raise CommandError(f"too few nodes came in {job.join_timeout:g} s: {shortfall}")
                if not has_reported and (state.restarts or now - began > _REPORT_WAIT_SECONDS):
                    has_reported = True
                    self._output.say(f"waiting for more nodes: {shortfall}")
            elif state.leader == key and posted_for is not self._present:
                is_full = len(state.present) >= job.nnodes
                if now - (self._began if is_full else self._last_arrival) >= _LAST_CALL_SECONDS:
                    posted_for = self._present
                    if calls is not None:
                        calls.close()  # torch.distributed's rank 0 needs the port.
                    self._host_store(stack, state.present[key].address)
            self._wait(lambda: state.store, _TURN_SECONDS)

    def _apply(self, event: events.Event) -> None:
        state, key = self._state, self._nodes.key
        _follow_call(event, state)
        was_running, before = state.store is not None, set(state.nodes)
        super()._apply(event)
        if isinstance(event, events.NodeArrived):
            self._last_arrival = time.monotonic()
        if self._present != list(state.present.values()):
            self._present = list(state.present.values())
            launcher_list = self._membership.launcher_list
            if launcher_list is not None and not state.is_cut_off:
                launcher_list.write([(node.address, node.port) for node in self._present])
        for node in sorted(state.nodes.keys() - before) if was_running else []:
            who = "this node" if node == key else state.nodes[node]
            self._output.say(f"{who} joins the job, with {name_ranks(state.ranks_of(node))}")

    def _hosts_to_announce(self) -> list[str]:
        """Returns the job's hosts, if a launcher on the master's host might start it again."""
        present, log = self._present, self._membership.log
        callers = [node.key for node in present if not node.at_master][:_CALLERS]
        is_stalled = time.monotonic() - log.last_round > _STALL_SECONDS
        if log.key in callers and (is_stalled or not any(node.at_master for node in present)):
            return list(dict.fromkeys(node.address for node in present))
        return []

    @property
    def _is_leaving(self) -> bool:
        return self._signal == signal.SIGTERM

    @property
    def _grace(self) -> float:
        return self._job.leave_grace if self._is_leaving else self._job.grace

    def _ask_to_stop(self, number: signal.Signals) -> None:
        """A rank that leaves must finish its step, for which it needs its data loader's workers."""
        pids = self._processes.pids
        members = discovery.find_members(pids.values()) if self._is_leaving else {}
        for member in members.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(member, number)
        ours = self._state.ranks_of(self._nodes.key)
        self._processes.send(number, {rank for rank in ours if pids.get(rank) not in members})

    def _on_exit(self, ended: Exit) -> None:
        super()._on_exit(ended)
        if self._is_leaving:
            self._processes.send(signal.SIGTERM, [ended.rank])


def _follow_call(event: events.Event, state: ElasticState) -> None:
    if isinstance(event, events.RunsElsewhere) and state.store is None:
        raise _RunsElsewhereError(event.hosts)
