"""Point-to-point calls."""

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, eventually, raises
from reference import assert_same, inputs

LENGTHS = [0, 1, 80, 81, 8191, 8192, 8193, 65_536, 65_537, 1_000_003]


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


def test_ring_at_every_length(job):
    def body(group):
        after, before = neighbours(group)
        for length in LENGTHS:
            xs = inputs(group.size, length, np.uint8)
            x = np.empty(length, np.uint8)
            receiving = group.irecv(x, before)
            assert group.send(xs[group.rank], after) is None
            assert receiving.wait() == before
            assert_same(x, xs[before])

    job.run(body)


def test_order_holds_per_tag_and_tags_overtake(job):
    def body(group):
        after, before = neighbours(group)
        plan = [
            (tag, 3 if turn % 3 else 20_000, turn) for turn in range(40) for tag in (-1, 7, 2**62)
        ]
        sends = [group.isend(np.full(length, turn), after, tag) for tag, length, turn in plan]
        for tag, length, turn in sorted(plan, key=lambda entry: -entry[0]):
            x = np.empty(length, int)
            group.recv(x, before, tag)
            assert (x == turn).all()
        assert [work.wait() for work in sends] == [None] * len(plan)

    job.run(body)


@pytest.mark.parametrize("length", [2, 50_000])
def test_any_source(job, length):
    def body(group):
        sends = [group.isend(np.full(length, 10 * group.rank + turn), 0) for turn in range(3)]
        if group.rank == 0:
            seen = {rank: [] for rank in range(group.size)}
            for _ in range(3 * group.size):
                x = np.empty(length, int)
                seen[group.recv(x)].append(int(x[-1]))
            assert seen == {rank: [10 * rank + turn for turn in range(3)] for rank in seen}
        for work in sends:
            work.wait()

    job.run(body)


def test_batch_between_all_pairs(job):
    def body(group):
        ranks = range(group.size)
        got = np.empty((group.size, 30_000), int)
        ops = [rw.P2POp(rw.isend, np.full(30_000, 10 * group.rank + r), r, 5) for r in ranks]
        ops += [("recv", got[r], r, 5) for r in ranks]
        with raises(ValueError, "dst is 99"):
            group.batch_p2p([("recv", np.zeros(1), 0, 5), ("send", np.zeros(1), 99)])
        assert [work.wait() for work in rw.batch_p2p(ops)] == [None] * group.size + list(ranks)
        assert [set(row) for row in got] == [{10 * r + group.rank} for r in ranks]

    job.run(body)


def test_objects(job):
    def body(group):
        after, before = neighbours(group)
        group.send_object({"from": group.rank}, after, tag=1)
        assert group.recv_object(tag=1) == {"from": before}
        if group.size > 1 and group.rank == 0:
            group.send_object("x" * 300_000, 1)
        elif group.rank == 1:
            assert group.recv_object(0) == "x" * 300_000

    job.run(body)


def test_crossing_floods_of_short_sends(backend):
    def body(group):
        other, x = 1 - group.rank, np.empty(100, int)
        for turn in range(2000):
            group.send(np.full(100, turn), other)
        for turn in range(2000):
            group.recv(x, other)
            assert x[0] == turn

    Job(2, backend).run(body)


def test_transfers_progress_without_their_callers(backend):
    """Each side in turn makes no call until the other's blocking one has returned."""
    returned = [context.Event(), context.Event()]

    def body(group):
        xs = inputs(2, 3_000_000)
        x = np.empty_like(xs[0])
        if group.rank == 0:
            work = group.isend(xs[0], 1)
            assert returned[0].wait(60)
            work.wait()
            work = group.irecv(x, 1)
            assert returned[1].wait(60)
            eventually(work.done)
        else:
            group.recv(x, 0)
            returned[0].set()
            group.send(xs[1], 0)
            returned[1].set()
        assert_same(x, xs[1 - group.rank])

    Job(2, backend).run(body)


def test_a_wait_that_times_out_leaves_the_work_running(backend):
    def body(group):
        x = np.zeros(3)
        if group.rank == 0:
            works = [group.irecv(x, 1), group.all_reduce(1, async_op=True)]
            for work in works:
                with raises(rw.TimeoutError, "still running"):
                    work.wait(timeout=0.02)
                assert not work.done()
            group.send_object("go", 1)
            eventually(works[0].done)
            assert [work.wait(0.0 if work.done() else None) for work in works] == [1, 2]
            assert x.tolist() == [1, 1, 1]
        else:
            group.recv_object(0)
            group.send(np.ones(3), 0)
            assert group.all_reduce(1) == 2

    Job(2, backend).run(body)
