"""The backend "rankwise" of torch.distributed. Nothing else in the package imports this."""

from typing import Any

import torch
import torch.distributed as dist

import rankwise
from rankwise._torch import refusals
from rankwise._torch.process_group import ProcessGroup
from rankwise._torch.rendezvous import TorchStore

refusals.listen()


def create(options: Any) -> ProcessGroup:
    """torch calls this only on the members of a new group."""
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup):
        # As a subgroup of the world, it names ranks in errors as torch's world does.
        return world.subgroup(options.global_ranks_in_group, options.timeout, options.store)

    def join(device: torch.device | None) -> rankwise.Group:
        gpu = str(device) if device is not None and device.type == "cuda" else None
        store: Any = TorchStore(options.store)
        rank, size = options.group_rank, options.group_size
        group = rankwise.Group(
            rank=rank, world_size=size, store=store, timeout=options.timeout, device=gpu
        )
        group.barrier()  # By then rank 0 has withdrawn its address, so a rank may start over.
        return group

    device = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    made = ProcessGroup(join(device), options.store, join)
    made.bound_device_id = device
    return made
