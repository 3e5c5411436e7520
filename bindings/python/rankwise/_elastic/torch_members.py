"""torch's world as the members of an elastic loop."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

import rankwise
from rankwise import _native
from rankwise._core import losses
from rankwise._core.group import handle_of
from rankwise._elastic.members import Members
from rankwise._torch import ddp
from rankwise._torch.world import World, handles_in_torch


class TorchMembers(Members):
    def __init__(self) -> None:
        super().__init__()
        world = World.current()
        if _native.current.group is not None and not world.follows_default:
            raise rankwise.Error(
                "an elastic loop can keep rankwise's default group and torch's world together only "
                "if they have the same ranks, and rw.init_process_group() comes before "
                "dist.init_process_group(). Or use rankwise.torch.group() as the native group"
            )
        self._group = world.leader
        ddp.construct_alone(False)
        ddp.track()

    @property
    def group(self) -> rankwise.Group:
        if handle_of(self._group).closed():  # Asking torch each time would slow a commit down.
            self._group = World.current().leader
        return self._group

    def check(self, objects: Sequence[Any]) -> None:
        for model in _ddp_objects(objects):
            ddp.require_renewable(model)

    def enter(self, objects: Sequence[Any]) -> None:
        for model in _ddp_objects(objects):
            ddp.renew(model)

    def interrupt(self, cause: str) -> None:
        super().interrupt(cause)
        losses.interrupt(handles_in_torch(), cause)

    def shrink(self) -> None:
        World.current().shrink()

    def adopt(self, grown: _native.Handle) -> None:
        World.current().replace(grown)

    def leave(self) -> None:
        for handle in [handle_of(self.group), *handles_in_torch()]:
            handle.close(False)


def _ddp_objects(objects: Sequence[Any]) -> list[Any]:
    """Also finds those inside other modules, as in the result of torch.compile."""
    modules = (each for x in objects if isinstance(x, Module) for each in x.modules())
    return [each for each in modules if isinstance(each, DistributedDataParallel)]
