"""The backend "rankwise" of torch.distributed. Nothing else in the package imports this."""

from typing import Any

import torch.distributed as dist

from rankwise._torch import refusals
from rankwise._torch.process_group import ProcessGroup
from rankwise._torch.rendezvous import meet

refusals.listen()


def create(options: Any) -> ProcessGroup:
    """torch calls this on a new group's members alone."""
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup):
        # As part of one job, it names ranks as torch's world does.
        return world.subgroup(options.global_ranks_in_group, options.timeout, options.store)
    device = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    gpu = str(device) if device is not None and device.type == "cuda" else None
    group = meet(options.store, options.group_rank, options.group_size, options.timeout, gpu)
    made = ProcessGroup(group, options.store)
    made.bound_device_id = device
    return made
