"""A rank that is stopped is lost. One that is merely slow is not."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, Launched, context, freeze, hold_the_gil, raises

HEARTBEAT = 1.5
QUICK = {"RANKWISE_HEARTBEAT_TIMEOUT": str(HEARTBEAT)}


@pytest.mark.parametrize("victim", [0, 3])
def test_sigstop_ends_every_kind_of_wait(backend, victim):
    ready, noticed = context.Barrier(4), context.Barrier(3)

    def body(world):
        pid = world.broadcast(os.getpid(), victim)
        groups = [world.split(0) for _ in range(3)]
        ready.wait(60)
        if world.rank == victim:
            freeze()
        x = np.zeros(500_000)
        parts = [f"rank {victim} (", f"pid {pid}", "no heartbeat"]
        with raises(rw.PeerLostError, *parts, ranks=[victim]):
            works = [
                groups[0].all_reduce(x.copy(), async_op=True),
                groups[1].isend(x, victim),
                groups[2].irecv(x.copy()),
            ]
            world.split(0) if world.rank == 1 else world.split(1)
        for work in works:
            with raises(rw.PeerLostError, ranks=[victim]):
                work.wait()
        world.close()
        if noticed.wait(60) == 0:
            os.kill(pid, signal.SIGKILL)

    Job(4, backend, **QUICK).run(body, killed=[victim])


def test_a_computation_that_holds_the_gil_is_no_death(backend):
    def body(group):
        if group.rank != 1:
            hold_the_gil(2 * HEARTBEAT)
        assert group.all_reduce(1) == 3

    Job(3, backend, **QUICK).run(body)


@pytest.mark.parametrize("kind", [Job, Launched])
def test_a_pause_of_the_whole_job_is_no_death(kind):
    job = kind(3, "shm+tcp", **QUICK)

    def pause(pids):
        for number, seconds in [(signal.SIGSTOP, 2 * HEARTBEAT), (signal.SIGCONT, HEARTBEAT)]:
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        os._exit(0)

    def body(group):
        pids = group.all_gather_object(os.getpid())
        if group.rank == 0:
            pids += [job.store_process.pid] if kind is Launched else []
            assert os.waitpid(os.fork() or pause(pids), 0)[1] == 0
        assert group.all_reduce(1) == 3

    job.run(body)


def test_a_frozen_launcher_is_named_and_no_rank_is_blamed():
    job = Launched(2, **QUICK)

    def body(group):
        with raises(rw.PeerLostError, "store", f"pid {job.store_process.pid}", ranks=[]):
            group.barrier()
            os.kill(job.store_process.pid, signal.SIGSTOP)
            group.recv(np.zeros(1))

    job.run(body)


LATE = {
    "split": (lambda group: group.split(0), "split"),
    "async": (lambda group: group.barrier(async_op=True).wait(), "barrier()"),
    "recv": (lambda group: group.recv(np.zeros(2), 1), "recv(float64[2], src=1"),
    "send": (lambda group: group.isend(np.zeros(99_999), 1).wait(), "send(float64[99999]"),
}


def test_a_timeout_in_any_call_names_the_absent_rank(backend):
    finished = context.Event()

    def body(rank):
        with rw.init_process_group(timeout=2) as world:
            groups = [world.split(0) for _ in LATE]
            if rank == 1:
                return finished.wait(60)

            def wait_in(group, call, text):
                with raises(rw.TimeoutError, "rank 1 (", text, ranks=[1]):
                    call(group)

            with ThreadPoolExecutor(len(LATE)) as pool:
                list(pool.map(wait_in, groups, *zip(*LATE.values(), strict=True)))
            return finished.set()

    Job(2, backend).spawn(body)
