"""`rankwise status` against jobs that hang in different ways."""

import contextlib
import json
import os
import signal
import socket
import sys
import textwrap

import pytest

from command_line import environment, rankwise, started
from jobs import eventually


@contextlib.contextmanager
def hanging(source, before="", **variables):
    """Gives the pid of the launcher of 4 ranks that run `source`, and then sleep."""
    program = "\n".join(
        [
            "import ctypes, os, time, numpy as np, rankwise as rw",
            "rank = int(os.environ['RANK'])",
            before,
            "group = rw.init_process_group()",
            textwrap.dedent(source),
            "time.sleep(120)",
        ]
    )
    with started(
        "run", "-n", 4, sys.executable, "-c", program, env=environment(**variables)
    ) as job:
        yield job.pid


def settled(pid, verdict):
    """The job's report, once its verdict has `verdict` in it."""
    jobs = []

    def has_come():
        with started("status", "--json", pid) as status:
            jobs[:] = json.loads(status.communicate()[0] or "[]")
        return jobs and verdict in jobs[0]["verdict"]

    try:
        eventually(has_come)
    except AssertionError:
        pytest.fail(f"the last report was {jobs}")
    return jobs[0]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_rank_that_holds_the_gil_has_not_reached_the_call(backend, tmp_path):
    source = """
        for call in range(212):
            if (rank, call) == (2, 211):
                ctypes.PyDLL(None).sleep(120)
            rw.all_reduce(np.zeros(8, np.float32))
    """
    verdict = 'rank 2 has not reached call #212, all_reduce(float32[8], sum), on group "world"'
    with hanging(source, RANKWISE_BACKEND=backend) as pid:
        job = settled(pid, verdict)
        rows = job["ranks"]
        lines = rankwise("status", rows[3]["pid"], "--trace", tmp_path / "t").stdout.splitlines()
    assert job["culprits"] == [2]
    assert [row["state"] for row in rows] == ["waiting", "waiting", "busy", "waiting"]
    assert [row["number"] for row in rows] == [212, 212, 211, 212]
    assert max(row["seconds"] for row in rows) >= 1
    assert lines[1].split() == ["RANK", "HOST", "PID", "STATE", "FOR", "GROUP", "CALL"]
    assert lines[4].split()[:4] == ["2", socket.gethostname(), str(rows[2]["pid"]), "busy"]
    assert lines[-1] == f"Verdict: {verdict}"
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert sum(event["name"].startswith("all_reduce") for event in events) == 4 * 212 - 1


CASES = {
    "through a subgroup": (
        "pair = group.split(rank // 2)\nrank == 3 or (pair.barrier(), group.barrier())",
        "rank 3 has not reached",
        [3],
    ),
    "message": ("rank == 1 and rw.recv(np.zeros(1), 3)", "rank 3 has not answered rank 1's", [3]),
    "deadlock": (
        "rw.recv(np.zeros(1), 3 - rank) if rank in (1, 2) else rw.barrier()",
        "deadlock: ",
        [1, 2],
    ),
    "stopped": ("rank == 1 and os.kill(os.getpid(), 19)", "rank 1 does not answer", [1]),
    "failed": ("rank or group.abort('bad batch')", "gave up: bad batch", []),
    "shrinking": ("rank == 3 or group.shrink()", "rank 3 has not finished shrink()", [3]),
    "healthy": ("while True: rw.barrier(); time.sleep(0.01)", "running", []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(case):
    source, verdict, culprits = CASES[case]
    with hanging(source) as pid:
        assert settled(pid, verdict)["culprits"] == culprits


def test_a_rank_that_has_not_joined():
    with hanging("", before="rank == 1 and time.sleep(120)") as pid:
        assert settled(pid, "rank 1 has not joined")["culprits"] == [1]


def test_by_address_it_needs_the_token():
    with hanging("") as pid:
        job = settled(pid, "running")
        with open(f"/proc/{job['ranks'][0]['pid']}/environ") as file:
            variables = dict(entry.split("=", 1) for entry in file.read().split("\0") if entry)
        assert "token" in rankwise("status", job["store"], code=1).stderr
        env = environment(RANKWISE_TOKEN=variables["RANKWISE_TOKEN"])
        assert "Verdict: running" in rankwise("status", f" {job['store']} ", env=env).stdout
        assert "Verdict: running" in rankwise("status", env=variables).stdout

        os.kill(pid, signal.SIGSTOP)
        assert "launcher" in rankwise("status", pid, code=1).stderr


@pytest.mark.parametrize("job", ["node", ":5", "node:", "node:http", "-"])
def test_a_bad_job_is_named(job):
    assert repr(job) in rankwise("status", job, code=2).stderr


def test_a_process_without_a_job():
    assert f"no job with several ranks in process {os.getpid()}" in (
        rankwise("status", os.getpid(), code=1).stderr
    )
