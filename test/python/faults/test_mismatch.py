"""Ranks that disagree get an error that shows both sides, and no output is touched."""

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, die, raises

SIZE = 3


def fresh(*shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


# Each takes a count, and returns the call and the arrays that it could write to.
CALLS = {
    "all_reduce": lambda n: (lambda g, x: g.all_reduce(x), fresh(n)),
    "broadcast": lambda n: (lambda g, x: g.broadcast(x + 1, 0, out=x), fresh(n)),
    "reduce": lambda n: (lambda g, x: g.reduce(x, 0), fresh(n)),
    "all_gather": lambda n: (lambda g, x: g.all_gather(x[0] + 1, out=x), fresh(SIZE, n)),
    "gather": lambda n: (lambda g, x: g.gather(x[0] + 1, 0, out=x), fresh(SIZE, n)),
    "scatter": lambda n: (lambda g, x: g.scatter(x + 1, 0, out=x[0]), fresh(SIZE, n)),
    "reduce_scatter": lambda n: (lambda g, x: g.reduce_scatter(x, out=x[0]), fresh(SIZE, n)),
    "all_to_all": lambda n: (lambda g, x: g.all_to_all(x + 1, out=x), fresh(SIZE, n)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("usual", "odd", "who"), [(4, 5, 1), (300_000, 0, 2), (1, 300_000, 0)])
def test_counts(backend, name, usual, odd, who):
    def body(group):
        call, x = CALLS[name](odd if group.rank == who else usual)
        group.barrier()
        sides = [f"{name}(float32[{usual}]", f"{name}(float32[{odd}]"]
        with raises(rw.MismatchError, "call #2", *sides, f"rank {who} (", "pid", ranks=[who]):
            call(group, x)
        assert (x == 7).all()
        with raises(rw.MismatchError, "call #2", ranks=[who]):
            group.barrier()

    Job(SIZE, backend).run(body)


@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        (lambda: rw.all_reduce(fresh(4)), lambda: rw.all_reduce(fresh(4, dtype="i4")), "int32[4]"),
        (lambda: rw.all_reduce(fresh(4)), lambda: rw.all_reduce(fresh(4), "max"), "max"),
        (lambda: rw.broadcast(fresh(4), 0), lambda: rw.broadcast(fresh(4), 1), "src=1"),
        (lambda: rw.gather(fresh(4), 0), lambda: rw.gather(fresh(4), 2), "dst=2"),
        (lambda: rw.all_reduce(fresh(4)), lambda: rw.broadcast(fresh(4)), "broadcast"),
        (lambda: rw.all_reduce(fresh(99_999)), rw.barrier, "barrier()"),
        (rw.barrier, lambda: rw.all_gather_object(1), "all_gather_object"),
        (rw.barrier, lambda: rw.split(0), "split"),
        (lambda: rw.new_group([0, 1]), lambda: rw.new_group([1, 0]), "new_group"),
        (lambda: rw.all_gather_v(fresh(2, 3)), lambda: rw.all_gather_v(fresh(3, 2)), "rows of"),
        (lambda: rw.all_gather_v(fresh(2, 1)), lambda: rw.all_gather_v(fresh(2, 0)), "rows of"),
        (
            lambda: rw.all_gather(np.zeros(2, "M8[s]")),
            lambda: rw.all_gather(np.zeros(2, "M8[ms]")),
            "datetime64[ms]",
        ),
        (rw.barrier, lambda: rw.all_reduce(1, async_op=True).wait(), "int64[1]"),
    ],
)
def test_dtype_operator_root_and_kind(backend, usual, odd, shown):
    def body(group):
        with raises(rw.MismatchError, shown, ranks=[1]):
            (odd if group.rank == 1 else usual)()

    Job(SIZE, backend).run(body)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("call", ["collective", "message"])
def test_a_rank_that_dies_of_a_mismatch_is_not_reported_as_lost(backend, call, victim):
    def body(group):
        with raises(rw.MismatchError):
            try:
                if call == "collective":
                    group.all_reduce(fresh(1 + (group.rank == 2)))
                elif group.rank == victim:
                    group.recv(fresh(2), 2)
                elif group.rank == 2:
                    group.send(fresh(1), victim)
                group.barrier()
            finally:
                if group.rank == victim:
                    die()

    for _ in range(5 if backend == "shm" else 1):
        Job(SIZE, backend).run(body, killed=[victim])


def test_a_tie_blames_those_unlike_rank_0(backend):
    def body(group):
        with raises(rw.MismatchError, ranks=[1, 2]):
            group.all_reduce(fresh(1 + (group.rank in (1, 2))))

    Job(4, backend).run(body)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (fresh(4), fresh(5)),
        (fresh(5), fresh(4)),
        (fresh(100_000), fresh(4)),
        (fresh(4), fresh(100_000)),
        (fresh(4), fresh(4, dtype=np.int32)),
    ],
    ids=["shorter", "longer", "long", "short", "dtype"],
)
def test_message_and_receive(backend, sent, expected):
    def body(group):
        sides = [f"send(float32[{sent.size}]", f"recv({expected.dtype}[{expected.size}]"]
        with raises(rw.MismatchError, *sides, ranks=[1]):
            if group.rank == 0:
                group.send(sent + 1, 1)
                group.barrier()  # A sender that has returned learns here.
            else:
                group.recv(expected, 0)
        assert (expected == 7).all()

    Job(2, backend).run(body)


def test_an_object_is_no_array(backend):
    def body(group):
        with raises(rw.MismatchError, "send_object", "recv(uint8"):
            if group.rank == 0:
                group.send_object(None, 1)
                group.barrier()
            else:
                group.recv(np.zeros(4, np.uint8), 0)

    Job(2, backend).run(body)
