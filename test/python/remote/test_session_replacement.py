"""Session.replace_workers."""

import concurrent.futures
import gc
import os
import signal
import time

import pytest

import rankwise as rw
import sessions
from command_line import PATIENCE
from jobs import die, eventually, raises
from ports import reserved_port
from sessions import TOKEN, alive, in_own_process, node


def kill(session, *workers):
    pids = session.submit_sync(os.getpid)
    for worker in workers:
        os.kill(pids[worker], signal.SIGKILL)
    return pids


@pytest.mark.parametrize("with_session", sessions.STARTING_PROCESSES)
def test_the_survivors_keep_their_state_and_values_and_the_lost_values_say_so(with_session):
    def prepare():
        me = rw.worker()
        me.state.update(world=me.group, pair=me.group.split(me.id % 2), id=me.id)

    def use_groups():
        me = rw.worker()
        pair = me.state["pair"].all_reduce(me.id) if me.id % 2 == 0 else None
        return me.state.get("world", me.group).all_reduce(1), me.subgroup.all_reduce(me.id), pair

    def body(session):
        session.submit_sync(prepare)
        pids, ref = session.submit_sync(os.getpid), session.scatter([10, 11, 12, 13])
        cut_short = session.call(lambda: die() if rw.get_rank() == 3 else rw.all_reduce(1))
        with raises(rw.PeerLostError, "worker 3", ranks=[3]):
            session.sync()

        assert session.replace_workers() == [3]
        session.sync()
        now = session.submit_sync(os.getpid)
        assert now[:3] == pids[:3] and now[3] != pids[3]
        assert session.submit_sync(lambda: rw.worker().state.get("id")) == [0, 1, 2, None]
        assert session.submit_sync(use_groups) == [(4, 1, 2), (4, 1, None), (4, 5, 2), (4, 5, None)]
        with raises(rw.Error):
            session.submit_sync(lambda: rw.get_rank() == 1 and rw.worker().state["pair"].barrier())

        assert [ref.get(worker) for worker in range(3)] == [10, 11, 12]
        told = "value of this Ref was lost", "worker 3", f"pid {pids[3]}) was killed by SIGKILL"
        with raises(rw.PeerLostError, *told, ranks=[3]):
            ref.get(3)
        with raises(rw.PeerLostError, *told, ranks=[3]):
            session.submit_sync(rw.all_reduce, ref)
        assert session.submit(abs, ref)[2].result() == 12
        with raises(rw.PeerLostError):
            cut_short.get(0)
        assert session.submit_sync(rw.all_reduce, session.put(2)) == [8] * 4
        assert session.submit_sync(lambda: rw.Group().all_reduce(1)) == [4] * 4

    with_session(body, 4, num_groups=2)


def test_again_and_again_also_before_the_loss_is_known_and_nothing_piles_up():
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    def body(session):
        assert session.replace_workers() == []
        first_ref, first_pids, counts = session.put(1), session.submit_sync(os.getpid), []
        for victims in ([0], [0, 1], [1], [0]):
            kill(session, *victims)
            assert session.replace_workers() == victims
            assert session.submit_sync(rw.all_reduce, 1) == [3] * 3
            counts.append((held(), session.submit_sync(held)[2]))
        eventually(lambda: held() <= counts[0][0] and session.submit_sync(held)[2] <= counts[0][1])
        with raises(rw.PeerLostError, f"pid {first_pids[0]})"):
            first_ref.get(0)

    sessions.processes(body, 3)


def test_a_survivor_that_is_still_in_a_task_is_named_and_waited_for(tmp_path):
    def task():
        if rw.get_rank() == 0:
            die()
        eventually((tmp_path / "go").exists)

    def body(session):
        with raises(rw.PeerLostError):
            session.submit_sync(task)
        with raises(rw.TimeoutError, "no new process has connected for worker 0", ranks=[0]):
            session.replace_workers(0)
        eventually(session._controller.registry.arrived)
        with raises(rw.TimeoutError, "still running on worker 1", ranks=[1]):
            session.replace_workers(0)
        (tmp_path / "go").touch()
        assert session.replace_workers() == [0]
        assert session.submit_sync(rw.all_reduce, 1) == [2, 2]

    sessions.processes(body, 2)


