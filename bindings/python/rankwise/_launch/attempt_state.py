"""The state of one attempt to run a job. Every node computes it from the same events."""

import itertools
import signal
from collections.abc import Sequence

from rankwise._launch import events
from rankwise._launch.errors import name_ranks
from rankwise._launch.failures import Failure


class AttemptState:
    def __init__(self, nodes: Sequence[events.NodeInfo], min_ranks: int | None) -> None:
        self._nodes = nodes
        self._first_ranks = [0, *itertools.accumulate(node.ranks for node in nodes)]
        self.world_size = self._first_ranks[-1]
        self._may_fail = self.world_size - (min_ranks or self.world_size)
        self._fatal = False
        self._lost: set[int] = set()
        self._done: set[int] = set()
        self.departed: set[int] = set()  # The nodes that have gone or are going.
        self.store_port: int | None = None
        self.failures: list[Failure] = []
        self.failed_ranks: set[int] = set()
        self.first_exit: Failure | events.RankSucceeded | None = None
        self.ended_by: events.NodeSignalled | None = None

    def ranks_of(self, node: int) -> range:
        return range(self._first_ranks[node], self._first_ranks[node + 1])

    @property
    def spare(self) -> int:
        """How many more ranks may fail."""
        return self._may_fail - len(self.failed_ranks)

    @property
    def failed(self) -> bool:
        return self._fatal or self.spare < 0

    @property
    def some_node_succeeded(self) -> bool:
        """Whether all ranks of some node have ended, and not all of them failed."""
        finished = (self.ranks_of(node) for node in self._done - self.departed)
        return any(not self.failed_ranks.issuperset(ranks) for ranks in finished)

    @property
    def complete(self) -> bool:
        """Whether the attempt's last event has arrived. The log ends if node 0 is lost."""
        return 0 in self._lost or len(self._done | self._lost) == len(self._nodes)

    def apply(self, event: events.Event) -> Failure | None:
        """Returns the failure that the event amounts to, if any."""
        match event:
            case events.StoreReady():
                self.store_port = event.port
            case events.NodeDone():
                self._done.add(event.node)
            case Failure():
                return self._record(event)
            case events.RankSucceeded():
                self.first_exit = self.first_exit or event
            case events.NodeInfo():
                self._fatal = True
                self.departed.add(event.node)
                return self._record(Failure([], f"one launcher too many has joined, as {event}", 2))
            case events.NodeSignalled():
                return self._signalled(event)
            case events.NodeLost() if event.node < len(self._nodes):
                self._lost.add(event.node)
                return self._remove_node(event.node, "has lost its launcher")
        return None

    def _signalled(self, event: events.NodeSignalled) -> Failure | None:
        """A signal ends the whole job, unless the job can continue without that node."""
        if self._is_required(event.node) or len(self._running_on(event.node)) > max(self.spare, 0):
            self.ended_by = self.ended_by or event
            self.departed.add(event.node)
            return None
        return self._remove_node(event.node, f"got {signal.Signals(event.number).name}")

    def _remove_node(self, node: int, how: str) -> Failure | None:
        ranks, required = self._running_on(node), self._is_required(node)
        known = node in self.departed
        self.departed.add(node)
        if known or self.ended_by is not None or not (ranks or required):
            return None
        self._fatal |= required
        whose = name_ranks(self.ranks_of(node))
        return self._record(Failure(ranks, f"{self._nodes[node]}, with {whose}, {how}", 1))

    def _is_required(self, node: int) -> bool:
        """Node 0 hosts the stores, and the first group needs every rank."""
        return node == 0 or self.store_port is None

    def _running_on(self, node: int) -> list[int]:
        if node in self._done:
            return []
        return [rank for rank in self.ranks_of(node) if rank not in self.failed_ranks]

    def _record(self, failure: Failure) -> Failure | None:
        # After a signal has ended the job, ranks exit because they were told to.
        if self.ended_by is not None:
            return None
        self.failures.append(failure)
        if failure.ranks:
            self.first_exit = self.first_exit or failure
        self.failed_ranks.update(failure.ranks)
        return failure
