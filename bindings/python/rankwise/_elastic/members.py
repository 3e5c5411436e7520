"""The group that an elastic loop shrinks and grows: the default group, or torch's world."""

import sys
from collections.abc import Sequence
from typing import Any

from rankwise import _native
from rankwise._core import losses, world
from rankwise._core.group import Group, handle_of, process_scope
from rankwise._errors import Error


class Members:
    """The default group. A subclass serves a Session's task, and another one torch's world."""

    is_whole_process = True
    """Whether this rank has the process to itself, with its signals."""

    def __init__(self) -> None:
        self._older_groups = list(self._groups())

    @property
    def group(self) -> Group:
        return _native.default_group()

    def check(self, objects: Sequence[Any]) -> None:
        """Raises if one of the state's stateful objects could not follow a change of members."""

    def enter(self, objects: Sequence[Any]) -> None:
        """Prepares those objects for the current group, just before the function is entered."""

    def interrupt(self, cause: str) -> None:
        """Wakes the other ranks, whichever of the function's groups they are waiting in."""
        made = (group for group in self._groups() if group not in self._older_groups)
        losses.interrupt(map(handle_of, [self.group, *made]), cause)

    def shrink(self) -> None:
        old = handle_of(self.group)
        world.shrink()
        old.close(False)

    def grow(self) -> _native.Handle | None:
        """Collective. Returns a group with the newcomers, if there are any, for `adopt`."""
        return handle_of(self.group).grow(None)

    def adopt(self, grown: _native.Handle) -> None:
        old = handle_of(self.group)
        _native.set_default_group(grown)
        old.close(False)  # Otherwise a call on it would leave the newcomers out without a word.

    def leave(self) -> None:
        handle_of(self.group).close(False)

    def _groups(self) -> Sequence[Group]:
        return list(process_scope.groups)


class _Workers(Members):
    """A Session owns its workers' groups, and replaces lost workers itself, between tasks."""

    is_whole_process = False

    def shrink(self) -> None:
        world.shrink()

    def grow(self) -> None:
        return None

    def _groups(self) -> Sequence[Group]:
        return list(self.group._scope.groups)


def _torch_has_world() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def current_members() -> Members:
    if _native.current.worker is not None:
        return _Workers()
    if _torch_has_world():
        from rankwise._elastic.torch_members import TorchMembers

        return TorchMembers()
    if not world.is_initialized():
        raise Error(
            "an elastic function needs a job; call rw.init_process_group() or "
            'dist.init_process_group("rankwise") first'
        )
    return Members()


def rank_and_size() -> tuple[int, int]:
    """This process's place among the current members."""
    if not world.is_initialized() and _torch_has_world():
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(), distributed.get_world_size()
    return world.get_rank(), world.get_world_size()
