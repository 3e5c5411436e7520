"""A worker's groups, which outlast the failure of a task."""

import math
from collections.abc import Callable, Iterable

from rankwise._core.group import Group, Scope, handle_of, reconnect


class Groups:
    """A task that raises aborts every group that its worker could be waited for in. Before the next
    task the workers connect each failed Group object anew, so that those in `state` work again.
    """

    def __init__(
        self, control: Group, timeout: float, num_groups: int, others: Iterable[Group] = ()
    ) -> None:
        """Tasks never see the group `control`, so it fails only if a worker is lost."""
        self._control = control
        self._failed = False
        self.group = self.subgroup = control.subgroup(range(control.size), timeout)
        if num_groups > 1:
            size = control.size // num_groups
            first = control.rank - control.rank % size
            self.subgroup = control.subgroup(range(first, first + size), timeout)
        control.timeout = math.inf  # Its calls wait for other workers' tasks.
        self._all = Scope([self.group, self.subgroup, *others]).groups

    def abort(self, reason: str) -> None:
        self._failed = True
        for group in list(self._all):
            group.abort(reason)

    def find_failure(self) -> bool:
        """Whether a group has failed, which a task hides if it catches the error."""
        self._failed = any(handle_of(group).failed() for group in self._in_use())
        return self._failed

    @property
    def _kept(self) -> tuple[Group, Group]:
        return self.group, self.subgroup

    def _in_use(self) -> list[Group]:
        kept = self._kept
        return [each for each in list(self._all) if each in kept or not handle_of(each).closed()]

    def repair(self) -> None:
        """Collective. Waits until all have finished the last task, and reconnects what it broke."""
        if not self._control.all_reduce(self._failed, "max"):
            return
        for group, replacement in self._replacements(self._in_use(), _is_broken):
            reconnect(group, replacement)
        self._failed = False

    def take_over(self, old: "Groups | None") -> None:
        """Collective, once workers have been replaced. A new worker has no `old` groups.

        The old Group objects move to the new job, except those that a task made with a lost worker.
        """
        made = [each for each in old._in_use() if each not in old._kept] if old else []
        moves = self._replacements(made, lambda _: True)
        if old is None:
            return
        moves += zip(old._kept, self._kept, strict=True)
        old.close()
        for group, replacement in moves:
            reconnect(group, replacement)
        self.group, self.subgroup, self._all = old.group, old.subgroup, old._all

    def _replacements(
        self, groups: list[Group], needs_one: Callable[[Group], bool]
    ) -> list[tuple[Group, Group]]:
        """Collective. Pairs a new group with each that all its members have and one wants anew."""
        ours = {group.id: group for group in groups}
        everyones = self._control.all_gather_object({k: needs_one(v) for k, v in ours.items()})
        ranks = {rank: index for index, rank in enumerate(self._control.global_ranks)}
        pairs = []
        for name, group in sorted(ours.items()):
            members = [ranks[rank] for rank in group.global_ranks]
            states = [everyones[member].get(name) for member in members]
            # A healthy group is left alone, since it may hold messages that are yet to be received.
            if None not in states and any(states):
                pairs.append((group, self._control.subgroup(members, group.timeout)))
        return pairs

    def abort_all(self, reason: str) -> None:
        """Ends the waits of a task that is still running."""
        self.abort(reason)
        self._control.abort(reason)

    def close(self) -> None:
        for group in (*self._all, self._control):
            handle_of(group).close(False)


def _is_broken(group: Group) -> bool:
    return handle_of(group).failed() or handle_of(group).closed()
