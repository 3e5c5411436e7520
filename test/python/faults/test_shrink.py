"""The survivors of a loss make a new group."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, Launched, context, die, freeze, raises
from membership import lose, work_out


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_any_rank_may_be_lost(backend, victim):
    def body(world):
        lose(world, victim)
        with world.shrink() as rest:
            with raises(rw.PeerLostError, ranks=[victim]):
                world.barrier()
            world.close()
            return work_out(rest)

    results = Launched(4, backend).run(body, killed=[victim])
    del results[victim]
    assert results == [("world/shrunk1", [rank for rank in range(4) if rank != victim])] * 3


def test_the_default_group_shrinks_down_to_one_rank(backend):
    def body(rank):
        group = rw.init_process_group()
        for lost in range(3):
            lose(group, 0)
            group = rw.shrink()
            assert (rw.get_rank(), rw.get_world_size()) == (rank - lost - 1, 3 - lost)
            assert rw.all_reduce(1) == 3 - lost
        return work_out(group)[1]

    assert Launched(4, backend).spawn(body, killed=[0, 1, 2])[3] == [3]


@pytest.mark.parametrize("delay", [None, 0, 0.001, 0.003, 0.01])
def test_a_second_rank_dies_meanwhile(backend, delay):
    def body(world):
        lose(world, 1)
        if world.rank == 2:
            die() if delay is None else threading.Timer(delay, die).start()
        groups = [world.shrink()]
        if groups[0].size == 4:
            lose(groups[0], 1, lambda: time.sleep(60))
            groups.append(groups[0].shrink())
        return [group.id for group in groups], work_out(groups[-1])[1]

    results = Launched(5, backend).run(body, killed=[1, 2])
    assert results[0] == results[3] == results[4]
    assert results[0][1] == [0, 3, 4]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_wakes_after_it_was_declared_lost_is_refused(backend, victim):
    refused = context.Event()

    def body(world):
        pid = world.broadcast(os.getpid(), victim)
        lose(world, victim, freeze)
        if world.rank == victim:
            with raises(rw.PeerLostError, "declared lost", ranks=[victim]):
                world.shrink()
            return refused.set()
        with world.shrink() as rest:
            rest.barrier()
            os.kill(pid, signal.SIGCONT) if rest.rank == 0 else None
            assert refused.wait(60)
            assert len(work_out(rest)[1]) == 2

    Launched(3, backend, RANKWISE_HEARTBEAT_TIMEOUT="1.5").run(body)


@pytest.mark.parametrize("victim", [0, 1])
def test_without_a_launcher_any_rank_may_be_lost(backend, victim):
    def body(world):
        lose(world, victim)
        with world.shrink() as rest:
            return work_out(rest)[1]

    results = Job(3, backend).run(body, killed=[victim])
    assert results[1 - victim] == results[2] == [1 - victim, 2]


def test_only_the_groups_of_the_lost_rank_fail(backend):
    def body(world):
        pair = world.split(world.rank // 2)
        lose(world, 3)
        if world.rank == 2:
            with raises(rw.PeerLostError, ranks=[3]):
                pair.barrier()
            pair = pair.shrink()
        with world.shrink() as rest:
            return work_out(rest)[1], work_out(pair)[1]

    results = Launched(4, backend).run(body, killed=[3])
    assert results == [([0, 1, 2], pair) for pair in ([0, 1], [0, 1], [2])] + [None]


def test_a_rank_that_hangs_is_left_out_at_the_timeout_and_refused(backend):
    gone_on = context.Event()

    def body(world):
        if world.rank == 1:
            assert gone_on.wait(60)
            with raises(rw.PeerLostError, "rank 1 (", "gone on without it", ranks=[1]):
                world.shrink()
            return None
        with world.shrink(timeout=1.5) as rest:
            gone_on.set()
            return work_out(rest)[1]

    assert Launched(3, backend).run(body) == [[0, 2], None, [0, 2]]


@pytest.mark.parametrize("before", ["nothing", "mismatch", "abort", "leaving"])
def test_after_other_events(backend, before):
    def body(world):
        started = world.all_reduce(1, async_op=True)
        assert before == "nothing" or started.wait() == 3
        if before == "leaving" and world.rank == 1:
            return None
        if before != "nothing":
            with raises(rw.Error):
                world.barrier()
                if before == "abort" and world.rank == 1:
                    world.abort()
                world.all_reduce(np.zeros(1 + world.rank))
        with world.shrink() as rest:
            assert started.wait() == 3
            with raises(rw.Error):
                world.barrier()
            return work_out(rest)[1]

    assert Job(3, backend).run(body)[0] == ([0, 2] if before == "leaving" else [0, 1, 2])


def test_a_rank_that_waits_in_a_call_hears_of_the_shrinking(backend):
    def body(world):
        if world.rank == 0:
            with raises(rw.AbortedError, "rank 1 (", "called shrink()", ranks=[1]):
                world.recv(np.zeros(1), 1)
        with world.shrink() as rest:
            assert rest.all_reduce(1) == 2

    Job(2, backend).run(body)


def test_ctrl_c_ends_it_and_the_others_go_on():
    interrupted, finished = context.Event(), context.Event()

    def body(world):
        if world.rank == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                world.shrink()
            with raises(rw.AbortedError, "an earlier shrink()"):
                world.shrink()
            interrupted.set()
            return finished.wait(60)
        assert interrupted.wait(60)
        with contextlib.closing(world.shrink()) as rest:
            finished.set()
            return rest.global_ranks

    assert Launched(3).run(body) == [[0, 2], True, [0, 2]]


def test_bad_uses():
    def body(world):
        for timeout in (-1, float("nan"), "soon"):
            with raises((TypeError, ValueError), "timeout"):
                world.shrink(timeout)
        assert world.all_reduce(1) == world.size
        with world.shrink() as rest:
            rest.barrier()
        with raises(rw.AbortedError, "was closed"):
            rest.shrink()

    for size in (1, 2):
        Job(size).run(body)
