"""A worker's groups, which outlast the failure of a task."""

import math
import weakref
from collections.abc import Iterable

from rankwise._core.group import Group, Omissions


class Groups:
    """A task that raises aborts every group that its worker could be waited for in. Before the next
    task the workers connect each failed Group object anew, so that those in `state` work again.
    """

    def __init__(
        self, control: Group, timeout: float, num_groups: int, others: Iterable[Group] = ()
    ) -> None:
        """`control` is only ours, and never fails unless a worker is lost."""
        self._control = control
        self._failed = False
        self.group = self.subgroup = control.subgroup(range(control.size), timeout)
        if num_groups > 1:
            size = control.size // num_groups
            first = control.rank - control.rank % size
            self.subgroup = control.subgroup(range(first, first + size), timeout)
        control.timeout = math.inf  # It waits for tasks.
        self._all = weakref.WeakSet([self.group, self.subgroup, *others])
        omissions = Omissions()
        for group in self._all:
            group._kin = self._all
            group._omissions = omissions

    def abort(self, reason: str) -> None:
        self._failed = True
        for group in list(self._all):
            group.abort(reason)

    def find_failure(self) -> bool:
        """For a task that may have caught a group's error."""
        self._failed = any(group._handle.failed() for group in self._in_use())
        return self._failed

    def _in_use(self) -> list[Group]:
        kept = (self.group, self.subgroup)
        return [each for each in list(self._all) if each in kept or not each._handle.closed()]

    def settle(self) -> None:
        """Collective. Waits until all have finished the task before, and repairs what it broke."""
        if not self._control.all_reduce(self._failed, "max"):
            return
        ours = {group.id: group for group in self._in_use()}
        broken = {name: _is_broken(group) for name, group in ours.items()}
        everyones = self._control.all_gather_object(broken)
        ranks = {rank: index for index, rank in enumerate(self._control.global_ranks)}
        for name, group in sorted(ours.items()):
            members = [ranks[rank] for rank in group.global_ranks]
            states = [everyones[member].get(name) for member in members]
            # A healthy group is left alone, since it may hold messages that are yet to be received.
            if None not in states and any(states):
                group._attach(self._control.subgroup(members, group.timeout)._handle)
        self._failed = False

    def dismiss(self, reason: str) -> None:
        """Ends the waits of a task that is still running."""
        self.abort(reason)
        self._control.abort(reason)

    def close(self) -> None:
        for group in (*self._all, self._control):
            group._handle.close(False)


def _is_broken(group: Group) -> bool:
    return group._handle.failed() or group._handle.closed()
