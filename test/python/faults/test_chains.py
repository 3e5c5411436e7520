"""A timeout blames the rank at the end of a chain of waits, and never one that only waits."""

import math

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, raises

LIMIT = 1


def test_a_chain_of_messages(backend):
    over = context.Barrier(4)

    def body(group):
        group.barrier()
        group.timeout = LIMIT if group.rank == 3 else math.inf
        if group.rank > 0:
            shown = ["waits for rank 1 in recv(", "waits for rank 0 in recv(", "ends at rank 0 ("]
            with raises(rw.TimeoutError, *shown, ranks=[0]):
                group.recv(np.ones(1), group.rank - 1)
        over.wait(60)

    Job(4, backend).run(body)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("impatient", [1, 2])
def test_a_chain_of_groups(backend, impatient, async_op):
    over = context.Barrier(2)

    def body(world):
        inner, outer = world.new_group([0, 1]), world.new_group([1, 2])
        world.barrier()
        group = outer if world.rank == 2 else inner

        def call():
            group.barrier(async_op=True).wait() if async_op else group.barrier()

        if world.rank >= impatient:
            # If rank 1 gives up first, it leaves, and rank 2 must still hear of rank 0.
            group.timeout = LIMIT if world.rank == impatient else math.inf
            with raises(rw.TimeoutError, "rank 0 (", ranks=[0]):
                call()
        if world.rank != 1:
            over.wait(60)
        if world.rank < impatient == 2:
            call()

    Job(3, backend).run(body)


def test_a_call_in_the_background_does_not_excuse_a_rank():
    over = context.Barrier(3)

    def body(world):
        pair = world.new_group([0, 1])
        if world.rank == 1:
            pair.barrier(async_op=True)
        if world.rank == 2:
            world.timeout = LIMIT
            with raises(rw.TimeoutError, ranks=[1]):
                world.recv(np.ones(1), 1)
        over.wait(60)
        if world.rank == 0:
            pair.barrier()

    Job(3).run(body)


def test_a_circle():
    def body(group):
        group.barrier()
        group.timeout = LIMIT if group.rank == 3 else math.inf
        with raises(rw.TimeoutError, "circle among ranks 0-2", ranks=[0, 1, 2]):
            group.recv(np.ones(1), (group.rank + 1) % 3)

    Job(4).run(body)
