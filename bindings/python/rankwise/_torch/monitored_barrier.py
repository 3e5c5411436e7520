"""torch's monitored_barrier. It is a plain one, since any barrier names the absent ranks."""

from datetime import timedelta

import torch.distributed as dist

import rankwise
from rankwise._torch.collectives import Collectives
from rankwise._torch.executor import Executor

_LEAST_TIMEOUT = timedelta(milliseconds=1)


def monitored_barrier(executor: Executor, timeout: timedelta | None, name_all: bool) -> None:
    options = dist.BarrierOptions()
    options.asyncOp = False
    if timeout is not None and timeout.days >= 0:  # torch leaves it unset with a negative one.
        options.timeout = max(timeout, _LEAST_TIMEOUT)
    try:
        executor.collective(Collectives.barrier, (options,))
    except (rankwise.TimeoutError, rankwise.PeerLostError) as error:
        summary = _as_gloo_says(executor.group, error, timeout, name_all)
        raise type(error)(f"{summary}: {error}", error.ranks) from None


def _as_gloo_says(
    group: rankwise.Group, error: rankwise.Error, timeout: timedelta | None, name_all: bool
) -> str:
    """Programs look for Gloo's words in this error, which counts in the group's own ranks."""
    absent = [rank for rank, each in enumerate(group.global_ranks) if each in error.ranks]
    if group.rank != 0:
        return (
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
            "waiting for send/recv from rank 0 or another"
        )
    if timeout == timedelta() or not absent:
        return "Rank 0 timed out in monitoredBarrier"
    named = f"Ranks {', '.join(map(str, absent))}" if name_all else f"Rank {absent[0]}"
    return f"{named} failed to pass monitoredBarrier"
