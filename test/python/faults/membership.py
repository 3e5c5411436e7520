"""What the tests of shrink(), grow() and a moving coordinator have in common."""

import os
import time

import numpy as np
import pytest

import rankwise as rw
from checks import check_movers, check_reducers
from command_line import PATIENCE
from jobs import die, raises
from rankwise._core.group import handle_of

# The moments of a fault, in seconds from the start of a change of members.
DELAYS = [0.001, 0.004, *(pytest.param(each, marks=pytest.mark.slow) for each in (0, 0.002, 0.007))]


def lose(group, victim, fate=die):
    with raises(rw.PeerLostError, ranks=[group.global_ranks[victim]]):
        group.barrier()
        if group.rank == victim:
            fate()
        while True:
            group.all_reduce(np.zeros(100_000))


def work_out(group):
    check_movers(group, (70_001,), np.float32, group.size - 1)
    check_reducers(group, (70_001,), np.float32, "sum", 0)
    work = group.irecv(np.zeros(1), (group.rank - 1) % group.size)
    group.send(np.ones(1), (group.rank + 1) % group.size)
    work.wait()
    own = group.global_ranks[group.rank] if handle_of(group).joined else int(os.environ["RANK"])
    assert group.split(0).all_gather_object(own) == group.global_ranks
    return group.id, group.global_ranks


def grow_to(group, size):
    """Closes each group that it has outgrown."""
    deadline = time.monotonic() + PATIENCE / 2
    while group.size < size:
        assert time.monotonic() < deadline, "no newcomer came"
        larger = group.grow()
        if larger is group:
            time.sleep(0.002)
        else:
            group.close()
        group = larger
    return group
