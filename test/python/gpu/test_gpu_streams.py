"""Stream order, the lives of buffers, and graphs."""

import asyncio
import gc
import sys
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, started
from gpus import GpuJob, cupy, held_up, only_doubles, up
from jobs import eventually, raises


def on_own_stream(body):
    def wrapped(group):
        with cupy().cuda.Stream(non_blocking=True):
            # Whatever is loaded on first use could wait for a stream that is held up.
            x = up(np.zeros(4))
            x[...] = started(group.all_reduce, blocking(group.all_reduce, up(np.zeros(4))))
            x.get()
            return body(group)

    return wrapped


@pytest.mark.parametrize("make", [blocking, started])
def test_a_call_follows_the_stream_and_the_host_runs_ahead(make):
    def body(group):
        x, late, seen = (up(np.full(4, value)) for value in (0.0, 1.0 + group.rank, 0.0))
        with held_up():
            x[...] = late
            for _ in range(3):
                assert make(group.all_reduce, x) is x
            seen[...] = x
            assert group.all_reduce(1) == 2
        assert seen.get().tolist() == [12] * 4

    GpuJob(2).run(on_own_stream(body))


def test_through_the_host_a_call_follows_the_stream():
    def body(group):
        x, late = up(np.zeros(4)), up(np.full(4, 1.0 + group.rank))
        with held_up():
            x[...] = late
            work = group.all_reduce(x, async_op=True)
            with raises(rw.TimeoutError, "still running"):
                work.wait(0.05)
        assert work.wait().get().tolist() == [3] * 4

    GpuJob(2, "tcp").run(on_own_stream(body))


def test_an_async_call_leaves_the_stream_free_and_wait_orders_the_current_one():
    def body(group):
        x, other = up(np.ones(4)), up(np.arange(4.0))
        if group.rank == 1:
            with held_up():
                work = group.all_reduce(x, async_op=True)
                group.recv_object(0)
        else:
            work = group.all_reduce(x, async_op=True)
            assert other.get()[3] == 3
            with raises(rw.TimeoutError, "still running"):
                work.wait(0.05)
            assert not work.done()
        with cupy().cuda.Stream(non_blocking=True):
            work.wait()
            other[...] = x
            if group.rank == 0:
                group.send_object("go on", 1)
            assert other.get().tolist() == [2] * 4
        eventually(work.done)

    GpuJob(2).run(on_own_stream(body))


class Foreign:
    """An array of a library whose work is on a stream that rankwise cannot know."""

    def __init__(self, array, stream):
        self.array, self.stream = array, stream
        self.dtype, self.device = array.dtype, array.device
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream):
        self.stream.synchronize()
        return self.array.__dlpack__(stream=stream)

    def __array_namespace__(self):
        return self

    def empty(self, shape, dtype, device):
        with self.stream:
            return Foreign(cupy().empty(shape, dtype), self.stream)

    def __setitem__(self, index, source):
        """The copy is late, as it would be behind other work."""
        with self.stream:
            hold = held_up()
            hold.__enter__()
            self.array[index] = source.array
        threading.Timer(0.05, hold.__exit__, [None] * 3).start()


@only_doubles
@pytest.mark.parametrize("make", [blocking, started])
def test_the_work_of_an_unknown_library_is_ordered_around_a_call(make):
    def body(group):
        stream = cupy().cuda.Stream(non_blocking=True)
        group.all_reduce(up(np.ones(1))).get()
        for step in (1, 2):
            x, total = up(np.full(4 * step, 1.0 + group.rank))[::step], up(np.zeros(4))
            group.barrier()
            if group.rank == 1:
                time.sleep(0.1)
            make(group.all_reduce, Foreign(x, stream), out=Foreign(total, stream))
            with stream:
                assert total.get().tolist() == [3] * 4

    GpuJob(2).run(body)


def test_barrier_callbacks_and_await_mean_that_the_gpu_has_finished():
    async def awaited(work):
        return await work

    def body(group):
        x, called = up(np.ones(4)), []
        with held_up():
            work = group.all_reduce(x, async_op=True)
            work.add_done_callback(called.append)
            barrier = group.barrier(async_op=True)
            with raises(rw.TimeoutError, "still running"):
                barrier.wait(0.05)
            assert not called
        barrier.wait()
        assert work.done()
        eventually(lambda: called == [work])
        assert asyncio.run(awaited(group.all_reduce(x, async_op=True))).get()[0] == 4

    GpuJob(2).run(on_own_stream(body))


@only_doubles
def test_buffers_live_until_the_gpu_has_finished_and_no_longer():
    """The double ends the process if a stream uses memory that was freed."""

    def body(group):
        x, y, total = (up(np.ones(200_000)) for _ in range(3))
        counts = [sys.getrefcount(each._layout) for each in (x, y)]
        with held_up():
            group.all_reduce(x, async_op=True)
            group.all_reduce(y)
            gc.collect()
            assert all(np.greater([sys.getrefcount(each._layout) for each in (x, y)], counts))
        eventually(lambda: [sys.getrefcount(each._layout) for each in (x, y)] == counts)
        for _ in range(20):
            work = group.all_reduce(up(np.ones(200_000)), out=total, async_op=True)
            group.all_reduce(up(np.ones(3)), async_op=True)
        assert work.wait().get()[-1] == 2

    GpuJob(2).run(on_own_stream(body))


@pytest.mark.parametrize("keep_graph", [False, True])
def test_a_graph_captures_and_replays_calls(keep_graph):
    kept = []

    def body(group):
        stream = cupy().cuda.get_current_stream()
        x, start = up(np.zeros(4)), up(np.full(4, 1.0 + group.rank))
        rows = up(np.zeros((2, 4)))
        group.all_to_all(rows, out=rows)
        group.all_gather(x, out=rows, async_op=True).wait()
        stream.begin_capture()
        group.all_reduce(x)
        group.all_gather(x, out=rows, async_op=True).wait()
        group.all_to_all(rows, out=rows)
        with raises(ValueError, "graph cannot capture", "sizes"):
            group.all_gather_v(x)
        graph = stream.end_capture()
        assert x.get().tolist() == [0] * 4

        x[...] = start
        for total in (3, 6, 12):
            graph.launch()
            assert rows.get().tolist() == [[total] * 4] * 2
        assert group.all_reduce(x).get()[0] == 24
        if keep_graph:  # NCCL cannot end before its graphs have, and closing must not hang on that.
            kept.append(graph)
        del graph

    GpuJob(2).run(on_own_stream(body))


@pytest.mark.parametrize(("backend", "why"), [("auto", "first GPU call"), ("tcp", "host memory")])
def test_what_a_graph_cannot_capture_is_refused(backend, why):
    def body(group):
        with cupy().cuda.Stream(non_blocking=True) as stream:
            x = up(np.ones(2))
            stream.begin_capture()
            with raises(ValueError, "graph cannot capture", why):
                group.all_reduce(x)
            stream.end_capture()
            assert group.all_reduce(x).get()[0] == 2

    GpuJob(2, backend).run(body)
