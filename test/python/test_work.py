"""Work: results, callbacks, await, and the life of arrays in flight."""

import asyncio
import gc
import queue
import threading
import weakref

import numpy as np

import rankwise as rw
from jobs import Job, eventually, raises


def release_when_told(group):
    """Rank 1's side: it joins an all_reduce only once rank 0 says so."""
    group.recv_object(0)
    group.all_reduce(np.ones(3))


def test_wait_returns_one_result_to_every_thread():
    def body(group):
        work = group.all_gather_object([group.rank], async_op=True)
        results = []
        threads = [threading.Thread(target=lambda: results.append(work.wait())) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert work.wait() == [[0], [1]]
        assert [result is work.wait() for result in results] == [True] * 4

    Job(2).run(body)


def test_callbacks(caplog):
    def body(group):
        if group.rank == 1:
            release_when_told(group)
            return group.barrier()
        seen = queue.Queue()
        work = group.all_reduce(np.ones(3), async_op=True)
        work.add_done_callback(lambda _: 1 / 0)
        work.add_done_callback(lambda done: seen.put((done.wait().tolist(), group.barrier())))
        assert seen.empty()
        group.send_object("go", 1)
        assert seen.get(timeout=60) == ([2, 2, 2], None)
        assert "ZeroDivisionError" in caplog.text
        work.add_done_callback(seen.put)
        assert seen.get_nowait() is work

    Job(2).run(body)


def test_await_leaves_the_event_loop_free():
    async def main(group):
        work = group.all_reduce(np.ones(3), async_op=True)
        with raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.02)
        asyncio.get_running_loop().call_later(0.02, group.send_object, "go", 1)
        assert (await work).tolist() == [2, 2, 2]
        with raises(rw.PeerLostError, ranks=[1]):
            await group.barrier(async_op=True)

    Job(2).run(lambda group: release_when_told(group) if group.rank else asyncio.run(main(group)))


def test_a_dropped_work_keeps_its_array_until_it_has_finished():
    def body(group):
        if group.rank == 1:
            release_when_told(group)
            return group.barrier()
        x = np.ones(3)
        alive = weakref.ref(x)
        group.all_reduce(x, async_op=True)
        del x
        gc.collect()
        assert alive() is not None
        group.send_object("go", 1)
        group.barrier()
        eventually(lambda: group.isend(1, 0) and alive() is None)

    Job(2).run(body)


def test_a_work_keeps_its_group_open():
    def body(world):
        assert world.split(0).all_reduce(1, async_op=True).wait() == 2

    Job(2).run(body)
