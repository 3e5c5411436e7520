"""A GPU call returns before its outcome is known, and its failure still reaches the program."""

import asyncio
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from gpus import GpuJob, cupy, only_doubles, up
from jobs import Launched, context, die, eventually, raises

ENTER = f"""
        sys.path[:0] = {[os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))]}
        from gpus import GpuJob, cupy, up
        job = GpuJob(2)
        job.real_gpus = GpuJob.real_gpus = {{real_gpus}}
        job.port = int(os.environ["MASTER_PORT"])
        job.enter(int(os.environ["RANK"]))
        group = rw.init_process_group()
        x = up(np.ones(1000, np.float32))
        group.all_reduce(x, "max")
        group.barrier()
"""


def scripts(source):
    return GpuJob(2).scripts(ENTER.format(real_gpus=GpuJob.real_gpus) + source)


@pytest.mark.parametrize(
    ("call", "ending", "status"),
    [
        ("group.all_reduce(x)", "pass", 1),
        ("group.all_reduce(x)", "group._handle.close(False); del group", 1),
        ("group.all_reduce(x)", "sys.exit(7)", 7),
        ("group.all_reduce(x, async_op=True).wait()", "pass", 1),
        ("group.all_reduce(x, async_op=True)", "pass", 1),
    ],
)
def test_a_rank_that_is_never_told_does_not_exit_with_0(call, ending, status):
    untold, told = scripts(f"""
        if group.rank == 0:
            {call}
            {ending}
        else:
            time.sleep(0.3)
            try:
                group.all_reduce(x, "max")
                group.barrier()
            except rw.MismatchError:
                print("told")
    """)
    assert untold[0] == status
    assert ("the exit status is 1" in untold[2]) == (status == 1)
    assert told[:2] == (0, "told\n")


def test_a_rank_whose_last_call_succeeds_exits_with_0():
    assert scripts("        group.all_reduce(x)") == [(0, "", "")] * 2


def test_a_failure_after_a_capture_is_never_silent():
    survivor, victim = scripts("""
        with cupy().cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            group.all_reduce(x, "max")
            graph = stream.end_capture()
            group.barrier()
            if group.rank == 1:
                time.sleep(0.3)
                os.kill(os.getpid(), 9)
            graph.launch()
            stream.synchronize()
            del graph
    """)
    assert (survivor[0], victim[0]) == (1, -signal.SIGKILL)
    assert "its output is undefined: rank 1 (" in survivor[2]


def test_closing_raises_a_failure_after_a_capture():
    def body(_):
        group = rw.init_process_group(device="cuda")
        with cupy().cuda.Stream(non_blocking=True) as stream:
            x = up(np.ones(4))
            stream.begin_capture()
            group.all_reduce(x)
            stream.end_capture()
        group.barrier()
        if group.rank == 1:
            assert passed.wait(60)
            die()
        passed.set()
        eventually(group._handle.failed)
        with raises(rw.PeerLostError, ranks=[1]):
            group.close()

    passed = context.Event()
    GpuJob(2).spawn(body, killed=[1])


async def awaited(work):
    return await work


def polled(work):
    eventually(work.done)
    work.wait()


@pytest.mark.parametrize(
    "wait", [lambda work: work.wait(60), lambda work: asyncio.run(awaited(work)), polled]
)
def test_every_way_of_waiting_reports_a_mismatch(wait):
    def body(group):
        x = up(np.ones((2, 3)))
        with raises(rw.MismatchError, "(2, 3)", "(3, 2)", ranks=[1]):
            wait(group.all_reduce(up(np.ones((3, 2))) if group.rank else x, async_op=True))

    GpuJob(2).run(body, device="cuda")


class LaunchedGpuJob(Launched, GpuJob):
    pass


@only_doubles
def test_nccl_is_not_aborted_until_the_peers_can_have_heard():
    job = LaunchedGpuJob(2)
    over = context.Barrier(2)

    def body(group):
        over.wait(60)
        if group.rank == 0:
            store = job.store_process.pid
            receive = group.irecv(up(np.ones(4)), 1)
            os.kill(store, signal.SIGSTOP)
            try:
                threads = list(Path(f"/proc/{store}/task").glob("*/status"))
                eventually(lambda: all("(stopped)" in each.read_text() for each in threads))
                group.abort()
                time.sleep(1.5)
                assert not receive.done()
            finally:
                os.kill(store, signal.SIGCONT)
            eventually(receive.done)
        eventually(group._handle.failed)
        with raises(rw.AbortedError, ranks=[0]):
            group.barrier()
        over.wait(60)

    job.run(body, device="cuda")


def test_cancelling_a_receive():
    def on_nccl(group):
        with raises(rw.AbortedError, "cannot withdraw", ranks=[0]):
            if group.rank == 0:
                assert group.irecv(up(np.ones(4)), 1).cancel()
            group.barrier()

    def through_the_host(group):
        x = up(np.full(4, group.rank))
        if group.rank == 1:
            return group.send(x, 0)
        work = group.irecv(up(np.full(4, 0)), 1)
        eventually(work.done)
        assert work.cancel()
        group.recv(x, 1)
        assert x.get().tolist() == [1] * 4

    GpuJob(2).run(on_nccl, device="cuda")
    GpuJob(2, "tcp").run(through_the_host)
