"""A rank whose call is refused, and that goes on, never pairs its next call with the wrong one."""

import threading

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, eventually, raises

READ_ONLY = np.broadcast_to(1.0, 4)

# What the other ranks call, what rank 1 calls, and a part of its reason.
CASES = [
    (lambda g: g.all_gather_object(1), lambda g: g.all_gather_object(threading.Lock()), "pickle"),
    (lambda g: g.all_reduce(np.ones(4)), lambda g: g.all_reduce({1.0}), "not set"),
    (lambda g: g.all_reduce(np.ones(4)), lambda g: g.all_reduce(READ_ONLY), "read-only"),
    (lambda g: g.all_reduce(np.ones(4)), lambda g: g.all_reduce(np.ones(4), "mean"), "mean"),
    (lambda g: g.all_reduce(np.ones(4)), lambda g: g.all_reduce(np.ones(4), "bor"), "bor"),
    (lambda g: g.all_reduce(1), lambda g: g.all_reduce(2**64), "64 bits"),
    (lambda g: g.broadcast(np.ones(4)), lambda g: g.broadcast(np.ones(4), 7), "src is 7"),
    (lambda g: g.all_gather_v(np.ones(4)), lambda g: g.all_gather_v(1.0), "one dimension"),
    (
        lambda g: g.all_gather(np.ones(4), async_op=True).wait(),
        lambda g: g.all_gather(np.ones(4), out=np.ones(5), async_op=True),
        "the output has 5",
    ),
    (lambda g: g.broadcast(np.ones(4)), lambda g: g.broadcast(np.ones(4), root=0), "'root'"),
    (lambda g: g.gather_object(1), lambda g: rw.gather_object(group=g), "'obj'"),
    (lambda g: rw.Mesh(dp=3, group=g), lambda g: rw.Mesh(dp=2, group=g), "dp=2"),
    (lambda g: g.split(0), lambda g: g.split("red"), "color"),
    (lambda g: g.new_group([0, 1]), lambda g: g.new_group([0, 0]), "twice"),
]
REFUSALS = (TypeError, ValueError)


@pytest.mark.parametrize("goes_on", [True, False], ids=["goes on", "stays away"])
def test_the_peers_hear_who_refused_and_why(backend, goes_on):
    def body(world):
        for usual, odd, reason in CASES:
            with world.split(0) as group:
                if group.rank == 1:
                    with pytest.raises(REFUSALS):
                        odd(group)
                    if not goes_on:
                        eventually(group._handle.failed)
                with raises(rw.MismatchError, "call #1", "rank 1 (", reason, ranks=[1]):
                    usual(group)

    Job(3, backend).run(body)


def test_a_rank_that_refuses_and_leaves(backend):
    def body(group):
        if group.rank == 1:
            with pytest.raises(TypeError):
                group.all_reduce("text")
            return
        with raises(rw.MismatchError, "not str", ranks=[1]):
            group.all_reduce(1.0)

    Job(3, backend).run(body)


def test_a_call_that_all_refuse_leaves_the_group_usable(backend):
    def body(group):
        for turn in range(len(CASES)):
            earlier = group.all_reduce(np.ones(50_000), async_op=True)
            with pytest.raises(REFUSALS):
                CASES[(turn + group.rank) % len(CASES)][1](group)
            assert group.all_gather_object(turn) == [turn] * 3
            assert earlier.wait()[0] == 3
        assert [call.state for call in group.history()[-3:]] == ["done", "failed", "done"]

    Job(3, backend).run(body)


