"""UCX as a guest in the process: loading, settings, progress, and an MPI that uses it too."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import mpi_install
import rankwise as rw
from command_line import BUILD, PATIENCE, environment, rankwise
from hosts import Network
from jobs import Job, Spread, context, eventually, raises
from marks import needs_hosts
from ports import reserved_port

_WORK = """
        with rw.init_process_group() as world, world.split(0) as group:
            assert (group.all_reduce(np.ones(1_000_000)) == 2).all()
            assert group.all_gather_object(group.backend) == ["ucx", "ucx"]
"""

_TRACES = """
        import ctypes, re
        libc = ctypes.CDLL("libc.so.6")

        def traces():
            masks = re.findall("Sig(?:Cgt|Ign|Blk):(.*)", open("/proc/self/status").read())
            # glibc takes signals 32 and 33 for itself with the first thread.
            signals = [int(mask, 16) & ~(3 << 31) for mask in masks]
            names = ["mmap", "munmap", "mremap", "madvise", "brk", "sbrk", "malloc", "free"]
            code = [ctypes.string_at(libc[name], 32) for name in names]
            environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            variables = list(iter((each for each in environ).__next__, None))
            return {"signals": signals, "allocator": code, "variables": variables}

        before = traces()
"""


def changes(**variables):
    report = "        print(*(name for name, now in traces().items() if now != before[name]))"
    return Job(2, "ucx", **variables).scripts(_TRACES + _WORK + report)


def test_it_leaves_signals_the_allocator_and_the_environment_alone_and_prints_nothing():
    assert changes() == [(0, "\n", "")] * 2


@pytest.mark.parametrize(
    ("variables", "changed"),
    [({"UCX_HANDLE_ERRORS": "bt"}, "signals"), ({"UCX_MEM_EVENTS": "y"}, "allocator")],
)
def test_a_user_may_ask_for_its_hooks(variables, changed):
    assert changes(**variables) == [(0, f"{changed}\n", "")] * 2


@needs_hosts
def test_with_an_rdma_device_the_memory_events_stay_on():
    def body(rank):
        before = ctypes.string_at(ctypes.CDLL("libc.so.6").mmap, 32)
        with rw.init_process_group():
            return ctypes.string_at(ctypes.CDLL("libc.so.6").mmap, 32) != before

    with Network(1) as network:
        script = """
            mkdir /mnt/net; mount --bind /sys/class/net /mnt/net; mount -t tmpfs none /sys/class
            mkdir -p /sys/class/net /sys/class/infiniband/mlx5_0
            mount --bind /mnt/net /sys/class/net
        """
        network.hosts[0].run("mount", "-t", "tmpfs", "none", "/mnt")
        network.hosts[0].run("sh", "-ec", script)
        assert Spread(network, "aa", "ucx").spawn(body) == [True, True]


def test_a_user_may_ask_for_its_log():
    for code, stdout, _ in Job(2, "ucx", UCX_LOG_LEVEL="info").scripts(_WORK):
        assert code == 0 and re.search(r"UCX +INFO.*tcp/lo", stdout)


def test_the_users_tuning_wins():
    def overridden(**variables):
        job = Job(1, "ucx", UCX_LOG_LEVEL="debug", **variables)
        [(code, log, _)] = job.scripts("rw.init_process_group()")
        assert code == 0
        return set(re.findall(r"apply UCT configuration (?:TCP_)?(\w+)=", log))

    users = {"UCX_TCP_TX_SEG_SIZE": "4K", "UCX_TCP_CONN_NB": "n"}
    assert overridden() - overridden(**users) == {"TX_SEG_SIZE", "RX_SEG_SIZE", "CONN_NB"}


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("UCX_TLS", "pigeon", "transport 'pigeon' is not available"),
        ("UCX_TLS", "self", "UCX_TLS=self"),
        ("UCX_RNDV_THRESH", "plenty", "RNDV_THRESH: 'plenty'"),
    ],
)
def test_a_setting_that_cannot_work_is_named(variable, value, words):
    def body(_):
        with raises(rw.RendezvousError, words):
            rw.init_process_group()

    Job(2, "ucx", **{variable: value}).spawn(body)


def test_async_calls_finish_while_the_caller_computes():
    def body(group):
        x, y = np.ones(4_000_000), np.zeros(4_000_000)
        other = 1 - group.rank
        works = [group.isend(x, other), group.irecv(y, other)]
        z = np.ones(4_000_000)
        works.append(group.all_reduce(z, async_op=True))
        # Nothing here enters the library.
        eventually(lambda: y.min() == 1 and z.min() == 2)
        assert [work.wait() for work in works][1] == other

    Job(2, "ucx").run(body)


def test_a_sender_that_has_returned_needs_no_further_call():
    received = context.Event()

    def body(group):
        if group.rank == 0:
            for _ in range(3):
                group.send(np.ones(1000), 1)
            assert received.wait(PATIENCE / 2)
        else:
            for _ in range(3):
                group.recv(x := np.zeros(1000), 0)
                assert x.all()
            received.set()

    Job(2, "ucx").run(body)


def reset_connections_at_death():
    """As the kernel does anyway to one with unread bytes."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize(
    ("count", "jobs", "signals"),
    [
        (1000, 30, [(0, "STOP"), (1, "KILL"), (0, "CONT")]),
        (4_000_000, 8, [(1, "STOP"), (0, "STOP"), (1, "CONT"), (1, "KILL"), (0, "CONT")]),
    ],
    ids=["acknowledgements", "while half a message is sent"],
)
def test_a_rank_outlives_what_a_dead_peer_has_left_in_its_socket(count, jobs, signals):
    def body(world):
        pids = world.all_gather_object(os.getpid())
        pair = world.split(world.rank // 2)
        pair.all_gather(x := np.zeros(count))
        if world.rank == 1:
            reset_connections_at_death()
        if world.rank == 2:
            world.barrier()
            for rank, name in signals:
                time.sleep(0.02)
                os.kill(pids[rank], signal.Signals[f"SIG{name}"])
            return
        with raises(rw.PeerLostError, "rank 1"):
            world.barrier()
            while True:
                pair.all_gather(x)

    # The threshold makes short messages take the steps of long ones, so several steps pile up.
    for _ in range(jobs):
        Job(3, "ucx", UCX_RNDV_THRESH="1K").run(body, killed=[1])


def test_a_child_forked_from_a_user_of_it_is_told_to_spawn():
    def body(group):
        if group.rank == 0 and (child := os.fork()) == 0:
            try:
                with raises(rw.RendezvousError, "forked", "spawn"):
                    rw.Group("ucx", rank=0, world_size=1, master_port=reserved_port())
                os._exit(0)
            finally:
                os._exit(1)
        assert group.rank == 1 or os.waitpid(child, 0)[1] == 0
        assert group.all_reduce(1) == 2

    Job(2, "ucx").run(body)


def test_the_launcher_and_sessions_select_it(tmp_path):
    (script := tmp_path / "main.py").write_text(
        "import rankwise as rw\n"
        "def task():\n"
        "    return rw.worker().group.backend, rw.all_reduce(1)\n"
        "if __name__ == '__main__':\n"
        "    with rw.Session.attach() as session:\n"
        "        print(session.submit_sync(task))\n"
        "        for make in (rw.Session.threads, rw.Session.processes):\n"
        "            with make(2) as other:\n"
        "                print(other.submit_sync(task))\n"
    )
    ran = rankwise("run", "-n", 2, script, env=environment(RANKWISE_BACKEND=" UCX"))
    assert (ran.stdout, ran.stderr) == ("[('ucx', 2), ('ucx', 2)]\n" * 3, "")


_WITH_MPI = """
    import importlib, os, numpy as np, rankwise as rw

    starts = [lambda: importlib.import_module("mpi4py.MPI"), lambda: rw.init_process_group("ucx")]
    for start in starts if {mpi_first} else reversed(starts):
        start()
    from mpi4py import MPI
    for length in (1, 300_000):
        x = np.ones(length)
        for _ in range(2):
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)
            work = rw.split(0).all_reduce(x, async_op=True)
            MPI.COMM_WORLD.Barrier()
            work.wait()
        assert (x == 16).all()
    if {mpi_first}:
        MPI.Finalize()
        assert rw.all_reduce(1) == 2
    else:
        rw.destroy_process_group()
        assert MPI.COMM_WORLD.allreduce(1) == 2
    os.write(1, b"done\\n")
"""


@needs_hosts
@pytest.mark.parametrize("first", ["mpi4py", "rankwise"])
@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_mpi4py_works_beside_it_over_the_same_ucx(name, first):
    mpi = mpi_install.set_up(name, BUILD.parent / "peers")
    variables = mpi.environment(2, "ucx") | {"UCX_TLS": "self,tcp"}
    if first == "rankwise":  # A process has one UCX, and an MPI may need its own.
        variables["LD_LIBRARY_PATH"] = str(mpi.library.parent)
    source = textwrap.dedent(_WITH_MPI).format(mpi_first=first == "mpi4py")
    with Network(1) as network:
        command = [*network.hosts[0].prefix(), *mpi.launcher(2), sys.executable, "-c", source]
        ran = subprocess.run(
            command, env=environment(**variables), capture_output=True, text=True, timeout=PATIENCE
        )
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "done\n" * 2, "")
