"""Signals, waiting, exit, fork and resources."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE, RANKWISE, REPO, environment
from jobs import BACKENDS, Job, context, eventually, raises

WAITS = {
    "collective": lambda group: group.all_reduce(np.zeros(4)),
    "work": lambda group: group.barrier(async_op=True).wait(),
    "recv": lambda group: group.recv(np.zeros(4), 0),
    "send": lambda group: group.send(np.zeros(99_999), 0),
    "irecv": lambda group: group.irecv(np.zeros(4)).wait(),
    "behind async work": lambda group: (group.barrier(async_op=True), group.barrier()),
    "split": lambda group: group.split(0),
}


def interrupt_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_any_wait_and_tells_the_peers(backend, wait):
    def body(group):
        if group.rank == 0:
            with raises(rw.AbortedError, "rank 1 (", "interrupted", ranks=[1]):
                group.recv(np.zeros(1), 1, tag=9)
            return
        with raises(KeyboardInterrupt):
            interrupt_soon()
            WAITS[wait](group)

    Job(2, backend).run(body)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_rendezvous_and_a_store_wait(rank):
    def body(_):
        with raises(KeyboardInterrupt):
            interrupt_soon()
            rw.init_process_group()
        with rw.TCPStore("127.0.0.1", 0, is_server=True) as store:
            with raises(KeyboardInterrupt):
                interrupt_soon()
                store.get("never")
            assert store.add("usable", 1) == 1

    Job(2).spawn(body, ranks=[rank])


def test_a_handler_that_returns_leaves_the_call_running(backend):
    handled = context.Event()

    def body(group):
        if group.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: handled.set())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            assert handled.wait(60)
        assert group.all_reduce(1) == 2

    Job(2, backend).run(body)


def test_a_storm_of_signals_changes_nothing(backend):
    def body(rank):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        for _ in range(3):
            with rw.init_process_group() as world, world.split(0).shrink() as group:
                for length in (1, 300_000):
                    work = group.irecv(np.zeros(length), (rank - 1) % 3)
                    group.send(np.zeros(length), (rank + 1) % 3)
                    assert work.wait() == (rank - 1) % 3
                    assert (group.all_reduce(np.ones(length)) == 3).all()
        signal.setitimer(signal.ITIMER_REAL, 0)

    Job(3, backend).spawn(body)


@pytest.mark.parametrize("wait", ["collective", "work", "recv", "irecv"])
def test_a_long_wait_sleeps_and_frees_the_gil(backend, wait):
    def body(group):
        if group.rank == 0:
            assert group.recv_object(1) == "from a thread"
            time.sleep(1)
            return group.send(np.zeros(4), 1) if "recv" in wait else WAITS[wait](group)
        threading.Timer(0.1, group.send_object, ("from a thread", 0)).start()
        before = time.process_time()
        WAITS[wait](group)
        assert time.process_time() - before < 0.1

    Job(2, backend).run(body)


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "works = [rw.irecv(np.zeros(9)), rw.split(0).irecv(np.zeros(9))]",
        "rw.irecv(np.zeros(9)).add_done_callback(lambda work: None)",
        "rw.get_rank() or rw.all_reduce(np.zeros(999_999), async_op=True)",
        "threading.Thread(target=wait_quietly, daemon=True).start(); time.sleep(0.05)",
    ],
)
def test_exit_without_destroy_is_quiet(backend, ending):
    source = f"""
        import contextlib, threading
        def wait_quietly():
            with contextlib.suppress(rw.Error):
                rw.recv(np.zeros(1))
        rw.init_process_group()
        rw.barrier()
        {ending}
        sys.exit(7)
    """
    assert Job(2, backend).scripts(source) == [(7, "", "")] * 2


def test_a_forked_child_cannot_use_or_disturb_the_group(backend):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        rw.init_process_group()
        work = rw.irecv(np.zeros(1))
        if (child := os.fork()) == 0:
            for use in (rw.barrier, work.wait):
                try:
                    use()
                except rw.Error as error:
                    print("forked child" in str(error))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        rw.send(1.0, 1 - rw.get_rank())
        print(work.wait() + rw.get_rank(), rw.all_reduce(1))
    """
    assert Job(2, backend).scripts(source) == [(0, "True\nTrue\n3\n1 2\n", "")] * 2


