"""Collectives whose order is left to chance fail, and those that the program orders do not."""

import concurrent.futures
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, eventually, raises

ADVICE = "group for each"


def blocking(group, value):
    return group.all_reduce(np.full(1, value))[0]


def waited(group, value):
    return group.all_reduce(value, async_op=True).wait()


@pytest.mark.parametrize("first", [blocking, waited])
@pytest.mark.parametrize("second", [blocking, waited])
def test_two_threads_that_wait_on_one_group(backend, first, second):
    failed = context.Event()

    def body(group):
        if group.rank == 0:
            assert failed.wait(60)
            with raises(rw.MismatchError, ADVICE, ranks=[1]):
                group.barrier()
            return
        with concurrent.futures.ThreadPoolExecutor() as pool:
            calls = [pool.submit(first, group, 1.0), pool.submit(second, group, 2.0)]
            for call in calls:
                with raises(rw.MismatchError, ADVICE, ranks=[1]):
                    call.result()
        failed.set()

    Job(2, backend).run(body)


def test_a_wait_that_begins_behind_another_threads_blocking_call():
    failed = context.Event()

    def body(group):
        if group.rank == 0:
            assert failed.wait(60)
            return
        work = group.all_reduce(1.0, async_op=True)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            other = pool.submit(blocking, group, 2.0)
            time.sleep(0.2)  # Either order must fail. This makes the rarer one likely.
            for wait in (work.wait, other.result):
                with raises(rw.MismatchError, ADVICE, ranks=[1]):
                    wait()
        failed.set()

    Job(2).run(body)


def test_a_callback_that_overlaps_a_blocking_call():
    def body(group):
        if group.rank == 1:
            assert ready.wait(60)
            group.send(1.0, 0)
            eventually(group._handle.failed)
            return
        seen = concurrent.futures.Future()

        def callback(_):
            with raises(rw.MismatchError, ADVICE):
                group.barrier()
            seen.set_result(True)

        group.irecv(np.ones(1), 1).add_done_callback(callback)
        ready.set()
        with raises(rw.MismatchError, ADVICE, ranks=[0]):
            group.barrier()
        assert seen.result(60)

    ready = context.Event()
    Job(2).run(body)


def test_threads_that_take_turns_or_have_a_group_each():
    def body(world):
        groups = [world.split(0) for _ in range(3)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for turn in range(20):
                assert pool.submit(blocking, world, turn).result() == 2 * turn
                assert blocking(world, turn) == 2 * turn

            def loop(index):
                return {call(groups[index], index) for call in [blocking, waited] * 100}

            assert list(pool.map(loop, range(3))) == [{0}, {2}, {4}]

            # One thread orders the calls, and any may wait for them.
            works = [world.all_reduce(turn, async_op=True) for turn in range(20)]
            assert list(pool.map(rw.Work.wait, works)) == list(range(0, 40, 2))

    Job(2).run(body)


def test_a_group_of_one_rank_has_no_order_to_keep():
    def body(group):
        threads = [
            threading.Thread(target=lambda: [group.barrier() for _ in range(500)]) for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert group.history()[-1].number == 1500

    Job(1).run(body)
