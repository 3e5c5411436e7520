"""The coordinator's process is lost, and the survivors choose another."""

import json
import os
import select
import signal
import socket
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from command_line import rankwise
from jobs import Job, Launched, context, die, freeze, raises
from membership import DELAYS, grow_to, lose, work_out
from ports import reserved_port
from processes import Child

QUICK = {"RANKWISE_HEARTBEAT_TIMEOUT": "1.5"}


def test_it_moves_again_and_again(backend):
    def body(rank):
        group = rw.init_process_group()
        for _ in range(4):
            lose(group, 0)
            group = rw.shrink()
            work_out(group)
        return group.global_ranks

    assert Job(5, backend).spawn(body, killed=range(4))[4] == [4]


def test_the_ranks_outlive_the_launchers_store(backend):
    job = Launched(3, backend)

    def body(world):
        pair = world.split(world.rank // 2)
        with raises(rw.PeerLostError, "store", ranks=[]):
            world.barrier()
            if world.rank == 0:
                os.kill(job.store_process.pid, signal.SIGKILL)
            world.recv(np.zeros(1))
        with world.shrink() as rest, pair.shrink() as part:
            return work_out(rest)[1], work_out(part)[1]

    assert job.run(body) == [([0, 1, 2], part) for part in ([0, 1], [0, 1], [2])]


def test_dead_ranks_do_not_count_against_the_majority():
    def body(world):
        with raises(rw.PeerLostError):
            pids = world.all_gather_object(os.getpid())
            world.barrier()
            if world.rank == 5:
                for pid in pids[:4]:
                    os.kill(pid, signal.SIGKILL)
            world.recv(np.zeros(1))
        time.sleep(60 if world.rank < 4 else 0)
        with world.shrink() as rest:
            return work_out(rest)[1]

    assert Job(6).run(body, killed=range(4))[4:] == [[4, 5]] * 2


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("delay", DELAYS)
def test_the_coordinator_dies_in_the_middle_of_a_recovery(backend, first, delay):
    second = 1 if first == 0 else 0

    def body(group):
        lose(group, first)
        if group.rank == second:
            threading.Timer(delay, die).start()
        while True:
            group = group.shrink()
            try:
                while group.size > 3:
                    group.barrier()
                result = work_out(group)
                group.barrier()
                return result
            except rw.PeerLostError:
                pass

    results = Job(5, backend).run(body, killed=[first, second])
    survivors = sorted({0, 1, 2, 3, 4} - {first, second})
    assert [results[rank] for rank in survivors] == [(results[4][0], survivors)] * 3


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("gap", [0, 0.0002, 0.0005, 0.001, 0.002])
def test_one_of_three_outlives_the_others_whenever_they_die(order, gap):
    def body(group):
        with raises(rw.PeerLostError):
            pids = group.all_gather_object(os.getpid())
            group.barrier()
            for victim in order * (group.rank == 2):
                os.kill(pids[victim], signal.SIGKILL)
                time.sleep(gap)
            group.recv(np.zeros(1))
        time.sleep(60 if group.rank < 2 else 0)
        return group.shrink().global_ranks

    assert Job(3).run(body, killed=order)[2] == [2]


def test_a_rank_that_closed_a_group_earlier_is_not_waited_for():
    closed = context.Event()

    def body(world):
        group = world.split(0)
        if world.rank == 2:
            group.close()
            closed.set()
        assert closed.wait(60)
        lose(world, 0)
        with world.shrink() as rest:
            ranks = None if world.rank == 2 else group.shrink().global_ranks
            rest.barrier()
            return ranks

    assert Job(4).run(body, killed=[0]) == [None, [1, 3], None, [1, 3]]


def test_a_rank_that_was_left_out_stays_out_after_a_move():
    moved, refused = context.Event(), context.Event()

    def body(world):
        if world.rank == 3:
            assert moved.wait(60)
            with raises(rw.PeerLostError, "gone on without it", ranks=[3]):
                world.shrink()
            return refused.set()
        with world:
            group = world.shrink(timeout=1)
        lose(group, 0)
        with group.shrink():
            moved.set()
            return refused.wait(60)

    Job(4).run(body, killed=[0])


def test_a_frozen_coordinator_is_replaced_and_may_join_afresh(backend):
    def body(rank):
        with rw.init_process_group() as world:
            pid = world.broadcast(os.getpid())
            lose(world, 0, freeze)
            if rank == 0:
                with raises(rw.PeerLostError, "declared lost", "afresh", ranks=[0]):
                    world.shrink()
            else:
                group = world.shrink()
        if rank == 0:
            group = rw.Group(join=True)
        elif rank == 1:
            os.kill(pid, signal.SIGCONT)
        with grow_to(group, 3) as group:
            return work_out(group)[1]

    assert Job(3, backend, **QUICK).spawn(body) == [[1, 2, 3]] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_of_two_ranks_only_the_coordinator_outlasts_the_others_silence(victim):
    def body(world):
        pid = world.broadcast(os.getpid(), victim)
        lose(world, victim, freeze)
        try:
            if victim == 1:
                return world.shrink().global_ranks
            with raises(rw.PeerLostError, "no majority", "rank 1 cannot reach rank 0", ranks=[0]):
                world.shrink()
            return None
        finally:
            os.kill(pid, signal.SIGKILL)

    assert Job(2, **QUICK).run(body, killed=[victim]) == [[0] if victim else None, None]


def test_ranks_whose_connections_were_closed_on_the_way_do_not_count_a_later_death():
    """Ranks 2 and 3 hear of the close late, when rank 1 has gone on with rank 0 and has died."""
    job, port = Job(4, RANKWISE_HEARTBEAT_TIMEOUT="4"), reserved_port()
    cut, died, refused = context.Event(), context.Event(), context.Barrier(3)

    def relay(pipe):
        ends = {}
        with socket.create_server(("127.0.0.1", port)) as listener:
            pipe.send("ready")
            while not cut.is_set():
                for ready in select.select([listener, *ends], [], [], 0.01)[0]:
                    if ready is not listener:
                        ends[ready].sendall(ready.recv(1 << 16))
                        continue
                    near = listener.accept()[0]
                    far = socket.create_connection(("127.0.0.1", job.port))
                    ends |= {near: far, far: near}
            for each in [*ends][1::2]:
                each.close()
            died.wait(60)
            for each in ends:
                each.close()
            signal.pause()

    def body(rank):
        if rank >= 2:
            rw.TCPStore("127.0.0.1", job.port).close()  # The relay needs the store to be there.
            os.environ["MASTER_PORT"] = str(port)
        group = rw.init_process_group()
        with raises(rw.PeerLostError, "connection closed"):
            group.barrier()
            time.sleep(0.1)
            cut.set() if rank == 0 else None
            group.recv(np.zeros(1))
        if rank >= 2:
            with raises(rw.PeerLostError, "no majority", ranks=[0, 1]):
                group.shrink()
        else:
            group = group.shrink()
            time.sleep(0.02)
            lose(group, 1)
            died.set()
            assert group.shrink().global_ranks == [0]
        refused.wait(60)

    with Child("the relay", relay, 60) as child:
        child.receive()
        job.spawn(body, killed=[1])


def test_a_store_that_closes_hands_over_and_no_group_fails(backend):
    job = Job(3, backend)
    started, closed = context.Barrier(4), context.Event()

    def serve(pipe):
        store = rw.TCPStore("127.0.0.1", job.port, is_server=True)
        pipe.send("ready")
        started.wait(60)
        store.close(0)
        closed.set()

    def body(world):
        started.wait(60)
        while not world.all_reduce(int(closed.is_set()), "min"):
            with world.split(0) as group:
                assert group.all_reduce(1) == 3
        lose(world, 2)
        with world.shrink() as rest:
            return work_out(rest)[1]

    with Child("the store", serve, 60) as store:
        store.receive()
        assert job.run(body, killed=[2])[:2] == [[0, 1]] * 2


def test_status_follows_the_coordinator():
    job = Job(3)

    def body(world):
        lose(world, 0)
        with world.shrink() as rest:
            for target in [os.getpid(), f"127.0.0.1:{job.port}"] * (rest.rank == 1):
                (report,) = json.loads(rankwise("status", "--json", target).stdout)
                assert [each["rank"] for each in report["ranks"]] == [1, 2]
            rest.barrier()

    job.run(body, killed=[0])


def test_lost_keys_never_read_as_absent():
    job = Job(3)

    def body(world):
        store = rw.TCPStore("127.0.0.1", job.port)
        store.set("step", "7")
        lose(world, 0)
        with world.shrink() as rest:
            for read in (store.get, lambda key: store.check([key]), lambda key: store.add(key, 0)):
                with raises(rw.PeerLostError, "keys were lost"):
                    read("step")
            rest.barrier()
            with raises(rw.RendezvousError, "keys were lost"):
                rw.TCPStore("127.0.0.1", job.port, timeout=0.2)
            rest.barrier()

    job.run(body, killed=[0])
