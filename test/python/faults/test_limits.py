"""Too few descriptors, or too little memory: an error that names the limit, and no crash."""

import contextlib
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise as rw
from command_line import PATIENCE, environment
from jobs import Job, context, eventually, raises
from limited import leave
from ports import reserved_port

_PROGRAM = Path(__file__).with_name("limited.py")


def assert_works_or_names_the_limit(task, flag, amounts):
    command = [sys.executable, _PROGRAM, json.dumps([task, flag, amounts, reserved_port()])]
    ran = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    outcomes = dict(zip(amounts, map(json.loads, ran.stdout.splitlines()), strict=True))
    assert outcomes[amounts[0]] != "ok" == outcomes[amounts[-1]]
    vague = {
        n: text for n, text in outcomes.items() if text != "ok" and f"ulimit {flag}" not in text
    }
    assert not vague


@pytest.mark.parametrize("task", ["store", "rpc"])
@pytest.mark.parametrize(
    ("flag", "amounts"),
    [("-n", [*range(32), 100]), ("-v", [*range(2, 120, 2), 2000]), ("-d", [*range(2, 60, 3), 900])],
    ids=["descriptors", "address space", "data"],
)
def test_a_server_and_its_client(task, flag, amounts):
    assert_works_or_names_the_limit(task, flag, amounts)


@pytest.mark.parametrize("backend", ["shm", "tcp", "gloo", "ucx"])
@pytest.mark.parametrize(
    ("flag", "amounts"),
    [("-n", [*range(0, 60, 2), 200]), ("-v", [*range(4, 600, 23), 4000])],
    ids=["descriptors", "address space"],
)
def test_a_group(backend, flag, amounts):
    assert_works_or_names_the_limit(backend, flag, amounts)


def test_a_server_without_descriptors_says_so_and_recovers():
    job = Job(2)
    full, refused = context.Event(), context.Event()

    def body(rank):
        if rank == 0:
            with rw.TCPStore("127.0.0.1", job.port, is_server=True) as server:
                before = resource.getrlimit(resource.RLIMIT_NOFILE)
                limit = max(map(int, os.listdir("/proc/self/fd"))) + 1
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
                with contextlib.suppress(OSError):
                    while True:
                        os.open(os.devnull, os.O_RDONLY)
                full.set()
                assert refused.wait(60)
                resource.setrlimit(resource.RLIMIT_NOFILE, before)
                full.clear()
                return server.get("key")
        assert full.wait(60)
        with raises(rw.RendezvousError, "ulimit -n"):
            rw.TCPStore("127.0.0.1", job.port)
        refused.set()
        eventually(lambda: not full.is_set())
        with rw.TCPStore("127.0.0.1", job.port) as client:
            return client.set("key", "value")

    assert job.spawn(body) == [b"value", None]


def test_a_reply_that_does_not_fit_names_the_limit():
    job = Job(2)

    def body(rank):
        with rw.TCPStore("127.0.0.1", job.port, is_server=rank == 0) as store:
            if rank == 0:
                store.multi_set(["a", "b", "c"], [bytes(60 << 20)] * 3)
                store.wait("asking")
                return
            store.wait("c")
            store.set("asking", "")
            leave("-v", 20)
            with raises(rw.PeerLostError, "ulimit -v"):
                store.multi_get(["a", "b", "c"])

    job.spawn(body)