def test_a_loss_while_the_groups_form_leaves_room_for_another_attempt():
    def die_when_forming():
        if rw.get_rank() == 1:
            from rankwise._session.executor import Executor

            Executor._join = lambda *_: die()

    def body(session):
        session.submit_sync(die_when_forming)
        kill(session, 0)
        with raises(rw.PeerLostError, "while workers were being replaced", ranks=[1]):
            session.replace_workers()
        assert session.replace_workers(PATIENCE / 4) == [0, 1]
        assert session.submit_sync(rw.all_reduce, 1) == [3] * 3

    sessions.processes(body, 3)


def test_a_replacement_that_cannot_start_is_reported(tmp_path):
    def body():
        os.environ["PYTHONPATH"] += f":{tmp_path}"
        (tmp_path / "sitecustomize.py").write_text(
            f"import os\nif os.path.exists('{tmp_path}/broken'): os._exit(7)"
        )
        with rw.Session.processes(1) as session:
            (tmp_path / "broken").touch()
            kill(session, 0)
            with raises(rw.PeerLostError, "replacement", "exited with code 7", ranks=[0]):
                session.replace_workers()
            (tmp_path / "broken").unlink()
            assert session.replace_workers() == [0]

    in_own_process(body)


@pytest.mark.slow
def test_a_stopped_worker_is_killed_and_replaced():
    def body():
        os.environ["RANKWISE_HEARTBEAT_TIMEOUT"] = "2"
        with rw.Session.processes(2) as session:
            os.kill(pid := session.submit_sync(os.getpid)[1], signal.SIGSTOP)
            assert session.replace_workers(20) == [1]
            assert session.submit_sync(rw.all_reduce, 1) == [2, 2] and not alive(pid)

    in_own_process(body)


def test_a_new_node_takes_a_lost_ones_place_and_the_controller_restarts_its_own():
    def body():
        address = f"127.0.0.1:{(port := reserved_port())}"
        with node(address) as first, rw.Session.listen(2, 1, "127.0.0.1", port, TOKEN) as session:
            ref = session.call(rw.get_rank)
            session.sync()
            first.kill()
            with raises(rw.PeerLostError):
                session.submit_sync(time.sleep, 0.2)
            with raises(rw.TimeoutError, "`rankwise worker` has come in place of node 1"):
                session.replace_workers(0.1)
            with node(address) as second:
                assert session.replace_workers() == [1]
                assert ref.get(0) == 0
                with raises(rw.PeerLostError, "was lost", "lost node 1"):
                    ref.get(1)
                own, other = session.submit_sync(os.getppid)
                os.kill(own, signal.SIGKILL)
                eventually(session._controller.registry.loss)
                assert session.replace_workers() == [0]
                assert session.submit_sync(rw.all_reduce, 1) == [2, 2]
                session.shutdown()
                assert (other, second.wait(PATIENCE)) == (second.pid, 0)

    in_own_process(body)


@pytest.mark.slow
def test_a_shutdown_ends_the_wait_for_a_node():
    def body():
        address = f"127.0.0.1:{(port := reserved_port())}"
        with node(address) as other, rw.Session.listen(2, 1, "127.0.0.1", port, TOKEN) as session:
            other.kill()
            eventually(session._controller.registry.loss)
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                replacing = pool.submit(session.replace_workers)
                eventually(replacing.running)
                session.shutdown(0)
                with raises(rw.AbortedError, "shut down"):
                    replacing.result(PATIENCE)

    in_own_process(body)


def test_attached_ranks_cannot_be_replaced_and_threads_need_not_be():
    def attached(session):
        kill(session, 1)
        with raises(rw.Error, "worker 1", "cannot be replaced", "Session.processes", ranks=[1]):
            session.replace_workers()

    def threads(session):
        assert session.replace_workers() == []

    sessions.attached(attached, 2, killed=[1])
    sessions.threads(threads, 2)
