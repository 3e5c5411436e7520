"""Seeded random programs that mix blocking, async and point-to-point calls on two groups."""

import random
import time

import numpy as np
import pytest

from reference import DTYPES, assert_same, inputs, operators_of, reduced


def collective(group, script):
    """Returns a call, and the result that it must give."""
    rank, size = group.rank, group.size
    dtype, root = script.choice(DTYPES), script.randrange(size)
    op = script.choice(operators_of(dtype))
    xs = inputs(size, (size, int(2 ** script.uniform(-1, 15))), dtype, script.randrange(1000))
    x = xs[rank].copy()
    return script.choice(
        [
            (group.barrier, (), lambda: None),
            (group.broadcast, (x, root), lambda: xs[root]),
            (group.all_reduce, (x, op), lambda: reduced(xs, op)),
            (group.reduce, (x, root, op), lambda: reduced(xs, op) if rank == root else None),
            (group.all_gather, (x,), lambda: np.stack(xs)),
            (group.gather, (x, root), lambda: np.stack(xs) if rank == root else None),
            (group.scatter, (x, root), lambda: xs[root][rank]),
            (group.reduce_scatter, (x, op), lambda: reduced(xs, op)[rank]),
            (group.all_to_all, (x,), lambda: np.stack([each[rank] for each in xs])),
            (group.all_gather_object, (rank,), lambda: list(range(size))),
        ]
    )


def check(result, expected):
    if isinstance(expected, np.ndarray):
        assert_same(result, expected)
    else:
        assert result == expected


@pytest.mark.parametrize("seed", range(3))
def test_random_program(job, seed):
    def body(world):
        script = random.Random(seed)  # What all ranks do.
        whim = random.Random(1000 * seed + world.rank)  # How and when this one does it.
        groups = [world, world.split(0, key=-world.rank)]
        pending = []
        for _ in range(200):
            group = script.choice(groups)
            if script.random() < 0.3:
                sender, receiver = script.randrange(group.size), script.randrange(group.size)
                tag = script.randrange(2)
                [data] = inputs(1, int(2 ** script.uniform(-1, 17)), seed=script.randrange(1000))
                if group.rank == sender:
                    pending.append((group.isend(data, receiver, tag).wait, None))
                if group.rank == receiver:
                    x = np.empty_like(data)
                    work = group.irecv(x, sender, tag)
                    pending += [
                        (work.wait, sender),
                        (lambda work=work, x=x: (work.wait(), x)[1], data),
                    ]
            else:
                call, arguments, expected = collective(group, script)
                if whim.random() < 0.5:
                    check(call(*arguments), expected())
                else:
                    pending.append((call(*arguments, async_op=True).wait, expected()))
            if whim.random() < 0.03:
                time.sleep(0.002)
            while pending and whim.random() < 0.3:
                wait, expected = pending.pop(whim.randrange(len(pending)))
                check(wait(), expected)
        for wait, expected in pending:
            check(wait(), expected)

    job.run(body)
