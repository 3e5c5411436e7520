"""sendrecv, probe, recv_v and wait_any."""

import time

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, die, eventually, raises
from reference import assert_same, inputs


def test_sendrecv_round_a_ring(job):
    def body(group):
        after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
        for length in (0, 1, 2048, 16_385, 40_000, 600_001):
            xs = inputs(group.size, length)
            out = np.empty(length, np.float32)
            assert group.sendrecv(xs[group.rank], after, out, before) == before
            assert_same(out, xs[before])
            assert group.sendrecv(out, before, out, rw.ANY_SOURCE, tag=length + 1) == after
            assert_same(out, xs[group.rank])
            wide = np.repeat(xs[group.rank], 2)
            group.sendrecv(wide[:length], after, wide[::2], before, tag=-1)
            assert_same(wide[::2], np.repeat(xs[before], 2)[:length])

    job.run(body)


def test_a_halo_exchange_skips_the_edges():
    def body(group):
        left, right = rw.Mesh(x=-1).neighbours("x")
        low, high, mine = np.zeros(2), np.zeros(2), np.full(2, group.rank + 1.0)
        senders = rw.sendrecv(mine, right, low, left), rw.sendrecv(mine, left, high, right)
        assert senders == (left, right)
        assert rw.sendrecv(None, None, None, None) is None
        return low[0], high[0]

    assert Job(3).run(body) == [(0, 2), (1, 3), (2, 0)]


def test_none_is_no_source():
    def body(group):
        x = np.zeros(1)
        for call in [
            lambda: group.recv(x, None),
            lambda: rw.irecv(x, src=None),
            lambda: group.recv_object(None),
            lambda: group.recv_v(float, None),
            lambda: group.probe(None),
            lambda: group.batch_p2p([("recv", x, None)]),
        ]:
            with raises(ValueError, "rankwise.ANY_SOURCE", "sendrecv"):
                call()
        with raises(TypeError, "sendrecv"):
            group.send(x, None)
        group.send(x, 0)
        assert group.recv(x, rw.ANY_SOURCE) == 0

    Job(1).run(body)


@pytest.mark.parametrize("length", [3, 100_000])
def test_sendrecv_ends_both_sides_when_the_peer_differs_or_dies(length):
    def differs(group):
        with raises(rw.MismatchError, f"float64[{length + 1}]"):
            group.sendrecv(np.ones(length), 1 - group.rank, np.ones(length + 1), 1 - group.rank)

    def dies(group):
        group.barrier()
        if group.rank == 1:
            die()
        with raises(rw.PeerLostError, ranks=[1]):
            group.sendrecv(np.ones(length), 1, np.ones(length), 1)

    def refuses(group):
        with raises(rw.MismatchError if group.rank else TypeError, "not str"):
            group.sendrecv(
                np.ones(length),
                1 - group.rank,
                np.ones(length) if group.rank else "x",
                1 - group.rank,
            )
        eventually(group._handle.failed)  # Otherwise the other might only see this rank leave.

    Job(2).run(differs)
    Job(2).run(dies, killed=[1])
    Job(2).run(refuses)


def test_probe_and_a_receive_of_unknown_size(job):
    def body(group):
        lengths = [0, 5, 100_000]
        sends = [group.isend(np.full(n + group.rank, n, np.int32), 0, 4) for n in lengths]
        sends.append(group.isend_object("last", 0, 4))
        seen = {rank: [] for rank in range(group.size)}
        for turn in range(4 * group.size if group.rank == 0 else 0):
            if turn % 2:
                eventually(lambda: group.probe(tag=4, wait=False))
            message = group.probe(tag=4)
            assert group.probe(message.source, 4, wait=False) == message
            if message.is_object:
                assert group.irecv_object(tag=4).wait() == "last"
                continue
            x = group.recv_v(message.dtype, tag=4)
            assert_same(x, np.full(message.size, message.size - message.source, np.int32))
            seen[message.source].append(message.size - message.source)
        for send in sends:
            send.wait()
        assert group.probe(tag=4, wait=False) is None
        assert group.rank > 0 or list(seen.values()) == [lengths] * group.size

    job.run(body)


def test_a_probe_passes_over_messages_that_a_receive_has_taken():
    def body(group):
        if group.rank == 1:
            group.barrier()
            return [group.send(np.ones(length), 0) for length in (1, 2)]
        first = group.irecv(np.empty(1), 1)
        group.barrier()
        assert (group.probe(1).size, first.wait()) == (2, 1)
        with raises(rw.MismatchError, "send(float64[2]", "recv_v(float32, src=1, tag=0)"):
            group.recv_v(np.float32, 1)

    Job(2).run(body)


def test_a_probe_names_the_rank_that_it_waits_for():
    done = context.Event()

    def silent(group):
        if group.rank == 1:
            return done.wait()
        group.timeout = 0.2
        with raises(rw.TimeoutError, "probe(src=1, tag=3)", ranks=[1]):
            group.probe(1, 3)
        done.set()

    def leaves(group):
        if group.rank == 0:
            with raises(rw.PeerLostError, ranks=[1]):
                group.probe(1)

    Job(2).run(silent)
    Job(2).run(leaves)


def test_wait_any_returns_whichever_finishes(backend):
    def body(group):
        other = group.split(0)
        calls = {
            "message": lambda: group.irecv(np.empty(1), 1, 0),
            "long message": lambda: group.irecv(np.empty(100_000), 1, 1),
            "other group": lambda: other.irecv(np.empty(1), 1),
            "collective": lambda: group.barrier(async_op=True),
            "other collective": lambda: other.barrier(async_op=True),
        }
        answers = {
            "long message": lambda: group.send(np.ones(100_000), 0, 1),
            "collective": group.barrier,
            "other group": lambda: other.send(np.ones(1), 0),
            "message": lambda: group.send(np.ones(1), 0, 0),
            "other collective": other.barrier,
        }
        if group.rank == 1:
            for answer in answers.values():
                group.recv_object(0, 9)
                time.sleep(0.01)
                answer()
            return
        names, works = list(calls), [call() for call in calls.values()]
        for expected in answers:
            with raises(rw.TimeoutError, f"none of the {len(works)} calls"):
                rw.wait_any(works, timeout=0.01)
            group.send_object(None, 1, 9)
            index = rw.wait_any(works)
            assert names.pop(index) == expected and works.pop(index).done()
        with raises(ValueError, "at least one"):
            rw.wait_any(works)

    Job(2, backend).run(body)


def test_wait_any_ends_when_a_rank_dies():
    def body(group):
        works = [group.irecv(np.empty(1), 1, tag) for tag in (0, 1)] if group.rank == 0 else []
        group.barrier()
        if group.rank == 1:
            group.recv_object(0, 5)
            die()
        group.send_object(None, 1, 5)
        with raises(rw.PeerLostError, ranks=[1]):
            works[rw.wait_any(works)].wait()

    Job(2).run(body, killed=[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda g, x: g.all_gather(x),
        lambda g, x: g.recv(x, 1) if g.rank == 0 else (g.send(x, 0), g.barrier()),
    ],
)
def test_errors_name_the_dtypes_of_both_sides(call):
    dtypes = [np.dtype([("id", "i4"), ("score", "f4")]), np.dtype("U2")]

    def body(group):
        with raises(rw.MismatchError, "[('id', '<i4'), ('score', '<f4')][3]", "<U2[3]"):
            call(group, np.zeros(3, dtypes[group.rank]))

    Job(2).run(body)
