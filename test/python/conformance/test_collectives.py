"""Every collective against the reference, on every backend and rank count."""

import itertools

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, check_movers, check_reducers, started
from jobs import Job, raises
from reference import DTYPES, FLOATS, HALVES, OPERATORS, assert_same, inputs, operators_of, reduced

# In bytes: around each size at which some backend changes its scheme or starts another chunk.
EDGES = [
    0,
    1,
    7,
    *(
        edge + step
        for edge in (32, 96, 224, *(1 << n for n in range(9, 21)))
        for step in (-1, 0, 1)
    ),
]


@pytest.mark.parametrize("make", [blocking, started])
def test_every_dtype_and_operator(job, make):
    def body(group):
        roots = itertools.cycle(range(group.size))
        for dtype, shape in itertools.product(DTYPES, [(5,), (67, 73)]):
            check_movers(group, shape, dtype, next(roots), make)
            for op in operators_of(dtype):
                check_reducers(group, shape, dtype, op, next(roots), make)

    job.run(body)


def test_lengths_across_chunk_edges(job):
    def body(group):
        for index, length in enumerate(EDGES):
            root = index % group.size
            check_movers(group, length, np.uint8, root)
            check_reducers(group, length, np.uint8, "sum", root)
        check_reducers(group, (3 << 18) + 5, np.float32, "avg", 0)
        check_reducers(group, (1 << 17) + 3, np.complex128, "prod", 0)

    job.run(body)


@pytest.mark.parametrize("hosts", ["abc", "abbbb", "bbabbcc", "aabb"])
def test_large_calls_on_hosts_of_any_sizes(hosts):
    class Uneven(Job):
        def host(self, rank):
            return hosts[rank]

    def body(group):
        for root, length in enumerate([5_000, 100_003, 700_001]):
            check_movers(group, length, np.uint8, root)
            check_reducers(group, length, HALVES[root % 2], "avg", root)
        check_reducers(group, 300_001, np.int64, "sum", group.size - 1)

    Uneven(len(hosts), "shm+tcp").run(body)


def test_outputs_too_large_for_a_cache(job):
    def body(group):
        rank, size = group.rank, group.size
        part = (17 << 20) // 4 // size + 1
        xs = inputs(size, (size, part))
        out = np.empty(size * part + 1, np.float32)[1:].reshape(size, part)  # Off a cache line.
        assert_same(group.all_reduce(xs[rank], out=out), reduced(xs))
        assert_same(group.broadcast(xs[rank], size - 1, out=out), xs[-1])
        assert_same(group.all_gather(xs[0][rank], out=out), xs[0])
        assert_same(group.all_to_all(xs[rank], out=out), np.stack([x[rank] for x in xs]))
        assert_same(group.reduce_scatter(xs[rank], out=out[:1]), reduced(xs)[rank : rank + 1])
        sent = group.isend(xs[rank], (rank + 1) % size)
        group.recv(out, (rank - 1) % size)
        sent.wait()
        assert_same(out, xs[rank - 1])

    job.run(body)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)], ids=str)
def test_empty_and_0d_arrays(job, shape):
    def body(group):
        check_movers(group, shape, np.float64, group.size - 1)
        check_reducers(group, shape, np.float64, "max", group.size - 1)

    job.run(body)


def test_rows_are_divided_in_blocks(job):
    def body(group):
        xs = inputs(group.size, (3 * group.size, 2))
        mine = slice(3 * group.rank, 3 * group.rank + 3)
        assert_same(group.scatter(xs[group.rank], 0), xs[0][mine])
        assert_same(group.reduce_scatter(xs[group.rank]), reduced(xs)[mine])
        assert_same(group.all_to_all(xs[group.rank]), np.concatenate([x[mine] for x in xs]))

    job.run(body)


def test_results_go_to_out(job):
    def body(group):
        rank, size = group.rank, group.size
        xs = inputs(size, (size, 50))
        cases = [
            (group.broadcast, xs[0]),
            (group.all_gather, np.stack(xs)),
            (group.scatter, xs[0][rank]),
            (group.reduce_scatter, reduced(xs)[rank]),
            (group.all_to_all, np.stack([x[rank] for x in xs])),
            (group.reduce, reduced(xs) if rank == 0 else None),
            (group.gather, np.stack(xs) if rank == 0 else None),
        ]
        for call, expected in cases:
            x = xs[rank].copy()
            out = np.full(7 if expected is None else expected.size, 99, np.float32)
            assert call(x, out=out) is (None if expected is None else out)
            assert_same(out, np.full(7, 99, np.float32) if expected is None else expected.ravel())
            assert_same(x, xs[rank])

    job.run(body)


def test_any_fixed_size_dtype_moves(job):
    record = np.dtype(
        [("id", ">i2"), ("name", "S3"), ("inner", [("at", "M8[s]")], (2,))], align=True
    )

    def body(group):
        for dtype in map(np.dtype, [record, "U5", "m8[ms]", "V7", np.longdouble]):
            raw = inputs(group.size, 4 * dtype.itemsize, np.uint8)
            everyone = group.all_gather(raw[group.rank].view(dtype))
            assert (everyone.dtype, everyone.shape) == (dtype, (group.size, 4))
            assert_same(everyone.view(np.uint8), np.stack(raw))
            part = group.scatter(everyone if group.rank == 0 else None)
            assert part.dtype == dtype
            assert_same(part.view(np.uint8), raw[group.rank])

    job.run(body)


