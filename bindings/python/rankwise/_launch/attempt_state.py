"""What the events of one attempt at a job come to. It is the same on every node."""

import itertools
import signal
from collections.abc import Sequence

from rankwise._cli.common import name_ranks
from rankwise._launch.events import (
    Event,
    NodeDone,
    NodeInfo,
    NodeLost,
    NodeSignalled,
    RankSucceeded,
    StoreReady,
)
from rankwise._launch.failures import Failure


class AttemptState:
    def __init__(self, nodes: Sequence[NodeInfo], min_ranks: int | None) -> None:
        self._nodes = nodes
        self._firsts = [0, *itertools.accumulate(node.ranks for node in nodes)]
        self._may_fail = self.world_size - (min_ranks or self.world_size)
        self._failed_ranks: set[int] = set()
        self._doomed = False
        self.port: int | None = None
        """Of the ranks' store, once there is one."""
        self.failures: list[Failure] = []
        self.first_exit: Failure | RankSucceeded | None = None
        self.ended_by: NodeSignalled | None = None
        self.done: set[int] = set()
        self.left: set[int] = set()
        """The nodes that are gone or going, without which there is no restart."""
        self._lost: set[int] = set()

    @property
    def world_size(self) -> int:
        return self._firsts[-1]

    def ranks_of(self, node: int) -> range:
        return range(self._firsts[node], self._firsts[node + 1])

    @property
    def spare(self) -> int:
        """How many more ranks may fail."""
        return self._may_fail - len(self._failed_ranks)

    @property
    def failed(self) -> bool:
        return self._doomed or self.spare < 0

    @property
    def has_finishers(self) -> bool:
        """Whether a node is done on which some rank has succeeded."""
        finished = (self.ranks_of(node) for node in self.done - self.left)
        return any(not self._failed_ranks.issuperset(ranks) for ranks in finished)

    @property
    def complete(self) -> bool:
        """Whether all has been heard. Without node 0 there is no log."""
        return 0 in self._lost or len(self.done | self._lost) == len(self._nodes)

    def enter(self, event: Event) -> Failure | None:
        """Returns the failure that the event amounts to, if any."""
        match event:
            case StoreReady():
                self.port = event.port
            case NodeDone():
                self.done.add(event.node)
            case Failure():
                return self._count(event)
            case RankSucceeded():
                self.first_exit = self.first_exit or event
            case NodeInfo():
                self._doomed = True
                self.left.add(event.node)
                return self._count(Failure([], f"one launcher too many has joined, as {event}", 2))
            case NodeSignalled():
                return self._signalled(event)
            case NodeLost() if event.node < len(self._nodes):
                self._lost.add(event.node)
                return self._leave(event.node, "has lost its launcher")
        return None

    def _signalled(self, event: NodeSignalled) -> Failure | None:
        """It ends the whole job, unless the others can do without that node."""
        if self._is_vital(event.node) or len(self._at_work(event.node)) > max(self.spare, 0):
            self.ended_by = self.ended_by or event
            self.left.add(event.node)
            return None
        return self._leave(event.node, f"got {signal.Signals(event.number).name}")

    def _leave(self, node: int, how: str) -> Failure | None:
        ranks, vital = self._at_work(node), self._is_vital(node)
        known = node in self.left
        self.left.add(node)
        if known or self.ended_by is not None or not (ranks or vital):
            return None
        self._doomed |= vital
        whose = name_ranks(self.ranks_of(node))
        return self._count(Failure(ranks, f"{self._nodes[node]}, with {whose}, {how}", 1))

    def _is_vital(self, node: int) -> bool:
        """Node 0 hosts the stores, and the first group needs every rank."""
        return node == 0 or self.port is None

    def _at_work(self, node: int) -> list[int]:
        if node in self.done:
            return []
        return [rank for rank in self.ranks_of(node) if rank not in self._failed_ranks]

    def _count(self, failure: Failure) -> Failure | None:
        # What fails after a signal to the job was told to stop.
        if self.ended_by is not None:
            return None
        self.failures.append(failure)
        if failure.ranks:
            self.first_exit = self.first_exit or failure
        self._failed_ranks.update(failure.ranks)
        return failure
