"""For programs that use rankwise as a backend of torch.distributed. Importing it imports torch."""

import torch.distributed as dist

from rankwise._core.arguments import Time, optional_seconds
from rankwise._core.group import Group
from rankwise._torch.methods import executors_of
from rankwise._torch.world import World

__all__ = ["group", "shrink"]


def group(pg: dist.ProcessGroup | None = None) -> Group:
    """Returns the native Group behind one of torch's groups, by default its world.

    Its calls skip torch's layers, take tensors and arrays alike, and keep their order with
    the calls made through torch. Ranks given to them are ranks in that group. torch closes it.
    """
    if pg is None and not dist.is_initialized():
        raise ValueError("torch has no default group; call dist.init_process_group() first")
    if pg is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of that group")
    chosen = dist.group.WORLD if pg is None else pg
    executor = next(iter(executors_of(chosen).values()), None)
    if executor is None and not isinstance(chosen, dist.ProcessGroup):
        raise TypeError(f"expected a group of torch.distributed, not {type(chosen).__name__}")
    if executor is None:
        raise ValueError(
            f'the group uses the backend "{chosen.name()}"; make it with the backend "rankwise", '
            'or set RANKWISE_REPLACE_GLOO=1 for one that asks for "gloo"'
        )
    if not executor.is_connected:
        raise ValueError("the group was made with enable_reconfigure=True; reconfigure it first")
    return executor.group


def shrink(timeout: Time | None = None) -> dist.ProcessGroup:
    """Collective among the ranks that are left. Makes them torch's world, and returns that.

    They keep their order and are numbered from 0. `timeout` is that of Group.shrink. All of torch's
    other groups are destroyed, so make those and any DistributedDataParallel object again.
    """
    World.current().shrink(optional_seconds(timeout))
    return dist.group.WORLD
