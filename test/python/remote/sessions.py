"""Runs a test's code as the controller of each kind of Session, in a process of its own."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

import rankwise as rw
from command_line import PATIENCE, environment, started
from hosts import Network
from jobs import Job, Launched, eventually
from marks import needs_hosts

TOKEN = "only for this test"


def in_own_process(body):
    """pytest's own process must stay free of threads."""

    def unlaunched(_):
        variables = environment()
        os.environ.clear()
        os.environ.update(variables)
        return body()

    return Job(1).spawn(unlaunched)[0]


def node(address, *flags, token=TOKEN):
    return started("worker", address, *flags, env=environment(RANKWISE_TOKEN=token))


def _local(make):
    def run(body, size, killed=(), **options):
        def controller():
            with make(size, **options) as session:
                body(session)

        in_own_process(controller)

    return run


def _on_two_hosts(body, size, killed=(), **options):
    def controller():
        network.hosts[1].enter()
        with node("node-a:29600", "-n", size // 2) as other:
            network.hosts[0].enter()
            with rw.Session.listen(2, size // 2, token=TOKEN, **options) as session:
                body(session)
            _, errors = other.communicate(timeout=PATIENCE)
            assert other.returncode == bool(killed), errors

    with Network(2) as network:
        in_own_process(controller)


def attached(body, size, killed=(), **options):
    def rank(number):
        try:
            with rw.Session.attach(**options) as session:
                assert number == 0
                body(session)
        except SystemExit as end:
            assert number != 0 and end.code == 0
        rw.destroy_process_group()

    Launched(size).spawn(rank, killed=killed)


threads, processes = _local(rw.Session.threads), _local(rw.Session.processes)
STARTING_PROCESSES = [
    pytest.param(processes, id="processes"),
    pytest.param(_on_two_hosts, id="nodes", marks=needs_hosts),
]
IN_PROCESSES = [*STARTING_PROCESSES, pytest.param(attached, id="attached")]
KINDS = [pytest.param(threads, id="threads"), *IN_PROCESSES]


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        tasks = list(Path(f"/proc/{pid}/task").glob("*/stat"))
        eventually(lambda: all(each.read_text().rpartition(") ")[2][0] == "T" for each in tasks))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
