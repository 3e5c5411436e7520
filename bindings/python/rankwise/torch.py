"""For programs that use rankwise as a backend of torch.distributed. Importing it imports torch."""

import torch
import torch.distributed as dist

from rankwise._core.arguments import Time, optional_seconds
from rankwise._core.group import Group
from rankwise._torch.native_group import native_group
from rankwise._torch.world import World

__all__ = ["group", "share_buckets", "shrink"]


def group(pg: dist.ProcessGroup | None = None) -> Group:
    """Returns the native Group behind one of torch's groups, by default its world.

    Its calls skip torch's layers, take tensors and arrays alike, and keep their order with
    the calls made through torch. Ranks given to them are ranks in that group. torch closes it.
    """
    return native_group(pg)


def share_buckets(model: torch.nn.Module) -> None:
    """Has a DDP model, or each FSDP2 module in a model, keep its buckets in shared arrays.

    Call it on every rank. On DDP it takes the place of a communication hook.
    """
    from rankwise._torch import shared_buckets  # Importing FSDP takes most of a second.

    shared_buckets.install(model)


def shrink(timeout: Time | None = None) -> dist.ProcessGroup:
    """Collective among the ranks that are left. Makes them torch's world, and returns that.

    They keep their order and are numbered from 0. `timeout` is that of Group.shrink. All of torch's
    other groups are destroyed, so make those and any DistributedDataParallel object again.
    """
    World.current().shrink(optional_seconds(timeout))
    return dist.group.WORLD
