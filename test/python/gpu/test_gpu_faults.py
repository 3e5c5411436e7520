"""Ranks that disagree, die or hang while calls are on their GPUs."""

import signal
import threading

import numpy as np
import pytest

import rankwise as rw
from gpus import GpuJob, cupy, held_up, inject, load_a_new_kernel, only_doubles, up
from jobs import context, die, eventually, raises


def connected(group):
    x = up(np.ones(1000, np.float32))
    group.all_reduce(x, "max")
    group.barrier()
    return x


def stream_ends():
    """Returns only if the call on it was aborted."""
    cupy().cuda.get_current_stream().synchronize()


MISMATCHES = {
    "count": (lambda group, x: group.all_reduce(x[:500]), "float32[500], sum) on the GPU"),
    "operator": (lambda group, x: group.all_reduce(x, "min"), "min) on the GPU"),
    "kind": (lambda group, x: group.broadcast(x), "broadcast(float32[1000], src=0) on the GPU"),
    "uneven": (lambda group, x: group.all_gather_v(x), "all_gather_v"),
    "device": (lambda group, x: group.all_reduce(np.ones(1000, np.float32)), "all must"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_among_calls_that_run_ahead(case):
    odd_call, text = MISMATCHES[case]

    def body(group):
        x = connected(group)
        with raises(rw.MismatchError, "call #43 ", text, ranks=[1]):
            for turn in range(80):
                odd_call(group, x) if (turn, group.rank) == (40, 1) else group.all_reduce(x, "max")
            group.barrier()
        stream_ends()

    GpuJob(2).run(body)


@pytest.mark.parametrize("call", ["all_reduce", "all_gather_v", "message"])
def test_ranks_that_disagree_about_the_device_in_their_first_call(call):
    def body(group):
        x = up(np.ones(4)) if group.rank == 0 else np.ones(4)
        with raises(rw.MismatchError, "on the GPU", ranks=[1]):
            if call == "message":
                group.send(x, 1) if group.rank == 0 else group.recv(x, 0)
            else:
                getattr(group, call)(x)
            group.barrier()

    GpuJob(2).run(body)


@pytest.mark.parametrize(("length", "tag"), [(500, 0), (0, 0), (1000, 1)])
def test_a_message_that_does_not_fit_its_receive(length, tag):
    def body(group):
        x = connected(group)
        with raises(rw.MismatchError, f"recv(float32[{length}], src=0, tag={tag})", ranks=[1]):
            work = group.isend(x, 1) if group.rank == 0 else group.irecv(x[:length], 0, tag)
            work.wait(60)

    GpuJob(2).run(body)


def test_a_mismatch_in_the_last_call_is_not_silent(capfd):
    launched = context.Barrier(2)

    def body(_):
        group = rw.init_process_group()
        x = connected(group)
        if group.rank == 0:
            group.all_reduce(x)
        launched.wait(60)
        with raises(rw.MismatchError, ranks=[1]):
            group.close() if group.rank == 0 else group.barrier()
        group.close()

    GpuJob(2).spawn(body)
    assert "its output is undefined: call #3" in capfd.readouterr().err


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_is_killed(victim):
    def body(group):
        x = connected(group)
        if group.rank == victim:
            threading.Timer(0.1, die).start()
        with raises(rw.PeerLostError, ranks=[victim]):
            while True:
                group.all_reduce(x, "max").get()
        stream_ends()

    GpuJob(2).run(body, killed=[victim])


@pytest.mark.parametrize("call", ["all_reduce", "send", "recv"])
def test_a_rank_leaves(call):
    def body(group):
        x = connected(group)
        if group.rank == 0:
            with raises(rw.PeerLostError, "left group", ranks=[1]):
                getattr(group, call)(x, *([] if call == "all_reduce" else [1]))
                stream_ends()
                group.barrier()

    GpuJob(2).run(body)


def test_calls_that_have_returned_complete_although_their_rank_exits():
    def body(_):
        group = rw.init_process_group()
        x = connected(group)
        group.all_reduce(x)
        if group.rank == 0:
            assert x.get()[0] == 2
        group._handle.close(group.rank == 0)  # As at exit.

    GpuJob(2).spawn(body)


def test_a_rank_that_drops_a_call_in_flight_tells_the_others():
    def body(group):
        x = connected(group)
        with cupy().cuda.Stream(non_blocking=True), held_up():
            work = group.all_reduce(x, async_op=True)
            assert group.all_reduce(1) == 2  # The ranks have agreed about it.
            if group.rank == 1:
                threading.Thread(target=group._handle.close, args=[False]).start()
            with raises(rw.AbortedError, "was closed", ranks=[1]):
                work.wait(60)
        eventually(work.done)

    GpuJob(2).run(body)


@pytest.mark.parametrize(
    ("stuck", "text"),
    [("host", "last call #2"), ("gpu", "whose GPU has not reached it"), ("message", "batch_p2p")],
)
def test_a_timeout_names_the_rank(stuck, text):
    ready, failed = context.Barrier(2), context.Event()

    def body(group):
        x = connected(group)
        ready.wait(60)
        if group.rank == 1:
            with cupy().cuda.Stream(non_blocking=True), held_up():
                if stuck == "gpu":
                    group.all_reduce(x, async_op=True)
                assert failed.wait(60)
            if stuck == "gpu":
                eventually(group._handle.failed)
                with raises(rw.TimeoutError, text, ranks=[1]):
                    group.close()
            return
        with raises(rw.TimeoutError, "on the GPU", text, ranks=[1]):
            work = group.irecv(x, 1) if stuck == "message" else group.all_reduce(x, async_op=True)
            work.wait(60)
        failed.set()

    GpuJob(2).run(body, timeout=20 if GpuJob.real_gpus else 3)


@pytest.mark.parametrize("stuck", ["connecting", "with a full stream", "loading a kernel"])
@pytest.mark.parametrize("cause", ["death", "timeout"])
def test_an_abort_frees_a_thread_that_is_stuck_in_nccl_or_cuda(stuck, cause):
    ready, over = context.Event(), context.Event()

    def body(group):
        x = up(np.ones(1000, np.float32)) if stuck == "connecting" else connected(group)
        if group.rank == 1:
            assert ready.wait(60)
            if cause == "death":
                threading.Timer(0.5, die).start()
            assert over.wait(60)
            return
        group.timeout = 60 if cause == "death" else 2
        ready.set()
        with raises(rw.PeerLostError if cause == "death" else rw.TimeoutError, ranks=[1]):
            while True:
                group.all_reduce(x, "max")
                if stuck == "loading a kernel":
                    load_a_new_kernel()
        stream_ends()
        if cause == "timeout":
            over.set()

    GpuJob(2).run(body, killed=[1] * (cause == "death"), device="cuda")


@only_doubles
@pytest.mark.parametrize(
    "variable",
    ["NCCL_COMM_BLOCKING=0", "NCCL_COMM_BLOCKING=1", "NCCL_COMM_SPLIT_SHARE_RESOURCES=0"],
)
def test_the_variables_of_nccl_do_not_hinder_an_abort(variable):
    over = context.Event()

    def body(group):
        x = connected(group)
        if group.rank == 1:
            assert over.wait(60)
            return
        group.timeout = 1
        with raises(rw.TimeoutError, ranks=[1]):
            while True:
                group.all_reduce(x, "max")
        stream_ends()
        over.set()

    GpuJob(2, **dict([variable.split("=")])).run(body)


def test_ctrl_c_ends_a_wait_and_tells_the_others():
    told, places = context.Event(), [None]

    def interrupt_once_it_waits(_, frame):
        """Only inside the native wait do two signals find the program at one instruction."""
        places.append((frame.f_code, frame.f_lasti))
        if places[-1] == places[-2] and frame.f_code is rw.Work.wait.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    def body(group):
        x = connected(group)
        if group.rank == 0:
            work = group.irecv(x, 1)
            signal.signal(signal.SIGALRM, interrupt_once_it_waits)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
                work.wait(60)
            told.set()
        else:
            assert told.wait(60)
            with raises(rw.AbortedError, "interrupted", ranks=[0]):
                group.barrier()

    GpuJob(2).run(body)


@only_doubles
@pytest.mark.parametrize(
    ("what", "text"),
    [
        ("init", "NCCL reports"),
        ("ncclAllReduce", "NCCL reports"),
        ("ncclRecv", "NCCL reports"),
        ("launch", "NCCL reports"),
        ("kernel", "NCCL reports"),
        ("cuEventRecord", "CUDA cannot record"),
        ("cuEventQuery", "CUDA cannot finish"),
        ("cuMemAllocAsync", "CUDA cannot allocate"),
    ],
)
def test_an_error_of_nccl_or_cuda_fails_every_rank_and_names_its_own(what, text):
    def body(group):
        x = up(np.ones(3))
        if group.rank == 1:
            inject(what, 2)
        with raises(rw.Error, "failed on cuda:1", text, ranks=[1]):
            group.all_reduce(x)
            group.all_to_all(x, out=x)
            group.barrier()
        stream_ends()

    GpuJob(3).run(body)


@only_doubles
def test_a_kernel_that_hangs_on_all_ranks_times_out():
    def body(group):
        x = connected(group)
        inject("kernel", 7)
        with raises(rw.TimeoutError, "although every GPU has reached it", ranks=[]):
            group.all_reduce(x)
            group.barrier()
        stream_ends()

    GpuJob(2).run(body, timeout=3)


@only_doubles
@pytest.mark.parametrize("call", ["all_reduce", "message"])
def test_a_failed_copy_through_the_host_fails_the_group(call):
    def body(group):
        x = up(np.ones(3))
        if group.rank == 1:
            inject("cuMemcpyAsync", 2)
        with raises(rw.Error, "CUDA cannot copy"):
            if call == "message":
                (group.send, group.recv)[group.rank](x, 1 - group.rank)
            group.all_reduce(x)

    GpuJob(2, "tcp").run(body)


def test_the_survivors_shrink_and_go_on():
    def body(world):
        x = connected(world)
        with raises(rw.PeerLostError, ranks=[1]):
            if world.rank == 1:
                die()
            while True:
                world.all_reduce(x, "max")
                world.barrier()
        with world.shrink() as rest:
            total = rest.all_reduce(up(np.full(1000, world.rank + 1.0)))
            assert (total.get() == 4).all()
            rest.barrier()
            assert rest.history()[0].call == "all_reduce(float64[1000], sum) on the GPU"

    GpuJob(3).run(body, killed=[1])
