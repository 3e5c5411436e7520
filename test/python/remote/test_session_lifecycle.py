"""How Sessions start and end."""

import concurrent.futures
import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import rankwise as rw
import sessions
from command_line import PATIENCE, environment, rankwise
from jobs import eventually, raises
from ports import reserved_port
from sessions import TOKEN, alive, in_own_process, node, stopped
from strangers import listening_ports, send_a_trap


def test_a_script_without_a_guard_runs_once_and_its_modules_reach_the_workers(tmp_path):
    (tmp_path / "beside.py").write_text("def triple(x): return 3 * x")
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
        import dataclasses, functools, beside, rankwise as rw
        print("started", flush=True)
        @dataclasses.dataclass
        class Point:
            x: int
        @functools.cache
        def count(n): return n and 1 + count(n - 1)
        def task(): return Point(beside.triple(count(rw.worker().id)))
        session = rw.Session.processes(2)
        assert session.submit_sync(task) == [Point(0), Point(3)]
        session.call(lambda: 1 / 0)
        session.submit(lambda: rw.get_rank() and print("at exit"))
        """)
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in ("beside", "random", "argparse"):
        (elsewhere / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    command = [sys.executable, tmp_path / "main.py"]
    ran = subprocess.run(
        command, cwd=elsewhere, env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert (ran.returncode, ran.stdout) == (0, "started\nat exit\n")
    assert ran.stderr.startswith("a task behind a Ref raised") and "ZeroDivisionError" in ran.stderr


PICKLING_TASKS = """
import dataclasses, enum, pickle, rankwise as rw
@dataclasses.dataclass
class Score:
    value: int
class Outer:
    class Color(enum.Enum):
        RED = 1
    class Inner: pass
def main(): return "a name that the worker's own program has too"
def gather(): return [each.value for each in rw.all_gather_object(Score(rw.get_rank()))]
def keep(value): rw.worker().state["kept"] = value
def save(): return pickle.dumps(rw.worker().state["kept"])
with rw.Session.{start} as session:
    assert session.submit_sync(gather) == [[0, 1]] * 2
    session.call(keep, (Score(3), Outer.Color.RED, Outer.Inner, {function}))
    for saved in session.submit_sync(save):
        assert pickle.loads(saved) == (Score(3), Outer.Color.RED, Outer.Inner, {function})
    class Score:
        def __init__(self, value): self.value = -value
    assert session.submit_sync(gather) == [[0, -1]] * 2
print("done")
"""


@pytest.mark.parametrize("start", ["threads(2)", "processes(2)", "attach()"])
def test_a_task_can_pickle_what_the_script_defines(tmp_path, start):
    source = PICKLING_TASKS.format(start=start, function="main" if "proc" in start else None)
    (script := tmp_path / "main.py").write_text(source)
    ran = rankwise("run", "-n", 2 if start == "attach()" else 1, script)
    assert (ran.stdout, ran.stderr) == ("done\n", "")


def test_a_task_behind_a_ref_that_the_shutdown_cuts_short_is_reported(caplog):
    def body():
        with rw.Session.threads(1) as session:
            session.call(rw.recv_object)
            session.shutdown(0.1)
        assert "a task behind a Ref raised" in caplog.text and "shut down" in caplog.text

    in_own_process(body)


def test_a_task_that_was_interrupted_in_mid_send_is_not_run_on_changed_arguments():
    def note(x):
        rw.worker().state["seen"] = rw.all_gather_object(np.unique(x).tolist())

    def body(session):
        x = np.zeros(64 << 20, np.uint8)  # It is more than the sockets hold.
        with stopped(session.submit_sync(os.getpid)[1]):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with raises(KeyboardInterrupt):
                session.submit(note, x)
            x[:] = 1
        assert session.submit_sync(lambda: rw.worker().state) == [{}, {}]
        assert session.submit_sync(rw.all_reduce, 1) == [2, 2]

    sessions.processes(body, 2)


def test_an_interactive_interpreter():
    lines = "import rankwise as rw\ns = rw.Session.processes(2)\ndef f(): return rw.get_rank()\n\n"
    options = {"env": environment(), "capture_output": True, "text": True, "timeout": PATIENCE}
    ran = subprocess.run([sys.executable, "-i"], input=lines + "s.submit_sync(f)\n", **options)
    assert ran.stdout == "[0, 1]\n"


def test_workers_end_when_the_controller_is_killed():
    source = """
        import ctypes, os, subprocess, time, rankwise as rw
        session = rw.Session.processes(2)
        pids = session.submit_sync(lambda: (os.getpid(), subprocess.Popen(["sleep", "1000"]).pid))
        session.submit(lambda: rw.get_rank() and ctypes.PyDLL(None).sleep(1000))  # With the GIL.
        print(*pids[0], *pids[1], flush=True)
        time.sleep(1000)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as controller:
        try:
            pids = controller.stdout.readline().split()
            assert len(pids) == 4 and all(alive(int(pid)) for pid in pids)
        finally:
            controller.kill()
    eventually(lambda: not any(alive(int(pid)) for pid in pids))


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_dropped_session_leaves_nothing_behind(kind):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    def body():
        make = getattr(rw.Session, kind)
        with make(1) as first:  # It starts what lasts, such as the futures' thread.
            first.submit(abs, 1)
        time.sleep(0.2)
        before = held()
        futures = make(2, on_message=print).submit(lambda: time.sleep(0.1) or os.getpid())
        pids = {each.result() for each in futures} - {os.getpid()}
        del futures
        eventually(lambda: all(map(int.__le__, held(), before)) and not any(map(alive, pids)))

    in_own_process(body)


