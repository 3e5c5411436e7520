"""Finds the native Group behind one of torch's groups."""

import torch.distributed as dist

from rankwise._core.group import Group
from rankwise._torch.methods import executors_of


def native_group(pg: dist.ProcessGroup | None) -> Group:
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
