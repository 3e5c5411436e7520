"""Newcomers join a job that is running."""

import os
import signal
import threading
import time

import pytest

import rankwise as rw
from jobs import Job, Launched, context, die, freeze, raises
from membership import DELAYS, grow_to, lose, work_out
from processes import Child


@pytest.mark.parametrize("kind", [Job, Launched])
def test_newcomers_are_ranked_last(backend, kind):
    def body(rank):
        group = rw.init_process_group()
        assert group.rank == rank if rank < 2 else group.rank >= 2
        with grow_to(group, 5) as group:
            return work_out(group)

    results = kind(2, backend, newcomers=3).spawn(body)
    assert results == [results[0]] * 5
    assert results[0][1] == [0, 1, 2, 3, 4]


def test_with_nobody_waiting_it_returns_the_same_group(backend):
    def body(group):
        assert group.grow() is group
        assert rw.grow() is group
        assert group.history()[-1].call == "grow()"
        work_out(group)

    for size in (1, 3):
        Job(size, backend).run(body)


def test_the_default_group_grows_from_one_rank(backend):
    def body(_):
        old = rw.init_process_group()
        while rw.get_world_size() < 2:
            rw.grow()
        assert rw.all_reduce(rw.get_rank()) == 1
        assert old.size == 2 or old.all_reduce(1) == 1
        return work_out(rw.grow())[1]

    assert Job(1, backend, newcomers=1).spawn(body) == [[0, 1]] * 2


def test_every_process_is_replaced_in_turn(backend):
    turns = [context.Event() for _ in range(7)]

    def body(number):
        assert number < 2 or turns[number].wait(60)
        group = rw.init_process_group()
        while group.global_ranks != [5, 6]:
            if group.size == 2:
                turns[group.global_ranks[-1] + 1].set()
                group = grow_to(group, 3)
            work_out(group)
            lose(group, 0)
            with group:
                group = group.shrink()
        with group:
            return work_out(group)

    results = Job(2, backend, newcomers=5).spawn(body, killed=range(5))
    assert results[5] == results[6]
    assert len(results[5][0]) < 80, "the name of a group must not grow without bound"


@pytest.mark.parametrize("delay", DELAYS)
def test_a_newcomer_that_dies_half_way_harms_nobody(backend, delay):
    waiting, growing, dead = context.Event(), context.Event(), context.Event()

    def body(rank):
        if rank == 2:
            threading.Thread(target=lambda: (growing.wait(), time.sleep(delay), die())).start()
            waiting.set()
            with rw.init_process_group():
                time.sleep(60)
        with rw.init_process_group() as group:
            pending = group.irecv(bytearray(1), 1 - rank)
            assert waiting.wait(60)
            time.sleep(0.1)
            group.barrier()
            growing.set()
            larger = group.grow()
            dead.wait(0.02)
            assert group.all_gather_object(larger is group) == [larger is group] * 2
            group.send(bytearray(1), 1 - rank)
            pending.wait()
            work_out(group)

    Job(2, backend, newcomers=1).spawn(body, killed=[2])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_that_have_seen_a_crowded_host_cut_calls_as_a_newcomer_does():
    cores, alone = os.sched_getaffinity(0), context.Event()

    def body(rank):
        if rank < 2:
            os.sched_setaffinity(0, {min(cores)})
        assert rank < 2 or alone.wait(60)
        group = rw.init_process_group()
        if rank < 2:
            lose(group, 1)
            os.sched_setaffinity(0, cores)
            group = rw.shrink()
            alone.set()
        with grow_to(group, 2) as group:
            return work_out(group)[1]

    assert Job(2, "shm", newcomers=1).spawn(body, killed=[1])[2] == [0, 2]


def test_a_frozen_newcomer_is_left_out_at_the_timeout():
    pid = context.Value("i", 0)

    def body(rank):
        if rank == 2:
            threading.Timer(0.5, lambda: (setattr(pid, "value", os.getpid()), freeze())).start()
        with rw.init_process_group() as group:
            while not group.all_reduce(pid.value, "min"):
                time.sleep(0.01)
            time.sleep(0.05)
            assert group.grow(timeout=0.5) is group
            work_out(group)
            if rank == 0:
                os.kill(pid.value, 9)

    Job(2, newcomers=1).spawn(body, killed=[2])


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.002, 0.005, 0.01])
def test_a_newcomer_that_freezes_while_it_connects_harms_nobody(backend, delay):
    pid = context.Value("i", 0)

    def body(rank):
        if rank == 3:
            pid.value = os.getpid()
            with rw.init_process_group():
                time.sleep(60)
        with rw.init_process_group() as group:
            time.sleep(0.3)
            group.barrier()
            stop = threading.Timer(delay, os.kill, (pid.value, signal.SIGSTOP))
            stop.start() if rank == 0 else None
            group.grow(timeout=0.3)
            work_out(group)
            if rank == 0:
                stop.join()
                os.kill(pid.value, signal.SIGKILL)

    Job(3, backend, newcomers=1).spawn(body, killed=[3])


def test_a_frozen_rank_that_was_left_out_does_not_hold_it_up():
    def body(rank):
        group = rw.init_process_group()
        if rank < 3:
            pid = group.broadcast(os.getpid(), 2)
            if rank == 2:
                time.sleep(0.1)
                freeze()
            group = grow_to(group.shrink(0.5), 3)
        ranks = work_out(group)[1]
        os.kill(pid, signal.SIGKILL) if rank == 0 else None
        return ranks

    job = Job(3, newcomers=1, RANKWISE_HEARTBEAT_TIMEOUT="600")
    assert job.spawn(body, killed=[2])[3] == [0, 1, 3]