def test_operators_that_do_not_apply_are_refused(job):
    def body(group):
        for dtype in [*DTYPES, np.dtype("M8[s]")]:
            for op in set(OPERATORS) - set(operators_of(dtype) if dtype in DTYPES else []):
                with raises(TypeError, op, "does not apply"):
                    group.all_reduce(np.zeros(2, dtype), op)
        assert group.all_reduce(1, " SUM ") == group.size

    job.run(body)


def test_nan_wins_in_min_and_max(job):
    def body(group):
        for dtype, op in itertools.product(FLOATS, ["min", "max"]):
            x = np.ones(200, dtype)
            x[group.rank] = np.nan
            found = np.isnan(group.all_reduce(x, op).astype(np.float32))
            assert found.nonzero()[0].tolist() == list(range(group.size))

    job.run(body)


def test_16_bit_floats_are_rounded_only_once(job):
    def body(group):
        rank, size = group.rank, group.size
        for dtype, length in itertools.product(HALVES, [1, 100_003]):
            # Exact in float32 in any order, but not in 16 bits, where float16's sums also overflow.
            xs = np.random.default_rng(length).integers(1, 60_000, (size, size, length))
            xs = list(xs.astype(dtype))
            mean = reduced(xs, "avg")
            assert np.isfinite(mean.astype(np.float32)).all()
            assert_same(group.all_reduce(xs[rank].copy(), "avg"), mean)
            assert_same(group.reduce_scatter(xs[rank], "avg"), mean[rank])

    job.run(body)


def test_inexact_sums_have_the_same_bits_everywhere_and_every_time(job):
    def body(group):
        results = []
        for dtype, length in itertools.product(FLOATS, [3, 700, 70_001]):
            xs = list(np.random.default_rng(length).normal(size=(group.size, length)).astype(dtype))
            total = group.all_reduce(xs[group.rank].copy())
            if "+" not in group.backend:  # In rank order.
                assert_same(total, reduced(xs))
            error = total.astype(float) - np.sum(np.array(xs, float), axis=0)
            assert np.abs(error).max() < (0.2 if dtype.itemsize == 2 else 1e-5)
            results.append(total.tobytes())
        return results

    first, *others = [*job.run(body), *job.run(body)]
    assert all(other == first for other in others)


@pytest.mark.parametrize("make", [blocking, started])
@pytest.mark.parametrize("row", [(), (2, 3), (0,), (9001,)], ids=str)
def test_uneven_calls(job, make, row):
    def part(sender, receiver):
        return inputs(1, ((5 * sender + 7 * receiver) % 4 * 11, *row), seed=9 * sender + receiver)[
            0
        ]

    def body(group):
        ranks = range(group.size)
        gathered = make(group.all_gather_v, part(group.rank, 0))
        received = make(group.all_to_all_v, [part(group.rank, receiver) for receiver in ranks])
        for sender, first, second in zip(ranks, gathered, received, strict=True):
            assert_same(first, part(sender, 0))
            assert_same(second, part(sender, group.rank))

    job.run(body)


@pytest.mark.parametrize("make", [blocking, started])
def test_objects(job, make):
    def body(group):
        everyone = [
            {"rank": r, "text": "é" * (r * 200_000)} if r else None for r in range(group.size)
        ]
        mine = everyone[group.rank]
        assert make(group.all_gather_object, mine) == everyone
        for root in range(group.size):
            is_root = group.rank == root
            assert make(group.broadcast_object, mine, root) == everyone[root]
            assert make(group.gather_object, mine, root) == (everyone if is_root else None)
            assert make(group.scatter_object, everyone if is_root else None, root) == mine

    job.run(body)


def test_barrier_holds_every_rank(job, tmp_path):
    def body(group):
        for turn in range(20):
            (tmp_path / f"{turn}.{group.rank}").touch()
            assert (blocking, started)[turn % 2](rw.barrier) is None
            assert len(list(tmp_path.glob(f"{turn}.*"))) == group.size

    job.run(body)


@pytest.mark.parametrize("length", [6, 150_001])
def test_input_and_output_may_overlap(job, length):
    def body(group):
        rank, size = group.rank, group.size
        xs = inputs(size, size * length)
        mine = slice(rank * length, (rank + 1) * length)
        for shift in (-3, 0, 2):
            memory = np.zeros(size * length + 6, np.float32)
            x, out = memory[3:-3], memory[3 + shift :][: size * length]
            x[:] = xs[rank]
            assert_same(group.all_reduce(x, out=out), reduced(xs))
            x[:] = xs[rank]
            assert_same(group.all_to_all(x, out=out), np.concatenate([each[mine] for each in xs]))
            for place in (mine, slice(length)):
                x[:] = xs[rank]
                assert_same(group.reduce_scatter(x, out=out[place]), reduced(xs)[mine])
                x[place] = xs[rank][:length]
                expected = np.concatenate([each[:length] for each in xs])
                assert_same(group.all_gather(x[place], out=out), expected)

    job.run(body)