def test_ctrl_c_reaches_only_the_controller_and_the_session_goes_on():
    def body(session):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            session.submit_sync(lambda: time.sleep(0.6) or 1 / rw.get_rank())
        assert session.submit_sync(rw.all_reduce, 1) == [2, 2]
        assert os.getsid(0) not in session.submit_sync(os.getsid, 0)

    sessions.processes(body, 2)


def test_on_message_may_take_the_message_alone_and_may_raise(caplog):
    def body():
        def on_message(message):
            got.append(message)
            session.sync()

        got = []
        with rw.Session.threads(1, on_message=on_message) as session:
            session.submit_sync(lambda: [rw.worker().send(each) for each in "ab"])
        assert got == ["a", "b"] and caplog.text.count("Error: on_message cannot wait") == 2

    in_own_process(body)


def test_on_message_may_submit_while_the_queue_is_full():
    def body():
        def on_message(_):
            futures.extend(session.submit(abs, -1))
            with raises(rw.Error, "on_message cannot wait"):
                futures[0].result()
            futures.append(None)

        futures = []
        with rw.Session.threads(1, on_message=on_message, max_message_bytes=1 << 16) as session:
            session.submit(lambda: time.sleep(1) or rw.worker().send(1))
            refs = [session.put(number) for number in range(5000)]
            assert (futures[0].result(), futures[1], refs[-1].get()) == (1, None, 4999)
            del refs
            assert session.submit_sync(lambda: len(rw.worker()._values)) == [0]

    in_own_process(body)


def test_bad_options_start_nothing():
    def body():
        for kind, make, *words in [
            (ValueError, lambda: rw.Session.processes(0), "must be 1 or more"),
            (ValueError, lambda: rw.Session.processes(3, num_groups=2), "does not divide 3"),
            (ValueError, lambda: rw.Session.threads(1, backend="mpi"), '"mpi" is not a backend'),
            (TypeError, lambda: rw.Session.threads(1, on_message=[]), "callable"),
            (TypeError, lambda: rw.Session.threads(1, groups=2), "'groups'"),
            (ValueError, lambda: rw.Session.listen(2, 1, "127.0.0.1", 0, TOKEN), "port=0"),
            (TypeError, rw.Session, "Session.threads"),
        ]:
            with raises(kind, *words):
                make()
        assert threading.active_count() == 1

    in_own_process(body)


def refused(address, *flags, **options):
    with node(address, *flags, **options) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode != 0
    return errors


def test_nodes_get_the_positions_that_they_ask_for_and_strangers_get_none(tmp_path):
    def body():
        address = f"127.0.0.1:{(port := reserved_port())}"
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            forming = pool.submit(rw.Session.listen, 3, 1, "127.0.0.1", port, TOKEN, timeout=60)
            unplaced = stack.enter_context(node(address))
            eventually(lambda: ("127.0.0.1", port) in listening_ports())
            send_a_trap(port, tmp_path / "sprung", handler="node")
            assert "different token" in refused(address, token="wrong")
            assert "Set RANKWISE_TOKEN" in refused(address, token=" ")
            assert "must have 1 workers" in refused(address, "-n", 2)
            assert "last node is 2" in refused(address, "--node-rank", 3)
            placed = stack.enter_context(node(f" {address} ", "--node_rank", 1, token=f"{TOKEN}\r"))
            with forming.result() as session:
                assert session.submit_sync(os.getppid)[1:] == [placed.pid, unplaced.pid]
                assert "there already" in refused(address)
                placed.terminate()
                with raises(rw.PeerLostError, "lost", ranks=[1]):
                    session.submit_sync(time.sleep, 60)
            assert (placed.wait(PATIENCE), unplaced.wait(PATIENCE)) == (128 + signal.SIGTERM, 0)
        assert not (tmp_path / "sprung").exists()

    in_own_process(body)