def resources():
    gc.collect()
    segments = Path("/proc/self/maps").read_text().count("memfd:rankwise")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments


def test_init_and_destroy_cycles_leave_nothing(backend):
    def body(rank):
        baseline = None
        for cycle in range(12):
            if cycle % 3 == rank:
                time.sleep(0.03)
            group = rw.init_process_group()
            assert group.split(0).all_reduce(cycle, async_op=True).wait() == 3 * cycle
            rw.destroy_process_group()
            baseline = baseline or resources()
        eventually(lambda: all(a <= b for a, b in zip(resources(), baseline, strict=True)))
        assert resources()[2] == 0

    Job(3, backend).spawn(body)


@pytest.mark.slow
def test_a_soak_shows_flat_memory_descriptors_and_threads():
    source = [sys.executable, REPO / "benchmarks/faults/soak.py", "--cycles", "150", "--calls"]
    for backend, calls in [
        ("shm", "200000"),
        ("tcp", "10000"),
        ("shm+tcp", "10000"),
        ("shm+gloo", "3000"),
    ]:
        command = [*source, calls, "--backend", backend]
        # The soak finds a hang by itself. Its whole time depends on the tests that run beside it.
        text = subprocess.check_output(command, env=environment(), text=True)
        assert text.endswith("Nothing grew.\n")


def test_shared_memory_stays_under_8_mib_a_rank():
    def body(group):
        x = np.ones(8 << 20, np.float32)
        group.all_reduce(x)
        group.all_to_all(x)
        maps = Path("/proc/self/maps").read_text()
        ranges = re.findall(r"^(\w+)-(\w+) rw-s.*rankwise", maps, re.MULTILINE)
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    for mapped in Job(8, "shm").run(body):
        assert 0 < mapped / 8 < 8 << 20


def test_a_tiny_dev_shm_does_no_harm(tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs the privilege to make a mount namespace")
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, numpy, rankwise as rw\n"
        "rw.init_process_group()\n"
        "assert (rw.all_reduce(numpy.ones(5_000_000)) == 3).all()\n"
        "(shared := rw.empty(5_000_000)).fill(1)\n"
        "assert (rw.all_reduce(shared) == 3).all()\n"
        "assert os.listdir('/dev/shm') == [] and os.statvfs('/dev/shm').f_blocks == 1\n"
    )
    mount = ["sh", "-c", 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh"]
    command = [*unshare, *mount, *RANKWISE, "run", "-n", "3", script]
    subprocess.run(command, env=environment(), check=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    "backend", [BACKENDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in BACKENDS[1:])]
)
def test_over_2_gib(backend):
    length = (1 << 31) + 4099
    meminfo = Path("/proc/meminfo").read_text()
    if int(re.findall(r"MemAvailable: *(\d+)", meminfo)[0]) << 10 < 3 * length:
        pytest.skip("needs 6 GiB of free memory")

    def body(group):
        x = np.full(length, group.rank + 1, np.uint8)
        x[-1] = 40
        group.all_reduce(x)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (3, 3, 80)
        x[-2] = group.rank
        assert group.broadcast(x, 1)[-2] == 1
        x[-3] = group.rank
        group.send(x, 1) if group.rank == 0 else group.recv(x)
        assert x[-4:].tolist() == [3, 0, 1, 80]

    Job(2, backend).run(body)


def test_only_numpy_is_imported():
    source = "import sys, rankwise; print(*{name.partition('.')[0] for name in sys.modules})"
    command = [sys.executable, "-c", source]
    modules = subprocess.check_output(command, env=environment(), text=True).split()
    assert "numpy" in modules
    assert not {"torch", "jax", "ml_dtypes", "asyncio"} & set(modules)
