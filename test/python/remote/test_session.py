"""One suite for every kind of Session."""

import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import os
import pickle
import threading
import time
import weakref

import numpy as np
import pytest

import rankwise as rw
from jobs import eventually, raises
from sessions import IN_PROCESSES, KINDS

every_kind = pytest.mark.parametrize("with_session", KINDS)


@every_kind
def test_ids_groups_and_state(with_session):
    def describe():
        me = rw.worker()
        first_here = rw.all_gather_object(os.uname().nodename).index(os.uname().nodename)
        me.state["id"] = me.id
        return (
            (me.id, rw.get_rank(), me.group.rank, first_here + me.local_id),
            (rw.get_world_size(), rw.all_reduce(me.id), rw.is_distributed(), me.device[:3]),
            (me.subgroup.all_gather_object(me.id), rw.get_local_rank() == me.local_id),
        )

    def body(session):
        assert (session.num_workers, session.num_groups) == (4, 2)
        device = "cud" if rw._native.count_gpus() else "cpu"
        assert session.submit_sync(describe) == [
            ((n,) * 4, (4, 6, True, device), ([n & 2, n | 1], True)) for n in range(4)
        ]
        futures = session.submit(lambda a, fn: rw.worker().state["id"] + a + fn, 10, fn=100)
        assert [each.result() for each in futures] == [110, 111, 112, 113]
        with raises(rw.Error, "only in a task"):
            rw.worker()

    with_session(body, 4, num_groups=2)


@every_kind
def test_tasks_from_many_threads_run_once_and_in_one_order(with_session):
    def record(number):
        rw.worker().state.setdefault("order", []).append(number)
        return rw.all_reduce(number)

    def body(session):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            futures = list(pool.map(lambda n: session.submit(record, n), range(200)))
        assert [[f.result() for f in each] for each in futures] == [[2 * n] * 2 for n in range(200)]
        first, second = session.submit_sync(lambda: rw.worker().state["order"])
        assert first == second and sorted(first) == list(range(200))

    with_session(body, 2)


@every_kind
def test_refs(with_session, tmp_path):
    def at_gate():
        while not (tmp_path / "open").exists():
            time.sleep(0.002)
        return rw.worker().id

    def watched():
        x = np.ones(3)
        weakref.finalize(x, (tmp_path / f"freed{rw.worker().id}").touch)
        return x

    def body(session):
        ref = session.call(at_gate)
        for _ in range(50):  # None of these can have run yet.
            ref = session.call(lambda nested, step: nested["x"][0] + step, {"x": [ref]}, step=2)
        (tmp_path / "open").touch()
        assert (ref.get(), ref.get(worker=1)) == (100, 101)

        x = np.arange(1 << 20)
        whole, rows, blocks = session.put(x), session.scatter(x.reshape(2, -1)), session.scatter(x)
        x[:] = 0
        session.call(lambda x: x.__iadd__(rw.worker().id), whole)
        assert [whole.get(n)[-1] for n in (0, 1)] == [x.size - 1, x.size]
        assert rows.get(1).shape == blocks.get(1).shape and rows.get(1)[0] == x.size // 2
        assert session.submit_sync(str.upper, session.scatter(["a", "b"])) == ["A", "B"]
        with raises(ValueError, "3 rows", "2 workers"):
            session.scatter(np.ones(3))
        with raises(TypeError, "not dict"):
            session.scatter({"a": 1, "b": 2})
        with raises(ValueError, "no worker 2"):
            ref.get(2)

        ref = session.call(watched)
        session.sync()
        assert not list(tmp_path.glob("freed*"))
        gc.disable()
        with contextlib.suppress(ZeroDivisionError):
            session.submit_sync(lambda _: 1 / 0, ref)
        del ref
        eventually(lambda: len(list(tmp_path.glob("freed*"))) == 2)

    with_session(body, 2)


@every_kind
def test_messages_arrive_in_order_and_before_the_result(with_session):
    got = [[], []]

    def talk():
        me = rw.worker()
        helper = threading.Thread(target=lambda: [me.send(number) for number in range(5000)])
        helper.start()
        helper.join()
        rw.worker().send(x := np.full(3 << 20, rw.worker().id))
        x[:] = 9
        rw.worker().send(None)

    def body(session):
        session.submit_sync(talk)
        for worker, (*numbers, x, last) in enumerate(got):
            assert numbers == list(range(5000)) and (x == worker).all() and last is None

    with_session(body, 2, on_message=lambda worker, message: got[worker].append(message))


