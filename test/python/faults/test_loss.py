"""A rank dies, leaves, stays away or gives up."""

import os
import random
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, die, eventually, raises


def ring(group, x):
    work = group.irecv(np.empty_like(x), (group.rank - 1) % group.size)
    group.send(x, (group.rank + 1) % group.size)
    work.wait()


LOOPS = {
    "barrier": lambda group, x: group.barrier(),
    "all_reduce": lambda group, x: group.all_reduce(x),
    "async": lambda group, x: group.all_gather(x, async_op=True).wait(),
    "messages": ring,
    "split": lambda group, x: group.split(0).barrier(),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("victim", [0, 2])
def test_sigkill_at_any_point(backend, loop, victim):
    def body(group):
        x = np.zeros(500_000)
        pid = None
        with raises(rw.PeerLostError, f"rank {victim} (", os.uname().nodename, ranks=[victim]) as e:
            pid = group.broadcast(os.getpid(), victim)
            group.barrier()
            if group.rank == victim:
                threading.Timer(random.Random(f"{loop}{victim}").uniform(0, 0.05), die).start()
            while True:
                LOOPS[loop](group, x)
        assert f"pid {pid}" in str(e.value)

    Job(3, backend).run(body, killed=[victim])


@pytest.mark.parametrize(
    "delay",
    [0.002, 0.01, *(pytest.param(each, marks=pytest.mark.slow) for each in (0, 0.005, 0.02))],
)
def test_sigkill_while_the_group_forms(backend, delay):
    arrived = context.Barrier(3)

    def body(rank):
        arrived.wait(60)
        if rank == 1:
            threading.Timer(delay, die).start()
        with raises((rw.PeerLostError, rw.RendezvousError), "rank 1", ranks=[1]):
            group = rw.init_process_group(timeout=3)
            while True:
                group.barrier()

    Job(3, backend).spawn(body, killed=[1])


def test_the_first_loss_is_named_though_rank_0_dies_of_the_news(backend):
    def body(group):
        # The store's thread then gives way to its own rank as soon as that has heard.
        if group.rank == 0:
            for thread in {*map(int, os.listdir("/proc/self/task"))}:
                os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
                if thread != os.getpid():
                    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        with raises(rw.PeerLostError, ranks=[1]):
            group.barrier()
            if group.rank == 1:
                time.sleep(0.05)
                die()
            group.barrier()
        if group.rank == 0:
            die()

    Job(6, backend).run(body, killed=[0, 1])


@pytest.mark.parametrize("victim", [0, 2])
def test_sigkill_while_the_others_close_is_quiet(backend, victim):
    source = f"""
        import contextlib
        rw.init_process_group()
        with contextlib.suppress(rw.PeerLostError):
            rw.all_reduce(np.ones(99_999))
        if rw.get_rank() == {victim}:
            os.kill(os.getpid(), 9)
        rw.destroy_process_group()
    """
    expected = [(-9 * (rank == victim), "", "") for rank in range(3)]
    assert Job(3, backend).scripts(source) == expected


def test_a_forked_child_does_not_hide_its_parents_death(backend):
    noticed = context.Event()

    def body(group):
        with raises(rw.PeerLostError, "connection closed", ranks=[1]):
            group.barrier()
            if group.rank == 1:
                if os.fork() == 0:
                    noticed.wait(60)
                    os._exit(0)
                die()
            group.barrier()
        noticed.set()

    Job(2, backend).run(body, killed=[1])


def test_a_rank_that_drops_its_group_has_left_it(backend):
    def body(world):
        group = world.split(0)
        if world.rank == 1:
            del group
        else:
            with raises(rw.PeerLostError, "rank 1 (", "left group", ranks=[1]):
                group.barrier()
        assert world.all_reduce(1) == 3

    Job(3, backend).run(body)


def test_a_death_ends_work_in_flight(backend):
    def body(group):
        group.barrier()
        if group.rank == 1:
            group.recv_object(0)
            die()
        works = [group.irecv(np.zeros(1)), group.isend(np.zeros(99_999), 1, tag=1)]
        works += [group.barrier(async_op=True) for _ in range(3)]
        group.send_object("now", 1)
        for work in works:
            eventually(work.done)
            with raises(rw.PeerLostError, ranks=[1]):
                work.wait()

    Job(2, backend).run(body, killed=[1])


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("later", ["collective", "recv", "send"])
def test_finished_calls_of_a_rank_that_left_complete(backend, leaver, later):
    def body(group):
        x = np.full(400_000, group.rank)
        assert (group.broadcast(x, leaver) == leaver).all()
        if group.rank == leaver:
            for peer in {0, 1, 2} - {leaver}:
                group.send_object("last words", peer)
            return
        time.sleep(0.1)
        assert group.recv_object(leaver) == "last words"
        with raises(rw.PeerLostError, f"rank {leaver} (", "left", ranks=[leaver]):
            if later == "collective":
                group.barrier()
            elif later == "recv":
                group.recv(x, leaver)
            else:
                group.send(x, leaver)

    Job(3, backend).run(body)


def test_the_store_outlasts_a_rank_0_that_finishes_first(backend):
    leaving = context.Event()

    def body(world):
        rest = world.new_group([1, 2])
        if world.rank == 0:
            return leaving.set()
        assert leaving.wait(60)
        time.sleep(0.3)
        assert rest.split(0).all_reduce(world.rank) == 3

    Job(3, backend).run(body)


def test_a_timeout_names_the_absent_rank_and_its_last_call(backend):
    finished = context.Barrier(3)

    def body(rank):
        with rw.init_process_group(timeout=3) as group:
            group.all_reduce(np.zeros(3))
            if rank != 1:
                parts = ["call #2, barrier()", "rank 1 (", "last call #1, all_reduce(float64[3]"]
                with raises(rw.TimeoutError, *parts, ranks=[1]):
                    group.barrier()
            finished.wait(60)

    Job(3, backend).spawn(body)


def test_abort_reaches_every_wait(backend):
    def body(group):
        with raises(rw.AbortedError, "rank 2 (", "bad batch", ranks=[2]):
            if group.rank == 1:
                group.recv(np.zeros(1), 0)
            if group.rank == 2:
                time.sleep(0.05)
                group.abort("bad batch")
            group.barrier()

    Job(3, backend).run(body)


def test_a_synchronized_function_that_raises(backend):
    @rw.synchronized
    def step():
        if rw.get_rank() == 1:
            raise KeyError("no such shard")

    def body(group):
        if group.rank == 1:
            with raises(KeyError):
                step()
        else:
            with raises(rw.AbortedError, "rank 1 (", "no such shard", ranks=[1]):
                step()

    Job(3, backend).run(body)
