"""Plain arrays skip the Python methods, and short messages skip the queues. Neither shows."""

import inspect
import pickle

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, raises

NAMES = [
    "barrier",
    "broadcast",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "send",
    "recv",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_shortcut_looks_like_its_method(name):
    method = getattr(rw.Group, name)
    assert (method.__name__, inspect.isroutine(method)) == (name, True)
    assert inspect.getdoc(method) == inspect.getdoc(getattr(rw, name)) is not None
    assert next(iter(inspect.signature(method).parameters)) == "self"
    assert pickle.loads(pickle.dumps(method)) is method


def test_every_way_to_pass_the_arguments():
    def body(group):
        def mine():
            return np.array([1.0, 10.0]) + group.rank

        out = np.empty(2)
        built = "".join(["o", "p"])  # Not the interned "op".
        assert group.all_reduce(mine(), "max").tolist() == [2, 11]
        assert group.all_reduce(op="min", x=mine()).tolist() == [1, 10]
        assert group.all_reduce(mine(), **{built: "prod"}).tolist() == [2, 110]
        assert group.all_reduce(mine(), out=None, async_op=0).tolist() == [3, 21]
        assert rw.Group.all_reduce(group, mine(), out=out) is out
        assert group.broadcast(mine(), src=1).tolist() == [2, 11]
        assert group.broadcast(mine(), out=out).tolist() == [1, 10]
        assert group.all_to_all(mine(), out=out).tolist() == [[1, 2], [10, 11]][group.rank]
        assert group.reduce_scatter(mine(), "max", out=out[:1]) == [2, 11][group.rank]
        assert group.all_gather(mine()).shape == (2, 2)
        assert group.barrier() is None
        assert group.send(mine(), tag=4, dst=1 - group.rank) is None
        assert group.recv(out, tag=4) == 1 - group.rank

        for wrong, message in [
            (lambda: group.all_reduce(), "missing 1 required"),
            (lambda: group.send(out), "missing 1 required"),
            (lambda: group.all_reduce(out, "sum", out), "positional arguments"),
            (lambda: group.all_reduce(out, x=out), "multiple values"),
            (lambda: group.all_reduce(out, tag=1), "unexpected keyword"),
            (lambda: group.barrier(True), "positional argument"),
            (lambda: rw.Group.barrier(), "missing 1 required"),
        ]:
            with raises(TypeError, message):
                wrong()

    Job(2).run(body)


def test_a_subclass_overrides_and_calls_up():
    class Counting(rw.Group):
        calls = 0

        def all_reduce(self, x, *args, **options):
            self.calls += 1
            return super().all_reduce(x, *args, **options)

    with Counting(rank=0, world_size=1) as group:
        assert rw.all_reduce(np.ones(2), group=group).tolist() == [1, 1]
        assert group.calls == 1


def test_a_blocking_message_overtakes_nothing():
    def body(group):
        numbers = np.arange(300.0).reshape(-1, 1)
        if group.rank == 0:
            started = [group.isend(row, 1) for row in numbers[:200]]  # More than the ring holds.
            group.barrier()
            for row in numbers[200:]:
                group.send(row, 1)
            group.send(np.array([-1.0]), 1, tag=7)
            group.send(np.array([-2.0]), 1, tag=8)
            group.send(np.array([-3.0]), 1, tag=7)
            return [work.wait() for work in started]
        group.barrier()
        got = np.empty((303, 1))
        for first in range(0, 300, 3):
            started = group.irecv(got[first], 0)
            group.recv(got[first + 1], 0)
            group.recv(got[first + 2], 0)
            started.wait()
        for row, tag in zip(got[300:], (8, 7, 7), strict=True):
            group.recv(row, 0, tag)
        assert got.ravel().tolist() == [*range(300), -2, -1, -3]
        assert group.history()[-1].call == "recv(float64[1], src=0, tag=7)"

    Job(2).run(body)