@every_kind
def test_a_task_that_raises_frees_the_others_and_leaves_the_session_whole(with_session):
    def set_up():
        me = rw.worker()
        me.state.update(group=me.group, mesh=rw.Mesh("a=2,b=2"))

    def fail(wait):
        if rw.worker().id == 2:
            raise ValueError("only this one")
        wait(rw.worker())

    def sums():
        me = rw.worker()
        return [g.all_reduce(1) for g in (me.state["group"], me.subgroup, me.state["mesh"]["a"])]

    def swallow():
        with contextlib.suppress(rw.MismatchError):
            rw.worker().subgroup.all_reduce(np.ones(1 + (rw.get_rank() == 3)))

    waits = [
        lambda me: rw.barrier(),
        lambda me: me.subgroup.barrier(),
        lambda me: me.state["mesh"]["a"].barrier(),
        lambda me: rw.recv_object(2),
        lambda me: rw.send_object("never received", 2),
        lambda me: time.sleep(0.05),
    ]

    def body(session):
        session.submit_sync(set_up)
        for wait in waits:
            with raises(ValueError, "only this one", "On worker 2", "raise ValueError("):
                session.submit_sync(fail, wait)
            assert session.submit_sync(sums) == [[4, 2, 2]] * 4
        # The same with later tasks queued already.
        queued = [(session.submit(fail, wait), session.submit(sums)) for wait in waits]
        for failing, following in queued:
            assert type(failing[2].exception()) is ValueError
            assert [each.result() for each in following] == [[4, 2, 2]] * 4
        with raises(rw.AbortedError, "only this one", ranks=[2]):
            queued[0][0][0].result()
        with raises(rw.MismatchError):
            session.submit_sync(lambda: rw.all_reduce(np.ones(1 + rw.get_rank())))
        session.submit_sync(swallow)
        assert session.submit_sync(sums) == [[4, 2, 2]] * 4
        with raises(rw.rpc.RemoteError, "SystemExit"):
            session.submit_sync(lambda: (rw.worker().group.close(), exit()))
        with raises(TypeError, "pickle"):
            session.submit_sync(threading.Lock)
        assert session.submit_sync(sums) == [[4, 2, 2]] * 4

    with_session(body, 4, num_groups=2)


@every_kind
def test_the_default_group_of_a_task_is_the_workers_for_every_call(with_session):
    def recover():
        me = rw.worker()
        assert rw.init_process_group() is me.group
        with raises(rw.Error, "rw.Group"):
            rw.init_process_group(world_size=1)
        rw.destroy_process_group()
        if me.id == 1:
            me.group.abort()
            return me.group.close()
        with raises(rw.AbortedError, ranks=[1]):
            rw.barrier()
        assert rw.shrink() is me.group
        return rw.get_rank(), rw.get_world_size(), rw.all_gather_object(me.id)

    def fail_after_shrinking():
        rw.shrink()
        return rw.barrier() if rw.get_rank() else 1 / 0

    def body(session):
        for _ in range(2):
            first, second, third = ((rank, 3, [0, 2, 3]) for rank in range(3))
            assert session.submit_sync(recover) == [first, None, second, third]
            assert session.submit_sync(rw.all_reduce, 1) == [4] * 4
            errors = [type(each.exception()) for each in session.submit(fail_after_shrinking)]
            assert errors == [ZeroDivisionError] + [rw.AbortedError] * 3
            assert session.submit_sync(rw.all_reduce, 1) == [4] * 4

    with_session(body, 4)


@pytest.mark.parametrize("with_session", KINDS[:2])
def test_the_groups_checks_hold_in_tasks_and_the_session_goes_on(with_session):
    def transposed():
        rw.all_reduce(np.ones((3, 2) if rw.get_rank() else (2, 3)))

    def goes_on_after_a_refusal():
        with contextlib.suppress(TypeError):
            return rw.all_gather_object(threading.Lock() if rw.get_rank() else "first")

    def cancels_a_receive():
        async def poll():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(rw.irecv(np.zeros(1), 1), 0.01)

        if rw.get_rank() == 0:
            asyncio.run(poll())

    def message():
        x = np.full(1, 42.0 * rw.get_rank())
        rw.send(x, 0) if rw.get_rank() else rw.recv(x, 1)
        return x[0]

    def body(session):
        for task, words in [(transposed, "(3, 2)"), (goes_on_after_a_refusal, "cannot pickle")]:
            with raises(rw.MismatchError, words):
                session.submit_sync(task)
            assert session.submit_sync(rw.all_gather_object, "next") == [["next"] * 2] * 2
        session.submit_sync(cancels_a_receive)
        assert session.submit_sync(message) == [42, 42]

    with_session(body, 2)