@pytest.mark.parametrize(
    ("odd", "receive", "reason"),
    [
        (lambda g: g.send_object(threading.Lock(), 0, 5), lambda g: g.recv_object(1, 5), "pickle"),
        (lambda g: g.send([1], 0, 5), lambda g: g.recv(np.ones(1), rw.ANY_SOURCE, 5), "not list"),
        (
            lambda g: g.batch_p2p([("send", np.ones(1), 0, 5), ("recv", [1], 0)]),
            lambda g: g.recv(np.ones(1), 1, 5),
            "not list",
        ),
        (
            lambda g: g.isend(np.ones(1, object), 0, 5),
            lambda g: g.recv(np.ones(1), 1, 5),
            "pointers",
        ),
    ],
)
def test_a_refused_send_fails_its_receive(backend, odd, receive, reason):
    def body(group):
        if group.rank == 1:
            group.send_object("first", 0, 5)
            with pytest.raises(TypeError):
                odd(group)
            group.send_object("third", 0, 5)
            group.send_object("another tag", 0, 6)
        else:
            assert group.recv_object(1, 6) == "another tag"
            assert group.recv_object(1, 5) == "first"
        with raises(rw.MismatchError, "refused", reason, ranks=[1]):
            group.barrier() if group.rank == 1 else receive(group)

    Job(2, backend).run(body)


@pytest.mark.parametrize("first", [0, 1])
def test_a_message_that_both_ends_refuse_leaves_the_group_usable(first):
    def body(group):
        call = (group.send, group.recv)[group.rank]
        for turn in (first, 1 - first):
            if group.rank == turn:
                with pytest.raises(TypeError):
                    call([1.0], 1 - group.rank)
            # It makes the receiver take in what has been sent so far.
            call(np.ones(1), 1 - group.rank, 9)
            group.barrier()
        x = np.full(1, 7.0 - group.rank)
        call(x, 1 - group.rank)
        assert x[0] == 7

    Job(2).run(body)


@pytest.mark.parametrize("bad", [[1.0], READ_ONLY], ids=["a list", "read-only"])
def test_a_batch_that_all_refuse_leaves_the_group_usable(bad):
    def body(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        sent, got = np.full(4, float(group.rank)), np.empty(4)
        with pytest.raises(REFUSALS):
            group.batch_p2p([("send", sent, after), ("recv", bad, before)])
        for work in group.batch_p2p([("send", sent, after), ("recv", got, before)]):
            work.wait()
        assert got.tolist() == [before] * 4

    Job(3).run(body)


@pytest.mark.parametrize("source", [5, -1, "1"])
@pytest.mark.parametrize("in_batch", [False, True])
def test_a_send_beside_a_receive_from_no_rank_is_refused(source, in_batch):
    def body(group):
        x, out = np.ones(1), np.zeros(1)
        if group.rank == 0:
            with pytest.raises(REFUSALS):
                if in_batch:
                    group.batch_p2p([("recv", out, source), ("send", x, 1)])
                else:
                    group.sendrecv(x, 1, out, source)
            group.send(x, 1)
            group.send_object(None, 1, 9)
        else:
            group.recv_object(0, 9)
        with raises(rw.MismatchError, "refused", ranks=[0]):
            group.recv(out, 0) if group.rank == 1 else group.barrier()

    Job(2).run(body)


def test_none_is_no_group_on_a_rank_that_was_left_out():
    def body(world):
        assert rw.all_reduce(1, group=None) == 3
        pair = rw.new_group([0, 1])
        if pair is not None:
            assert rw.all_reduce(1, group=pair) == 2
        else:
            for call in (
                lambda: rw.all_reduce(np.ones(1), group=pair),
                lambda: rw.barrier(group=pair),
                lambda: rw.isend(1, 0, group=pair),
                lambda: rw.split(0, group=pair),
                lambda: rw.get_rank(pair),
                lambda: rw.get_world_size(pair),
                lambda: rw.shrink(group=pair),
                lambda: rw.Mesh(dp=3, group=pair),
                lambda: rw.Session.attach(pair),
            ):
                with raises(ValueError, "group is None", "leave the argument out"):
                    call()
        assert rw.all_reduce(np.ones(1))[0] == rw.get_world_size() == world.size

    Job(3).run(body)
