"""The state of one attempt to run a job. Every node computes it from the same events."""

import collections
import signal
from collections.abc import Sequence

from rankwise._launch import events
from rankwise._launch.errors import name_ranks
from rankwise._launch.failures import Failure
from rankwise._launch.job_spec import JobSpec


class AttemptState:
    """A rank here is a place that a node fills with a process, and again if --respawn allows."""

    def __init__(self, job: JobSpec, nodes: Sequence[events.NodeInfo], restarts: int = 0) -> None:
        self._job = job
        self.restarts = restarts
        self.nodes: dict[int, events.NodeInfo] = {}
        self._ranks: dict[int, range] = {}
        self.world_size = 0  # The ranks that start together, and form the first group.
        self.members: set[int] = set()  # The running ranks that are not waiting to be admitted.
        self.waiting: set[int] = set()
        self.respawns: collections.Counter[int] = collections.Counter()  # By node.
        self.some_rank_succeeded = False
        self._fatal = False
        self._lost: set[int] = set()
        self._done: set[int] = set()
        self.departed: set[int] = set()  # The nodes that have gone or are going.
        self.store: events.StoreReady | None = None
        self.failures: list[Failure] = []
        self.failed_ranks: set[int] = set()
        self.too_few = ""  # It says why the failures were too many, unless that is plain.
        self.first_exit: Failure | events.RankSucceeded | None = None
        self.ended_by: events.NodeSignalled | None = None
        for node in nodes:
            self._add_node(node.node, node, waits=False)

    def next_attempt(self) -> "AttemptState":
        return AttemptState(self._job, list(self.nodes.values()), self.restarts + 1)

    def ranks_of(self, node: int) -> range:
        return self._ranks.get(node, range(0))

    def node_of(self, rank: int) -> int:
        return next(node for node, ranks in self._ranks.items() if rank in ranks)

    def hosts_for_newcomers(self) -> list[str]:
        """Returns the addresses of the nodes that are left, those with members first."""
        left = [node for node in self.nodes if node not in self._lost | self._done]
        left.sort(key=lambda node: self.members.isdisjoint(self._ranks[node]))
        return list(dict.fromkeys(self.nodes[node].address for node in left))

    @property
    def spare(self) -> int:
        """How many more ranks may fail."""
        return self.world_size - (self._job.min_ranks or self.world_size) - len(self.failed_ranks)

    @property
    def failed(self) -> bool:
        if self._fatal or self.spare < 0:
            return True
        # Every rank may have died with a replacement on its way, which then found no job.
        return self.complete and not (self.some_rank_succeeded or self.ended_by)

    @property
    def may_restart(self) -> bool:
        return self.restarts < self._job.max_restarts and not self.departed

    @property
    def some_node_succeeded(self) -> bool:
        """Whether all ranks of some node have ended, and not all of them failed."""
        finished = (self.ranks_of(node) for node in self._done - self.departed)
        return any(not self.failed_ranks.issuperset(ranks) for ranks in finished)

    @property
    def complete(self) -> bool:
        """Whether the attempt's last event has arrived. The log ends if node 0 is lost."""
        return 0 in self._lost or len(self._done | self._lost) == len(self.nodes)

    def goes_on_without(self, node: int) -> bool:
        return node in self.departed and not self.failed and not self.ended_by

    def apply(self, event: events.Event) -> Failure | None:
        """Returns the failure that the event amounts to, if any."""
        match event:
            case events.StoreReady():
                self.store = event
            case events.NodeDone():
                self._done.add(event.node)
                self._note_ended(self.ranks_of(event.node))
            case Failure():
                self._note_ended(event.ranks)
                return self._record(event, self._respawn(event.ranks[0]))
            case events.RankSucceeded():
                self._note_ended(event.ranks)
                self.some_rank_succeeded = True
                self.first_exit = self.first_exit or event
            case events.RankAdmitted() if event.rank in self.waiting:
                self.waiting.remove(event.rank)
                self.members.add(event.rank)
                # The job has gone on, so what failed before is not the cause of a later failure.
                if not self.failed:
                    self._forget_failures(event.rank)
            case events.RankWithdrawn():
                self._note_ended([event.rank])
            case events.NodeInfo():
                self._fatal = True
                self.departed.add(event.node)
                return self._record(Failure([], f"one launcher too many has joined, as {event}", 2))
            case events.NodeSignalled():
                return self._signalled(event)
            case events.NodeLost() if event.node in self.nodes:
                self._lost.add(event.node)
                self._note_ended(self.ranks_of(event.node))
                return self._remove_node(event.node, "has lost its launcher")
        return None

    def _add_node(self, node: int, info: events.NodeInfo, waits: bool) -> None:
        first = sum(map(len, self._ranks.values()))
        self.nodes[node], self._ranks[node] = info, range(first, first + info.ranks)
        (self.waiting if waits else self.members).update(self._ranks[node])
        self.world_size += 0 if waits else info.ranks

    def _note_ended(self, ranks: Sequence[int]) -> None:
        self.members.difference_update(ranks)
        self.waiting.difference_update(ranks)

    def _forget_failures(self, rank: int) -> None:
        self.failures = [each for each in self.failures if each.ranks != [rank]]

    def _respawn(self, rank: int) -> bool:
        """Decides whether a failed rank gets a replacement, which needs a job that it can join."""
        node = self.node_of(rank)
        is_ending = self.failed or self.ended_by or self.some_rank_succeeded
        if self.respawns[node] >= self._job.respawn or is_ending or node in self.departed:
            return False
        if not self.members and not self.waiting:  # One that seems to wait may be in by now.
            return False
        self.respawns[node] += 1
        self.waiting.add(rank)
        return True

    def _signalled(self, event: events.NodeSignalled) -> Failure | None:
        """A signal ends the whole job, unless the job can continue without that node."""
        if not self._may_leave(event.node):
            self.ended_by = self.ended_by or event
            self.departed.add(event.node)
            return None
        return self._remove_node(event.node, f"got {signal.Signals(event.number).name}")

    def _may_leave(self, node: int) -> bool:
        return not self._is_required(node) and len(self._running_on(node)) <= max(self.spare, 0)

    def _remove_node(self, node: int, how: str) -> Failure | None:
        ranks, required = self._running_on(node), self._is_required(node)
        known = node in self.departed
        self.departed.add(node)
        if known or self.ended_by is not None or not (ranks or required):
            return None
        self._fatal |= required
        whose = name_ranks(self.ranks_of(node))
        return self._record(Failure(ranks, f"{self.nodes[node]}, with {whose}, {how}", 1))

    def _is_required(self, node: int) -> bool:
        """Node 0 hosts the stores, and the first group needs every rank."""
        return node == 0 or self.store is None

    def _running_on(self, node: int) -> list[int]:
        if node in self._done:
            return []
        return [rank for rank in self.ranks_of(node) if rank not in self.failed_ranks]

    def _record(self, failure: Failure, replaced: bool = False) -> Failure | None:
        # After a signal has ended the job, ranks exit because they were told to.
        if self.ended_by is not None:
            return None
        if len(failure.ranks) == 1:  # A replacement's failure stands for its predecessor's.
            self._forget_failures(failure.ranks[0])
        self.failures.append(failure)
        if failure.ranks:
            self.first_exit = self.first_exit or failure
        if not replaced:
            self.failed_ranks.update(failure.ranks)
        return failure
