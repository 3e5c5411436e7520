"""A receive that is cancelled leaves its message for the next one."""

import asyncio

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, eventually, raises


@pytest.mark.parametrize("src", [1, rw.ANY_SOURCE])
@pytest.mark.parametrize("limit", [0, 0.02], ids=["before it begins", "later"])
def test_an_await_that_times_out(backend, src, limit):
    async def poll(group, seconds):
        room = np.zeros(1)
        try:
            await asyncio.wait_for(group.irecv(room, src), seconds)
        except asyncio.TimeoutError:
            return None
        return room[0]

    def body(group):
        if group.rank == 0:
            assert asyncio.run(poll(group, limit)) is None
        group.barrier()
        if group.rank == 1:
            group.send(42.0, 0)
        else:
            assert asyncio.run(poll(group, 60)) == 42
        group.barrier()

    Job(2, backend).run(body)


def test_a_receive_goes_on_while_another_task_awaits_it():
    async def main(group):
        room = np.zeros(1)
        work = group.irecv(room, 1)
        kept, dropped = asyncio.ensure_future(work), asyncio.ensure_future(work)
        await asyncio.sleep(0)
        unstarted = asyncio.ensure_future(work)
        dropped.cancel()
        unstarted.cancel()
        await asyncio.gather(dropped, unstarted, return_exceptions=True)
        group.barrier()
        return await kept, room[0]

    def body(group):
        if group.rank == 0:
            assert asyncio.run(main(group)) == (1, 42)
        else:
            group.barrier()
            group.send(42.0, 0)

    Job(2).run(body)


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("dtype", ["<i8", ">i8"])
def test_a_message_that_has_arrived_goes_back_in_its_place(backend, count, dtype):
    def body(group):
        if group.rank == 1:
            for work in [group.isend(np.full(count, number), 0) for number in (1, 2, 3)]:
                work.wait()
            return
        works = [group.irecv(np.zeros(count, dtype), 1) for _ in range(2)]
        eventually(works[1].done)
        assert [work.cancel() for work in works * 2] == [True, True, False, False]
        with raises(rw.AbortedError, "cancelled"):
            works[0].wait()
        for number in (1, 2, 3):
            room = np.zeros(count, int)
            group.recv(room, 1)
            assert (room == number).all()

    Job(2, backend).run(body)


def test_no_message_is_lost_whenever_the_cancellation_comes():
    async def receive_all(group):
        received = []
        while len(received) < 300:
            room = np.zeros(3000, int)
            task = asyncio.ensure_future(group.irecv(room, 1))
            await asyncio.sleep(len(received) % 3 * 1e-4)
            task.cancel()
            (outcome,) = await asyncio.gather(task, return_exceptions=True)
            if outcome == 1:
                received.append(room[-1])
            elif len(received) % 2:
                group.recv(room, 1)
                received.append(room[-1])
            else:
                await group.irecv(room, 1)
                received.append(room[-1])
        return received

    def body(group):
        if group.rank == 0:
            assert asyncio.run(receive_all(group)) == list(range(300))
        else:
            for number in range(300):
                group.send(np.full(3000, number), 0)

    Job(2).run(body)


def test_what_is_not_withdrawn():
    async def shielded(work):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.shield(work), 0.01)
        sent = rw.isend(np.ones(100_000), 0)
        assert not sent.cancel()
        assert await work == 0

    def body(group):
        receive = group.irecv(np.zeros(100_000), 0)
        asyncio.run(shielded(receive))
        assert not receive.cancel()
        assert not group.barrier(async_op=True).cancel()

    Job(1).run(body)
