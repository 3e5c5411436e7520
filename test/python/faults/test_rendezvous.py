"""Forming a group: start order, conflicts, addresses and variables."""

import os
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import rankwise as rw
from command_line import rankwise
from jobs import Job, context, raises


def test_rank_0_may_start_last(backend):
    def body(rank):
        time.sleep(0.2 * (2 - rank))
        with rw.init_process_group() as group:
            return group.all_reduce(rank)

    assert Job(3, backend).spawn(body) == [3, 3, 3]


@pytest.mark.parametrize(("present", "missing"), [([0, 2], [1, 3]), ([1, 2, 3], [0])])
def test_the_timeout_lists_the_missing_ranks(present, missing):
    def body(_):
        with raises(rw.RendezvousError, ranks=missing):
            rw.init_process_group(timeout=timedelta(seconds=2))
        assert not rw.is_initialized()

    Job(4).spawn(body, ranks=present)


def test_two_processes_claim_a_rank():
    pids = context.Array("i", 3)

    def body(index):
        pids[index] = os.getpid()
        with raises(rw.RendezvousError, "rank 1", os.uname().nodename, ranks=[1]) as caught:
            rw.init_process_group(rank=min(index, 1))
        assert all(f"pid {pid}" in str(caught.value) for pid in pids[1:])

    Job(3).spawn(body)


def test_two_processes_claim_rank_0():
    def body(_):
        with raises(rw.RendezvousError, "rank 0", f"pid {os.getpid()}", ranks=[0]):
            rw.init_process_group(rank=0)

    Job(2).spawn(body)


def test_world_sizes_differ():
    def body(rank):
        with raises(rw.RendezvousError, "2", "3", f"pid {os.getpid()}"):
            rw.init_process_group(world_size=2 + rank)

    Job(2).spawn(body)


def test_a_rank_with_another_token_is_refused_and_harms_nobody():
    refused = context.Event()

    def body(index):
        if index == 2:
            with raises(rw.RendezvousError, "token"):
                rw.init_process_group(rank=1, token="another job")
            return refused.set()
        assert index == 0 or refused.wait(60)
        with rw.init_process_group(token="this job") as group:
            return group.all_reduce(1)

    assert Job(2).spawn(body, ranks=range(3)) == [2, 2, None]


def test_too_few_descriptors_for_the_store_are_explained():
    def body(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with raises(rw.RendezvousError, "256 descriptors", "1000 ranks", "ulimit -n"):
            rw.init_process_group()

    Job(1000).spawn(body, ranks=[0])


def listening_addresses():
    """Of this process's TCP sockets, as /proc writes them."""
    mine = {
        os.path.realpath(path).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()
    }
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [
        line.split()
        for table in tables
        if table.exists()
        for line in table.read_text().splitlines()
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in mine}


def test_a_loopback_master_listens_on_loopback_only(backend):
    found = Job(2, backend).run(lambda group: listening_addresses())
    assert set.union(*found) == {"0100007F"}


def test_ipv6(backend):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    assert Job(2, backend, MASTER_ADDR="::1").run(lambda group: group.all_reduce(1)) == [2, 2]


def test_many_jobs_start_at_once(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import sys, rankwise as rw\n"
        "assert rw.init_process_group().all_gather_object(sys.argv[1]) == [sys.argv[1]] * 2\n"
    )
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda index: rankwise("run", "-n", 2, script, index), range(8)))
    assert [job.stderr for job in jobs] == [""] * 8


def test_port_0_is_reported():
    def body(_):
        with rw.init_process_group(master_port=0):
            socket.create_connection((rw.get_master_addr(), rw.get_master_port())).close()
            return rw.get_master_port()

    assert Job(1).spawn(body)[0] > 0


@pytest.mark.parametrize("kind", ["tcp", "file", "prefix"])
def test_meeting_through_a_store(backend, kind, tmp_path):
    job = Job(3, backend)

    def body(rank):
        del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        if kind == "file":
            store = rw.FileStore(tmp_path / "store")
        else:
            store = rw.TCPStore("127.0.0.1", job.port, is_server=rank == 0)
        for cycle in range(3):
            place = rw.PrefixStore("job", store) if kind == "prefix" else store
            with rw.Group(store=place) as group:
                assert group.all_reduce(cycle) == 3 * cycle
                assert not rw.is_initialized()

    job.spawn(body)


def test_spaces_and_letter_case_are_accepted():
    job = Job(2)

    def body(rank):
        for name, value in job.variables(rank).items():
            os.environ[name] = f" {value.upper()}\t\r\n"
        with rw.init_process_group() as group:
            return group.rank, group.size, group.backend

    assert job.spawn(body) == [(0, 2, "shm"), (1, 2, "shm")]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RANK", "abc"),
        ("RANK", "4"),
        ("RANK", "-1"),
        ("RANK", "1.0"),
        ("WORLD_SIZE", "0"),
        ("WORLD_SIZE", "99999999999999999999"),
        ("MASTER_PORT", ""),
        ("MASTER_PORT", "0"),
        ("MASTER_PORT", "65536"),
        ("MASTER_ADDR", ""),
        ("MASTER_ADDR", "127.0.0.1:29500"),
        ("MASTER_ADDR", '"127.0.0.1"'),
        ("MASTER_ADDR", "'localhost'"),
        ("MASTER_ADDR", "\u201clocalhost\u201d"),
        ("MASTER_ADDR", "$(hostname)"),
        ("MASTER_ADDR", "node-a,node-b"),
        ("MASTER_ADDR", "node-a\nnode-b"),
        ("RANKWISE_BACKEND", "mpi"),
        ("RANKWISE_TIMEOUT", "10min"),
        ("RANKWISE_LOG", "loud"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(name, value):
    def body(_):
        with raises(ValueError, name, value):
            rw.init_process_group()

    Job(4, **{name: value}).spawn(body, ranks=[1])


@pytest.mark.parametrize("name", ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
def test_a_missing_variable_is_named(name):
    def body(_):
        del os.environ[name]
        with raises(ValueError, f"{name} is not set"):
            rw.init_process_group()

    Job(2).spawn(body, ranks=[1])


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]

        def body(_):
            with raises(rw.RendezvousError, f"MASTER_PORT={port}", "in use"):
                rw.init_process_group()

        Job(2, MASTER_PORT=str(port)).spawn(body, ranks=[0])
