"""scan, against NumPy."""

import numpy as np
import pytest

from checks import blocking, started
from jobs import Job, raises
from reference import DTYPES, assert_same, inputs, operators_of, reduced


@pytest.mark.parametrize("make", [blocking, started])
def test_scan_at_every_length(job, make):
    def body(group):
        for length in (0, 1, 7, 2000, 8193, 262_145, 700_001):
            xs = inputs(group.size, length)
            mine = xs[group.rank].copy()
            assert make(group.scan, mine) is mine
            assert_same(mine, reduced(xs[: group.rank + 1]))
            before = make(group.scan, xs[group.rank], exclusive=True, out=mine)
            assert_same(before, reduced([np.zeros_like(mine), *xs[: group.rank]]))

    job.run(body)


@pytest.mark.parametrize("length", [5, 20_000])
def test_every_dtype_and_operator_combines_in_rank_order(length):
    def body(group):
        for dtype in DTYPES:
            xs = inputs(group.size, length, dtype)
            if dtype.kind in "fV":  # These sums are not exact, so their order shows.
                xs = [(x / np.array(3, dtype)).astype(dtype) for x in xs]
            for op in operators_of(dtype):
                assert_same(
                    group.scan(xs[group.rank].copy(), op), reduced(xs[: group.rank + 1], op)
                )
                if op == "avg":
                    continue
                before = group.scan(xs[group.rank].copy(), op, exclusive=True)
                if group.rank > 0:
                    assert_same(before, reduced(xs[: group.rank], op))
                else:
                    assert all(np.array_equal(reduced([before, x], op), x) for x in xs), (dtype, op)

    Job(5).run(body)


def test_the_first_rank_of_an_exclusive_scan_gets_the_identity():
    def body(group):
        def first(dtype, op):
            return group.scan(np.ones(1, dtype), op, exclusive=True)[0]

        assert [first("f4", op) for op in ("sum", "prod", "min", "max")] == [0, 1, np.inf, -np.inf]
        assert [first("i2", op) for op in ("min", "max", "band")] == [32767, -32768, -1]
        assert [first("u1", op) for op in ("min", "max", "band")] == [255, 0, 255]
        with raises(ValueError, "no average"):
            first("f4", "avg")

    Job(1).run(body)


def test_numbers_views_and_overlapping_buffers():
    def body(group):
        rank = group.rank
        assert group.scan(2**62) == 2**62 * (rank + 1)
        assert group.scan(True, exclusive=True) == rank
        assert group.scan(2**40, "prod", exclusive=True) == 2 ** (40 * rank)
        assert group.scan(float(rank), "avg") == rank / 2
        matrix = np.ones((3, 3))
        group.scan(matrix[:, 1])
        assert matrix.tolist() == [[1, rank + 1, 1]] * 3
        shifted = np.arange(500_001.0)
        group.scan(shifted[:-1], out=shifted[1:])
        assert_same(shifted[1:], np.arange(500_000.0) * (rank + 1))

    Job(3).run(body)
