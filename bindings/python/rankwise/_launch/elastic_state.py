"""The state of an attempt under --nnodes MIN:MAX, where nodes arrive and leave."""

from collections.abc import Mapping

from rankwise._launch import events
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.failures import Failure
from rankwise._launch.job_spec import JobSpec

_OUTVOTED = "majority"  # The ranks on the smaller side of a partition say that they have none.


class ElasticState(AttemptState):
    """Nodes gather until the leader's store is ready. The ranks of later nodes are newcomers.

    A node is known here by its key, which is its launcher's rank among all that have ever joined.
    """

    def __init__(
        self, job: JobSpec, present: Mapping[int, events.NodeArrived], restarts: int = 0
    ) -> None:
        super().__init__(job, [], restarts)
        self.present = dict(present)  # Those that are not in `nodes` too wait for a place.
        self.arrivals = dict(present)  # The same, with those that have gone during this attempt.
        self.is_cut_off = False
        self._node_failures: list[Failure] = []

    def next_attempt(self) -> "ElasticState":
        return ElasticState(self._job, self.present, self.restarts + 1)

    @property
    def leader(self) -> int | None:
        """The node that starts the attempt, hosts its store and runs its first ranks."""
        return min(self.present, default=None)

    @property
    def shortfall(self) -> str:
        """Says what the gathered nodes lack for a start, or is empty."""
        sizes = [self.present[node].ranks for node in self._in_order()[: self._job.nnodes]]
        return self._shortfall_of(sizes)

    @property
    def may_run_elsewhere(self) -> bool:
        """Whether the attempt has ended only on this side of a partition, for all that is known."""
        return self.is_cut_off or any(_OUTVOTED in each.exception for each in self.failures)

    @property
    def spare(self) -> int:
        """There is no such count, since nodes count too. _record() judges each failure."""
        return 0

    @property
    def may_restart(self) -> bool:
        return self.restarts < self._job.max_restarts and not (self.ended_by or self.is_cut_off)

    @property
    def complete(self) -> bool:
        started = self.store is not None or self.is_cut_off
        return started and self.nodes.keys() <= self._done | self._lost

    def apply(self, event: events.Event) -> Failure | None:
        match event:
            case events.NodeArrived():
                self.present[event.key] = self.arrivals[event.key] = event
                self._fill_places()
            case events.StoreReady():
                # A node may have left since the leader saw enough. It then tries again later.
                if self.store is None and not self.shortfall:
                    self.store = event
                    for node in self._in_order()[: self._job.nnodes]:
                        self._add_node(node, self.present[node].info, waits=False)
            case events.NodeSignalled() | events.NodeLost():
                self.present.pop(event.node, None)
                return super().apply(event) if event.node in self.nodes else None
            case events.CutOff():
                return self._cut_off(event)
            case _:
                return super().apply(event)
        return None

    def _in_order(self) -> list[int]:
        """The leader comes first, then those with a --node-rank, then the others as they came."""

        def place(key: int) -> tuple[bool, bool, int, int]:
            asked = self.present[key].node
            return key != self.leader, asked < 0, asked, key

        return sorted(self.present, key=place)

    def _sizes(self, without: int | None = None) -> list[int]:
        """Counts the ranks that have not failed, on each node that has any."""
        ranks = (ranks for node, ranks in self._ranks.items() if node != without)
        return [size for each in ranks if (size := len(set(each) - self.failed_ranks))]

    def _spare_nodes(self) -> list[int]:
        if self.store is None or self._fatal or self.ended_by or self.some_rank_succeeded:
            return []
        return [node for node in self._in_order() if node not in self.nodes]

    def _fill_places(self) -> None:
        for node in self._spare_nodes()[: max(self._job.nnodes - len(self._sizes()), 0)]:
            self._add_node(node, self.present[node].info, waits=True)

    def _shortfall_of(self, sizes: list[int]) -> str:
        job = self._job
        if len(sizes) < (job.min_nodes or 0):
            return f"--nnodes needs {job.min_nodes} nodes, and the job has {len(sizes)}"
        if sum(sizes) < (job.min_ranks or 0):
            return f"--min-ranks is {job.min_ranks}, and the job has {sum(sizes)}"
        return ""

    def _may_leave(self, node: int) -> bool:
        """Without enough nodes, a job that may restart waits for more rather than end."""
        spares = [self.present[each].ranks for each in self._spare_nodes()[:1]]
        is_enough = not self._shortfall_of(self._sizes(without=node) + spares)
        return is_enough or not self._running_on(node) or self.may_restart

    def _is_required(self, node: int) -> bool:
        return False

    def _respawn(self, rank: int) -> bool:
        return not self.is_cut_off and super()._respawn(rank)

    def _forget_failures(self, rank: int) -> None:
        """Ranks that come make up for any that have gone."""
        if rank in self.members:
            self.failures.clear()
        super()._forget_failures(rank)

    def _remove_node(self, node: int, how: str) -> Failure | None:
        if (failure := super()._remove_node(node, how)) is not None:
            self._node_failures.append(failure)
        return failure

    def _record(self, failure: Failure, replaced: bool = False) -> Failure | None:
        # Nodes leave all the time, so one that the job has outlived is not the cause of this.
        if not self._fatal and not failure.blames_peer and not self.is_cut_off:
            self.failures = [each for each in self.failures if each not in self._node_failures]
        if super()._record(failure, replaced) is None:
            return None
        self._fill_places()
        if not self.is_cut_off and not self._fatal:
            self.too_few = self._shortfall_of(self._sizes())
            self._fatal = bool(self.too_few)
        return failure

    def _cut_off(self, event: events.CutOff) -> Failure | None:
        """The ranks have a majority rule of their own, and it may favour this side.

        So they run on, unless the other side may start the job again beside them.
        """
        self._fatal |= self.may_restart or event.node not in self.nodes
        self.is_cut_off = True
        self.present = {key: node for key, node in self.present.items() if key == event.node}
        for node in self.nodes.keys() - {event.node}:
            self._lost.add(node)
            self._note_ended(self.ranks_of(node))
        self.failures.clear()
        return self._record(Failure([], f"this node is cut off from the job: {event.reason}", 1))
