"""Serves dist.shrink_group, which torch has from version 2.10.

torch checks the arguments and asks the backend. It would then register the answer as Gloo's, whose
memory DDP's C++ reads, over a store that may have died with a rank. So the last step is ours.
"""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import rankwise
from rankwise._arrays import torch_internals
from rankwise._core.group import handle_of
from rankwise._torch import meeting
from rankwise._torch.executor import Executor
from rankwise._torch.world import World


@functools.cache
def install() -> None:
    """A backend's shrink() then returns its Executor."""
    torch_internals.finish_shrink_group_with(Executor, _shrink)


def _shrink(group: Any, excluded: set[int], executor: Executor) -> Any:
    def kept(ranks: list[int]) -> list[int]:
        return [rank for at, rank in enumerate(ranks) if at not in excluded]

    if group is dist.group.WORLD:
        world = World.current()
        expected = kept(world.leader.global_ranks)
        world.shrink()
        _require(expected, world.leader.global_ranks)
        return dist.group.WORLD
    handle = handle_of(executor.group).shrink(None)
    _require(kept(executor.group.global_ranks), handle.global_ranks)
    ranks = kept(dist.get_process_group_ranks(group))
    backend, timeout = dist.get_backend(group), timedelta(seconds=executor.group.timeout)
    order = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    dist.destroy_process_group(group)
    with meeting.taking(handle):
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=True, **order)


def _require(expected: list[int], members: list[int]) -> None:
    if members != expected:
        raise rankwise.PeerLostError(
            f"shrink_group() was to keep ranks {expected}, but only ranks {members} are left",
            sorted(set(expected) - set(members)),
        )