def test_a_missing_node_or_controller_is_named():
    def body():
        port = reserved_port()
        with raises(rw.RendezvousError, "of 2 nodes came"):
            rw.Session.listen(2, 1, "127.0.0.1", port, TOKEN, timeout=1)
        assert "cannot reach the controller" in refused(f"127.0.0.1:{port}", "--join-timeout", 0)
        assert "expected HOST:PORT" in refused("127.0.0.1")

    in_own_process(body)


DRIVER = """
import rankwise as rw
{before}
def task():
    if rw.worker().state.setdefault("calls", []).append(1) or rw.worker().state["calls"] == [1]:
        rw.Mesh()["pp"].all_reduce(1 // rw.get_rank())
    return rw.worker().group.global_ranks[rw.get_rank()], rw.Mesh()["pp"].all_reduce(1)
print("script")
with rw.Session.attach() as session:
    assert type(session.submit(task)[0].exception()) is ZeroDivisionError
    print(session.submit_sync(task), session.submit_sync(lambda: rw.Mesh()["dp"].all_reduce(1)))
"""


@pytest.mark.parametrize("before", ["", "rw.init_process_group(); rw.Mesh()"])
def test_drive_runs_the_script_on_the_first_rank_of_each_pipeline(tmp_path, before):
    (script := tmp_path / "main.py").write_text(DRIVER.format(before=before))
    ran = rankwise("run", "-n", 4, "--mesh", "dp=2,pp=2", "--drive", " PP", script)
    results = ["[(0, 2), (1, 2)] [2, 2]", "[(2, 2), (3, 2)] [2, 2]"]
    assert (sorted(ran.stdout.splitlines()), ran.stderr) == ([*results, "script", "script"], "")


def test_serving_ranks_import_what_the_script_does(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "utils.py").write_text("WHERE = 'here'")
    (tmp_path / "app/utils.py").write_text("WHERE = 'app'")
    (tmp_path / "app/main.py").write_text(
        "import rankwise as rw, utils\n"
        "try: rw.Session.attach(backend='gloo')\n"
        "except ValueError as error: assert 'RANKWISE_BACKEND' in str(error)\n"
        "print(rw.Session.attach().submit_sync(lambda: utils.WHERE))"
    )
    ran = rankwise("run", "-n", 2, "--mesh", "pp=2", "--drive", "pp", "app/main.py", cwd=tmp_path)
    assert ran.stdout == "['app', 'app']\n"


def test_without_drive_every_rank_runs_the_script(tmp_path):
    (script := tmp_path / "main.py").write_text(
        "import rankwise as rw\nprint('script')\n"
        "print(rw.Session.attach().submit_sync(rw.get_rank))"
    )
    ran = rankwise("run", "-n", 4, "--mesh", "dp=2,pp=2", script)
    assert (sorted(ran.stdout.splitlines()), ran.stderr) == (["[0, 1, 2, 3]"] + ["script"] * 4, "")


def test_drive_with_a_program_that_never_attaches_or_a_wrong_name():
    flags = ["run", "-n", 2, "--grace", 0, "--mesh", "pp=2"]
    assert "stopping rank 1" in rankwise(*flags, "--drive", "pp", "true").stderr
    assert "--drive: " in rankwise(*flags, "--drive", "tp", "true", code=2).stderr
    assert (
        "--mesh, which is not given" in rankwise(*flags[:3], "--drive", "pp", "true", code=2).stderr
    )


def test_a_process_worker_has_the_variables_of_a_rank():
    def task():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        with rw.Group() as fresh, socket.socket() as listener:
            if fresh.rank == 0:  # As torch.distributed's store does.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                listener.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
                listener.listen()
            return [os.environ[name] for name in names], fresh.all_reduce(1)

    with rw.Session.processes(2) as session:
        assert session.submit_sync(task) == [([rank, "2"] * 2, 2) for rank in "01"]
