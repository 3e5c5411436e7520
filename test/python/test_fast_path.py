"""Plain arrays skip the Python methods and short messages skip the queues, with equal results."""

import inspect
import pickle
import typing
from unittest import mock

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
def test_a_native_method_looks_like_a_python_one(name):
    method = getattr(rw.Group, name)
    assert (method.__name__, inspect.isroutine(method)) == (name, True)
    assert inspect.getdoc(method) == inspect.getdoc(getattr(rw, name)) is not None
    assert next(iter(inspect.signature(method).parameters)) == "self"
    for each in (method, getattr(rw, name)):
        assert pickle.loads(pickle.dumps(each)) is each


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


def test_a_function_follows_the_default_group():
    def total(**options):
        return rw.all_reduce(np.ones(1), **options).item()

    def body(rank):
        with rw.init_process_group(), rw.Group(world_size=1) as alone:
            assert (total(), total(group=None), total(group=alone)) == (2, 2, 1)
            with raises(TypeError, "group must be a rankwise.Group"):
                total(group="world")
        with raises(rw.Error, "init_process_group"):
            total()
        with raises(rw.Error, "closed"):
            total(group=alone)
        with rw.init_process_group(rank=0, world_size=1):
            assert total() == 1
            with rw.Session.threads(3) as session:
                assert session.submit_sync(total) == [3, 3, 3]

    Job(2).spawn(body)


def test_a_function_passes_its_other_arguments_on():
    with rw.init_process_group() as default, rw.Group(world_size=1) as other:
        out, built = np.empty(1), "".join(["gro", "up"])
        assert rw.all_reduce(np.ones(1), op="max", **{built: other}, out=out) is out
        assert (len(default.history()), len(other.history())) == (0, 1)
        with raises(TypeError, "positional arguments"):
            rw.reduce(*range(20), group=other)
        assert typing.get_type_hints(rw.isend)["return"] is rw.Work


def test_an_array_that_is_not_plain_gets_the_usual_treatment():
    def body(group):
        strided = np.ones((2, 4))[:, ::2]
        assert group.all_reduce(strided) is strided
        assert strided.base.tolist() == [[2, 1, 2, 1]] * 2
        for dtype in ("f4", "i4", ">f4", "f8", "u1", "f4"):
            assert group.all_reduce(np.full(3, 5, dtype)).tolist() == [10] * 3
        frozen = np.ones(2)
        frozen.flags.writeable = False
        assert group.all_reduce(frozen, out=np.empty(2)).tolist() == [2, 2]
        with raises(ValueError, "read-only"):
            group.all_reduce(np.ones(2), out=frozen)
        assert frozen.tolist() == [1, 1]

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


@pytest.mark.parametrize("name", NAMES)
def test_a_function_calls_a_patched_method(name):
    arguments = {"barrier": (), "send": (np.ones(1), 0)}.get(name, (np.ones(1),))
    options = {"out": np.ones(1)} if name in ("all_gather", "reduce_scatter", "all_to_all") else {}
    with rw.Group(rank=0, world_size=1, timeout=5) as group:
        for owner in (rw.Group, group):
            with mock.patch.object(owner, name) as patched:
                getattr(rw, name)(*arguments, **options, group=group)
            patched.assert_called_once()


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
