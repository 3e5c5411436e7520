"""gather_v, scatter_v and split_by_host."""

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, started
from jobs import Job, raises
from reference import assert_same


@pytest.mark.parametrize("make", [blocking, started])
def test_gather_v_and_scatter_v(job, make):
    def body(group):
        cases = [
            (1, (), "f4"),
            (3, (2, 3), "i2"),
            (90_001, (), "f8"),
            (2, (0,), "f4"),
            (1, (), "U3"),
        ]
        for step, row, dtype in cases:
            parts = [np.full((step * rank, *row), rank).astype(dtype) for rank in range(group.size)]
            for root in {0, group.size - 1}:
                gathered = make(group.gather_v, parts[group.rank], root)
                if group.rank != root:
                    assert gathered is None
                else:
                    for got, expected in zip(gathered, parts, strict=True):
                        assert_same(got, expected)
                assert_same(make(group.scatter_v, gathered, root), parts[group.rank])

    job.run(body)


@pytest.mark.parametrize(
    ("call", "sides"),
    [
        (lambda g: g.gather_v(np.ones((1, 2 + g.rank))), ["float64[2]", "float64[3], dst=0"]),
        (lambda g: g.gather_v(np.ones(1), g.rank), ["dst=0", "dst=1"]),
        (lambda g: g.scatter_v([np.ones(1)] * 2, g.rank), ["scatter_v(src=0)", "scatter_v(src=1)"]),
        (lambda g: g.scan(np.ones(2), exclusive=g.rank), ["sum)", "sum, exclusive)"]),
    ],
)
def test_ranks_that_differ_get_a_mismatch(call, sides):
    def body(group):
        with raises(rw.MismatchError, *sides, ranks=[1]):
            call(group)

    Job(2).run(body)


def test_a_source_with_too_few_parts_fails_the_others():
    def body(group):
        with raises(rw.MismatchError if group.rank else ValueError, "got 1 parts for 2 ranks"):
            group.scatter_v([np.ones(1)])

    Job(2).run(body)


def test_split_by_host():
    job = Job(5, "shm+tcp")

    def body(group):
        host = rw.split_by_host()
        beside = [rank for rank in range(5) if job.host(rank) == job.host(group.rank)]
        assert host.all_gather_object(group.rank) == beside
        assert (host.rank, host.backend) == (group.local_rank, "shm")

    job.run(body)