@every_kind
def test_a_failure_costs_no_message_of_a_group_that_it_did_not_touch(with_session):
    def send():
        if rw.worker().id == 0:
            rw.worker().subgroup.send_object("early", 1)

    def receive():
        me = rw.worker()
        if me.id == 0:
            me.subgroup.send_object("late", 1)
        return [me.subgroup.recv_object(0) for _ in range(2)] if me.id == 1 else None

    def body(session):
        session.submit_sync(send)
        with raises(ZeroDivisionError):
            session.submit_sync(lambda: 1 / (3 - rw.worker().id))
        assert session.submit_sync(receive)[1] == ["early", "late"]

    with_session(body, 4, num_groups=2)


@every_kind
def test_an_error_behind_a_ref_is_raised_once_it_matters(with_session):
    def fail(text):
        return rw.barrier() if rw.worker().id == 0 else {}[text]

    def body(session):
        derived = session.call(abs, session.call(fail, "first"))
        with raises(KeyError, "first"):
            derived.get(0)
        with raises(KeyError, "first"):
            session.submit_sync(abs, derived)
        session.sync()
        session.call(fail, "second")
        with raises(KeyError, "second"):
            session.sync()
        session.sync()

    with_session(body, 2)


@every_kind
def test_what_cannot_be_sent_is_refused(with_session):
    def body(session):
        ref = session.put(1)
        for misuse in (pickle.dumps, copy.copy, lambda s: s.submit(lambda: s)):
            with raises(TypeError, "a Session cannot be pickled"):
                misuse(session)
        with raises(TypeError, "a Ref cannot be pickled"):
            pickle.dumps(ref)
        with rw.Session.threads(1) as other, raises(ValueError, "another Session"):
            other.submit(abs, ref)
        with raises(TypeError, "must be callable"):
            session.submit(ref)
        with raises(ValueError, "max_message_bytes is 100000"):
            session.scatter([b"", bytes(100_001)])
        with raises(ValueError, "max_message_bytes is 100000", "On worker 0"):
            session.submit_sync(bytes, 100_001)
        with raises(rw.Error, "no on_message"):
            session.submit_sync(lambda: rw.worker().send(1))
        assert session.submit_sync(rw.all_reduce, ref) == [2, 2]

    with_session(body, 2, max_message_bytes=100_000)


@every_kind
def test_shutdown_finishes_short_tasks_and_ends_stuck_ones(with_session):
    def body(session):
        short = session.submit(lambda: time.sleep(0.1) or 1)
        stuck = session.submit(lambda: rw.recv_object() if rw.get_rank() else time.sleep(1000))
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(session.shutdown, [2, 2]))
        assert [each.result(0) for each in short] == [1, 1]
        assert [type(each.exception(0)) for each in stuck] == [rw.AbortedError] * 2
        with raises(rw.AbortedError, "shut down"):
            session.submit(abs, 1)

    with_session(body, 2)


@pytest.mark.parametrize("with_session", IN_PROCESSES)
def test_a_dead_worker_fails_every_pending_future(with_session, request):
    def task():
        if rw.worker().id == 3:
            time.sleep(0.2)
            os.kill(os.getpid(), 9)
        rw.barrier() if rw.worker().id else time.sleep(1000)

    def body(session):
        ref = session.call(rw.get_rank)
        # Of attached ranks, it is the launcher that reports the signal.
        told = ["worker 3"] + ["was killed by SIGKILL"] * ("attached" not in request.node.name)
        for future in session.submit(task) + session.submit(abs, 1):
            with raises(rw.PeerLostError, *told, ranks=[3]):
                future.result()
            assert ref.get(1) == 1
        with raises(rw.PeerLostError, *told):
            session.sync()

    with_session(body, 4, killed=[3])
