"""The commits that one rank holds, and how the ranks agree on one.

A commit is one collective, after which each rank overwrites its snapshot. If the collective
finishes on any rank, all have entered it. A rank on which it fails instead still has the values
that it entered with, and saves them beside its snapshot. So the survivors always have a commit in
common, and it is never older than one that has returned on any rank, dead or alive.
"""

from collections.abc import Sequence
from typing import Any

from rankwise._core.group import Group
from rankwise._elastic import transfer
from rankwise._elastic.snapshot import Snapshot
from rankwise._errors import Error

INITIAL = -1
"""In place of a commit's number: the rank has the values that its program began with."""
NOTHING = -2
"""The rank has joined a running job, so its own values are of no use."""


class Commits:
    def __init__(self, values: dict[str, Any], is_newcomer: bool) -> None:
        """`values` is the state's own dictionary."""
        self._values = values
        self._snapshots: dict[int, Snapshot] = {}
        self._without_snapshot = NOTHING if is_newcomer else INITIAL

    @property
    def latest(self) -> int:
        return max(self._snapshots, default=self._without_snapshot)

    @property
    def objects(self) -> list[Any]:
        """The stateful objects of the latest commit."""
        return self._snapshots[self.latest].objects

    def replace(self, snapshot: Snapshot) -> None:
        """Adds a commit that every rank has reached, in the memory of the one before."""
        number = self.latest
        snapshot.fill(self._snapshots[number])
        self._snapshots = {number + 1: snapshot}

    def add_uncertain(self, snapshot: Snapshot) -> None:
        """Adds a commit that some rank may not have reached."""
        snapshot.fill()
        self._snapshots[self.latest + 1] = snapshot

    def agree(self, group: Group, latest: Sequence[int]) -> None:
        """Collective. Given each rank's `latest`, all keep one commit and go back to it."""
        committed = [rank for rank, number in enumerate(latest) if number >= 0]
        if not committed and INITIAL not in latest:
            raise Error(
                "the job's state is lost: every rank that had it is gone, and those that are left "
                "had only just joined. Start the job again, from a checkpoint if there is one"
            )
        holders = committed or [latest.index(INITIAL)]
        number = max(min(latest[rank] for rank in holders), 0)
        if group.rank in holders and not committed:
            snapshot = Snapshot.of(self._values)
            snapshot.fill()
            self._snapshots = {0: snapshot}
        elif group.rank in holders:
            self._snapshots = {number: self._snapshots[number]}
        if receivers := [rank for rank in range(group.size) if rank not in holders]:
            self._transfer(group, holders[0], receivers, number)
        values = self._snapshots[number].restore()
        self._values.clear()
        self._values.update(values)

    def _transfer(self, group: Group, source: int, receivers: list[int], number: int) -> None:
        if len(receivers) + 1 == group.size:
            self._broadcast(group, source, number)
        elif group.rank == source or group.rank in receivers:
            with group.subgroup([source, *receivers]) as few:
                self._broadcast(few, 0, number)

    def _broadcast(self, group: Group, source: int, number: int) -> None:
        if group.rank == source:
            transfer.send(self._snapshots[number], group, source)
        else:
            self._snapshots = {number: transfer.receive(self._values, group, source)}
