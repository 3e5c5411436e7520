"""`rankwise status` against jobs that hang in different ways."""

import contextlib
import fcntl
import json
import os
import pty
import random
import re
import select
import signal
import socket
import struct
import sys
import termios
import textwrap
from types import SimpleNamespace

import pytest

from command_line import PATIENCE, environment, rankwise, started
from jobs import eventually
from rankwise._cli.status_stragglers import find_stragglers


@contextlib.contextmanager
def hanging(source, before="", ranks=4, **variables):
    """Gives the pid of the launcher of ranks that run `source`, and then sleep."""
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
        "run", "-n", ranks, sys.executable, "-c", program, env=environment(**variables)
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
        stacks = rankwise("status", pid, "--stacks").stdout.partition(verdict)[2]
    assert stacks == "\n\nStack of rank 2, innermost call last:\n  <string>:8 in <module>\n"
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


def test_ranks_with_one_stack_are_shown_once():
    source = """
        def lädt():
            time.sleep(120)
        rw.barrier() if rank == 1 else lädt() if rank < 3 else time.sleep(120)
    """
    with hanging(source) as pid:
        settled(pid, "ranks 0, 2-3 have not reached")
        _, twice, once = rankwise("status", "--stacks", pid).stdout.split("\n\n")
    assert twice.splitlines()[::2] == [
        "Stack of ranks 0, 2, innermost call last:",
        "  <string>:7 in lädt",
    ]
    assert once.startswith("Stack of rank 3")


def steps(*slow):
    return f"while True: time.sleep(0.06 if rank in {slow} else 0.01); rw.all_reduce(np.ones(125))"


def test_a_straggler_is_named_with_its_cost():
    with hanging(steps(1)) as pid:
        job = settled(pid, "rank 1 is a straggler")
    share, milliseconds = re.findall(r"([\d.]+)(?:%| ms)", job["verdict"])
    assert job["culprits"] == [1] and 30 < float(share) < 100 and 20 < float(milliseconds) < 90
    rows = job["ranks"]
    assert rows[1]["share_in_calls"] < rows[0]["share_in_calls"]
    assert rows[0]["bytes_per_second"] == pytest.approx(1000 * rows[0]["calls_per_second"])


def histories(durations):
    """Ranks that have made one call a second, each of which took `durations(rank, number)`."""

    def calls(rank):
        for number in range(1, 41):
            duration = durations(rank, number)
            yield SimpleNamespace(
                number=number, state="done", start=number - duration, duration=duration
            )

    groups = [[SimpleNamespace(id="world", calls=list(calls(rank)))] for rank in range(8)]
    return [SimpleNamespace(rank=rank, groups=each) for rank, each in enumerate(groups)]


@pytest.mark.parametrize("seed", range(20))
def test_only_ranks_that_are_late_again_and_again_are_stragglers(seed):
    rng = random.Random(seed)

    def jitter(*_):
        return rng.uniform(0, 0.4)

    assert find_stragglers(histories(jitter)) is None
    assert find_stragglers(histories(lambda rank, n: 0 if n % 8 == rank else 0.9)) is None
    assert find_stragglers(histories(lambda rank, n: 0.9 * (n == 7 and rank != 2))) is None
    assert find_stragglers(histories(lambda rank, n: 0.05 * (rank != 2))) is None
    found = find_stragglers(histories(lambda rank, n: jitter() + 0.5 * (rank not in (2, 5))))
    assert found.ranks == [2, 5] and 0.35 < found.share < 0.6


@pytest.mark.parametrize("ranks", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_watch_fits_a_terminal_and_gives_it_back(ranks):
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    shown = b""

    def read_until(marker, count):
        nonlocal shown
        while shown.count(marker) < count:
            assert select.select([terminal], [], [], PATIENCE)[0]
            shown += os.read(terminal, 1 << 16)

    with hanging(steps(3), ranks=ranks) as pid:
        settled(pid, "rank 3 is a straggler")
        env = {k: v for k, v in environment().items() if k not in ("COLUMNS", "LINES")}
        with started("status", "--watch", pid, stdout=device, env=env) as status:
            read_until(b"\x1b[J", 2)
            status.send_signal(signal.SIGINT)
            read_until(b"\x1b[?1049l", 1)
            assert status.wait(PATIENCE) == 0
    os.close(terminal)
    os.close(device)
    lines = re.sub(r"\x1b\[[?\d]*\w", "", shown.decode().split("\x1b[H")[1]).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) < 80
    header = next(at for at, line in enumerate(lines) if line.startswith("RANK"))
    assert lines[header].split()[3:6] == ["CALLS/S", "BYTES/S", "WAITING"]
    listed = [line.split()[0] for line in lines[header + 1 :]]
    assert "3" in listed and len(listed) == min(ranks, 23 - header)


def test_watch_outlasts_a_stopped_coordinator_and_sees_the_end():
    with hanging("") as pid:
        store = settled(pid, "running")["store"]
        with started("status", "--watch", pid) as status:
            assert store in status.stdout.readline()
            os.kill(pid, signal.SIGSTOP)
            try:
                assert any("does not answer" in line for line in status.stdout)
            finally:
                os.kill(pid, signal.SIGCONT)
            assert any("Verdict: running" in line for line in status.stdout)
            os.kill(pid, signal.SIGTERM)
            assert status.stdout.read().endswith("The job has ended.\n")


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
        # On a node of the job, the address that its launcher was given is enough.
        master = f"{variables['MASTER_ADDR']}:{variables['MASTER_PORT']}"
        assert "Verdict: running" in rankwise("status", master).stdout

        os.kill(pid, signal.SIGSTOP)
        assert "launcher" in rankwise("status", pid, code=1).stderr


@pytest.mark.parametrize("job", ["node", ":5", "node:", "node:http", "-"])
def test_a_bad_job_is_named(job):
    assert repr(job) in rankwise("status", job, code=2).stderr


def test_a_process_without_a_job():
    assert f"no job with several ranks in process {os.getpid()}" in (
        rankwise("status", os.getpid(), code=1).stderr
    )