@pytest.mark.parametrize("delay", DELAYS)
def test_the_store_closes_while_a_newcomer_is_half_way(delay):
    job = Job(2, "tcp", newcomers=1)
    growing, pid = context.Event(), context.Value("i", 0)

    def serve(pipe):
        store = rw.TCPStore("127.0.0.1", job.port, is_server=True)
        pipe.send("ready")
        growing.wait(60)
        time.sleep(delay)
        os.kill(pid.value, signal.SIGSTOP)
        time.sleep(0.05)
        threading.Timer(0.05, os.kill, (pid.value, signal.SIGCONT)).start()
        store.close(0)
        signal.pause()

    def body(rank):
        if rank == 2:
            pid.value = os.getpid()
        group = rw.init_process_group()
        if rank < 2:
            time.sleep(0.2)
            group.barrier()
            growing.set()
        with grow_to(group, 3) as group:
            time.sleep(0.1)
            return group.all_reduce(1)

    with Child("the store", serve, 60) as store:
        store.receive()
        assert job.spawn(body) == [3] * 3


def test_the_job_does_not_take_a_newcomers_id_when_its_coordinator_moves():
    moved = context.Event()

    def body(rank):
        if rank >= 2:
            os.environ["RANKWISE_JOB_ID"] = f"launch {rank}"
        assert rank < 3 or moved.wait(60)
        group = rw.init_process_group()
        if rank < 3:
            group = grow_to(group, 3)
            lose(group, 0)
            group = group.shrink()
            moved.set()
        with grow_to(group, 3) as group:
            return work_out(group)[1]

    assert Job(2, newcomers=2).spawn(body, killed=[0])[3] == [1, 2, 3]


def test_when_a_member_dies_the_newcomer_waits_for_the_next_call(backend):
    def body(rank):
        group = rw.init_process_group()
        if rank < 3:
            time.sleep(0.2)
            with raises(rw.PeerLostError, ranks=[1]):
                group.barrier()
                die() if rank == 1 else group.grow()
            with group:
                group = grow_to(group.shrink(), 3)
        with group:
            return work_out(group)[1]

    assert Job(3, backend, newcomers=1).spawn(body, killed=[1])[3] == [0, 2, 3]


@pytest.mark.parametrize(
    ("variables", "options", "parts"),
    [
        ({"RANKWISE_TOKEN": "another"}, {}, ["RANKWISE_TOKEN"]),
        ({"RANKWISE_JOB_ID": "other"}, {}, ["job id", "other", "ours"]),
        ({"RANKWISE_ENCRYPT": "0"}, {}, ["RANKWISE_ENCRYPT"]),
        ({}, {"backend": "tcp"}, ["backend is tcp", "shm"]),
        ({"RANKWISE_HOST_ID": "elsewhere"}, {}, ["cannot share memory"]),
    ],
)
def test_a_newcomer_that_does_not_fit_is_told_why(variables, options, parts):
    formed, refused = context.Event(), context.Event()

    def body(rank):
        if rank == 2:
            assert formed.wait(60)
            os.environ.update(variables)
            with raises(rw.RendezvousError, *parts):
                rw.init_process_group(**options)
            return refused.set()
        with rw.init_process_group() as group:
            formed.set()
            while not group.all_reduce(int(refused.is_set()), "min"):
                assert group.grow() is group
            return work_out(group)

    Job(2, "shm", newcomers=1, RANKWISE_JOB_ID="ours").spawn(body)


def test_a_newcomer_hears_why_it_waited_in_vain():
    formed, waited = context.Event(), context.Event()

    def body(rank):
        if rank < 2:
            with rw.init_process_group() as group:
                formed.set()
                assert waited.wait(60)
                time.sleep(1)
                return group.barrier()
        assert formed.wait(60)
        with raises(rw.RendezvousError, "within 0.5 s", "did not call grow()"):
            rw.init_process_group(timeout=0.5)
        waited.set()
        with raises(rw.RendezvousError, "the job ended"):
            rw.init_process_group()
        with raises(rw.RendezvousError, "no rank of such a job", "living host"):
            rw.init_process_group(timeout=0.1, master_port=rw.find_free_port())

    Job(2, newcomers=1).spawn(body)


def test_a_rank_that_makes_another_call_is_named():
    def body(group):
        with raises(rw.MismatchError, "grow()", "barrier()", ranks=[2]):
            group.barrier() if group.rank == 2 else group.grow()

    Job(3).run(body)


def test_bad_uses():
    def body(_):
        with raises(ValueError, "takes no rank"):
            rw.Group(join=True, rank=0)
        with raises(TypeError, "join"):
            rw.Group(join="yes")
        with rw.Group() as group:
            for timeout in (-1, 0, float("nan"), "soon"):
                with raises((TypeError, ValueError), "timeout"):
                    group.grow(timeout)
            assert group.all_reduce(1) == 2
        os.environ["RANKWISE_JOIN"] = " Maybe"
        with raises(ValueError, "RANKWISE_JOIN"):
            rw.Group()
        os.environ["RANKWISE_JOIN"] = " True "
        assert rw.Group(world_size=1).size == 1
        del os.environ["MASTER_PORT"]
        with raises(ValueError, "to join a running job", "MASTER_PORT"):
            rw.Group()

    Job(2).spawn(body)
