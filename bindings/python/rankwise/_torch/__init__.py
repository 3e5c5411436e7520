"""The backend "rankwise" of torch.distributed. Only rankwise.torch and torch itself import this."""

from typing import Any

import torch.distributed as dist

from rankwise import _native
from rankwise._torch import refusals
from rankwise._torch.meeting import DEFAULT_GROUP, NAME, Meeting, to_take
from rankwise._torch.methods import executors_of
from rankwise._torch.version import HAS_PYTHON_BACKENDS

refusals.listen()


def meeting_of(options: Any, backend_name: str) -> Meeting:
    """Reads the options that torch gives the creator of a backend, on each member of a group."""
    ranks = list(options.global_ranks_in_group)  # They are empty unless it is part of the world.
    world = next(iter(executors_of(dist.group.WORLD).values()), None) if ranks else None
    numbers = world.group.global_ranks if world is not None and world.is_connected else None
    is_default = options.group_id == DEFAULT_GROUP and not ranks
    return Meeting(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        backend_name,
        group_name=options.group_id,
        global_ranks=ranks if numbers is None else [numbers[rank] for rank in ranks],
        torch_ranks=ranks,
        world=world.group if world is not None and world.is_open() else None,
        world_backend_name=backend_name if world is None else world.meeting.backend_name,
        formed=to_take.pop() if to_take else None,
        follows_default=is_default and _is_default_place(options.group_rank, options.group_size),
    )


def _is_default_place(rank: int, size: int) -> bool:
    if _native.current.group is None or _native.current.worker is not None:
        return False
    return (_native.default_group().rank, _native.default_group().size) == (rank, size)


def create(options: Any, backend_name: str = NAME) -> Any:
    meeting = meeting_of(options, backend_name)
    if HAS_PYTHON_BACKENDS:
        from rankwise._torch.backend import Backend

        return Backend(meeting, connect=not options.enable_reconfigure)
    from rankwise._torch.process_group import ProcessGroup

    return ProcessGroup(meeting)
