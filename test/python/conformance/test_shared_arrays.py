"""Calls on arrays from Group.empty give the bits that they give on private ones."""

import itertools
import random

import numpy as np
import pytest

import rankwise as rw
from jobs import BACKENDS, raises
from reference import HALVES, assert_same

ROOM = 24 << 20


class Places:
    """Copies arrays into one shared array, at odd offsets, or into private memory."""

    def __init__(self, group, shares):
        self._memory, self._shares, self._used = group.empty(ROOM, np.uint8), shares, 0

    def __call__(self, values):
        if not self._shares():
            return values.copy()
        if self._used + values.nbytes + 16 > ROOM:
            self._used = 0
        start = self._used + 16
        self._used = start + -values.nbytes % 16 + values.nbytes
        placed = np.ndarray(values.shape, values.dtype, self._memory, start)
        placed[...] = values
        return placed


def every_call(group, x, root, place):
    """`x` has a row for each rank. Yields copies of the results."""
    rank, size = group.rank, group.size
    row, whole = np.zeros_like(x[0]), np.zeros_like(x)
    yield group.all_reduce(place(x), "avg").copy()
    yield group.all_reduce(place(x), out=place(whole)).copy()
    group.reduce(mine := place(x), root)
    yield mine.copy()
    yield group.reduce_scatter(place(x), out=place(row)).copy()
    yield group.reduce_scatter(mine := place(x), out=mine[rank]).copy()
    yield group.broadcast(place(x), root).copy()
    yield group.broadcast(place(x), root, out=place(whole), async_op=True).wait().copy()
    yield group.all_gather(place(x[0]), out=place(whole)).copy()
    yield group.all_gather((mine := place(x))[rank], out=mine).copy()
    gathered = group.gather(place(x[0]), root)
    yield row if gathered is None else gathered
    yield group.scatter(place(x), root, out=place(row)).copy()
    yield group.all_to_all(place(x), out=place(whole)).copy()
    yield group.all_to_all(mine := place(x), out=mine).copy()
    yield from group.all_gather_v(place(x[0, : len(row) * rank // size]))
    yield from group.all_to_all_v([place(x[to, (rank + to) % 3 * 999 :]) for to in range(size)])
    sending = group.isend(place(x), (rank + 1) % size)
    group.recv(received := place(whole), (rank - 1) % size)
    sending.wait()
    yield received.copy()


with_shared_memory = pytest.mark.parametrize(
    "backend", [name for name in BACKENDS if "shm" in name]
)


@with_shared_memory
def test_shared_private_and_mixed_arrays_give_the_same_bits(job):
    def body(group):
        rng, coin = np.random.default_rng(group.rank), random.Random(group.rank)
        ways = [Places(group, lambda: True), Places(group, lambda: coin.random() < 0.7)]
        roots = itertools.cycle(range(group.size))
        for count, dtype in [(3, "f4"), (70_001, HALVES[1]), (90_001, "f4")]:
            x, root = rng.normal(size=(group.size, count)).astype(dtype), next(roots)
            expected = list(every_call(group, x, root, np.copy))
            for place in ways:
                for got, want in zip(every_call(group, x, root, place), expected, strict=True):
                    assert_same(got, want)

    job.run(body)


@with_shared_memory
def test_an_input_may_be_rewritten_as_soon_as_its_call_returns(job):
    def body(group):
        rank, size = group.rank, group.size
        x, out = group.empty((size, 1 << 16), np.int32), np.empty((size, 1 << 16), np.int32)
        ranks = np.arange(size)[:, None]
        calls = [
            (lambda: group.all_reduce(x, out=out), ranks.sum(), size),
            (lambda: group.reduce_scatter(x, out=out[0]), ranks.sum(), size),
            (lambda: group.broadcast(x, size - 1, out=out), size - 1, 1),
            (lambda: group.all_gather(x[0], out=out), ranks, 1),
            (lambda: group.all_to_all(x, out=out), ranks, 1),
        ]
        for step, (call, base, factor) in enumerate(calls * 8):
            x[...] = rank + step
            result = call()
            x[...] = -1
            assert (result == base + factor * step).all()

    job.run(body)


def test_shapes_and_dtypes_are_numpys_and_may_differ_between_ranks(job):
    def body(group):
        cases = [
            (5, "f2"),
            ((), bool),
            ((0, 3), int),
            ([2, group.rank], "i2,f8"),
            (np.int8(3), "U"),
        ]
        for shape, dtype in [*cases, (np.array([2, 3]), HALVES[1]), (4, "(2,3)f4")]:
            x, model = rw.empty(shape, dtype), np.empty(shape, dtype)
            assert (type(x), x.shape, x.dtype) == (np.ndarray, model.shape, model.dtype)
            assert x.flags.c_contiguous and x.flags.writeable and x.flags.aligned
        assert group.empty(2).dtype == np.float64

    job.run(body)


def test_a_bad_request_is_refused_and_harms_nothing(job):
    def body(group):
        for shape, dtype, kind, text in [
            (-1, float, ValueError, "negative"),
            (2.5, float, TypeError, "must be an integer"),
            ("12", float, TypeError, "must be an integer"),
            (2, "float7", TypeError, "float7"),
            (2, object, TypeError, "Python objects"),
            (1 << 50, float, ValueError, "that this host has available"),
            ((1 << 40, 1 << 40), float, ValueError, "too"),
        ]:
            with raises(kind, text):
                group.empty(shape, dtype)
        assert group.all_reduce(1) == group.size

    job.run(body)
