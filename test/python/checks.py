"""One round of the collectives against the reference. `make` says how each call is made."""

import numpy as np

from reference import assert_same, inputs, reduced


def blocking(call, *arguments, **options):
    return call(*arguments, **options)


def started(call, *arguments, **options):
    return call(*arguments, **options, async_op=True).wait()


def check_movers(group, shape, dtype, root, make=blocking):
    rank, size = group.rank, group.size
    xs = inputs(size, shape, dtype, seed=root)
    assert_same(make(group.broadcast, xs[rank].copy(), root), xs[root])
    assert_same(make(group.all_gather, xs[rank]), np.stack(xs))
    gathered = make(group.gather, xs[rank], root)
    if rank == root:
        assert_same(gathered, np.stack(xs))
    else:
        assert gathered is None
    assert_same(make(group.scatter, np.stack(xs) if rank == root else None, root), xs[rank])
    hands = [np.roll(np.stack(xs), sender, axis=0) for sender in range(size)]
    assert_same(make(group.all_to_all, hands[rank]), np.stack([hand[rank] for hand in hands]))


def check_reducers(group, shape, dtype, op, root, make=blocking):
    rank, size = group.rank, group.size
    xs = inputs(size, shape, dtype, seed=root)
    total = reduced(xs, op)
    assert_same(make(group.all_reduce, xs[rank].copy(), op), total)
    mine = xs[rank].copy()
    assert_same(make(group.all_reduce, mine, op, out=np.empty_like(mine)), total)
    assert_same(mine, xs[rank])
    assert make(group.reduce, mine, root, op) is (mine if rank == root else None)
    assert_same(mine, total if rank == root else xs[rank])
    hands = [np.stack(inputs(size, shape, dtype, seed=sender)) for sender in range(size)]
    share = reduced([hand[rank, ...] for hand in hands], op)
    assert_same(make(group.reduce_scatter, hands[rank], op), share)
