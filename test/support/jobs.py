"""Runs a test's code as the ranks of a job, each a real process."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import rankwise as rw
import rankwise.testing
from command_line import PATIENCE, environment
from ports import reserved_port
from processes import Child, rank_variables, running
from processes import context as context

BACKENDS = ["shm", "tcp", "shm+tcp", "gloo", "shm+gloo", "ucx", "shm+ucx"]


class Job(rankwise.testing.Job):
    """Its ranks are forked, and use the key file. Rank 0 hosts the store, on a port known early."""

    def __init__(self, size, backend="auto", *, newcomers=0, **variables):
        """The `newcomers` are further processes, numbered after the ranks, that ask to join."""
        super().__init__(size, backend, timeout=PATIENCE, start_method="fork")
        self.newcomers = newcomers
        self.port = reserved_port()
        self._variables = variables

    def host(self, rank):
        """A composed backend gets hosts of unequal sizes, whose ranks are not consecutive."""
        return "abacbaab"[rank % 8] if "+" in self.backend else ""

    def variables(self, rank):
        place = rank_variables(rank, self.size, "127.0.0.1", self.port)
        if 0 <= rank - self.size < self.newcomers:
            del place["RANK"], place["WORLD_SIZE"]
            place["RANKWISE_JOIN"] = "1"
        return {
            **place,
            "RANKWISE_BACKEND": self.backend,
            "RANKWISE_HOST_ID": self.host(rank),
            **self._variables,
        }

    def run(self, body, *, killed=(), **options):
        """Returns each rank's `body(group)`, on a default group made with `options`."""

        def with_group(_):
            with rw.init_process_group(**options) as group:
                return body(group)

        return self.spawn(with_group, killed=killed)

    def spawn(self, body, *, ranks=None, killed=()):
        """Returns each rank's `body(rank)`. Those in `killed` must die of SIGKILL instead."""
        everyone = range(self.size + self.newcomers)
        return self.check(self.launch(body, everyone if ranks is None else ranks), killed)

    def scripts(self, source):
        """Runs `source` in fresh interpreters, for what happens at their start and exit."""
        prelude = "import os, sys, time, numpy as np, rankwise as rw\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            variables = [environment(**self.variables(rank)) for rank in range(self.size)]
            processes = [stack.enter_context(running(command, env=e, **pipes)) for e in variables]
            streams = [process.communicate(timeout=PATIENCE) for process in processes]
        return [(each.returncode, *texts) for each, texts in zip(processes, streams, strict=True)]


class Launched(Job):
    """Another process hosts the store, as a launcher does."""

    def spawn(self, body, **options):
        def serve(pipe):
            with rw.TCPStore("127.0.0.1", self.port, is_server=True):
                pipe.send("ready")
                signal.pause()

        with Child("the store", serve, PATIENCE) as self.store_process:
            self.store_process.receive()
            return super().spawn(body, **options)


class Spread(Job):
    """Its ranks lie on the hosts of a Network. `places` has a letter for each rank's host, and
    after a plus sign one for each newcomer's.
    """

    def __init__(self, network, places, backend="auto", **variables):
        first, _, later = places.partition("+")
        super().__init__(
            len(first), backend, newcomers=len(later), **{"MASTER_ADDR": "node-a", **variables}
        )
        self.hosts = [network.hosts[ord(letter) - ord("a")] for letter in first + later]

    def host(self, rank):
        return ""

    def enter(self, rank):
        self.hosts[rank].enter()
        super().enter(rank)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


@contextlib.contextmanager
def raises(kind, *parts, ranks=None):
    """The block must raise `kind`, with all of `parts` in its message, and blame `ranks`."""
    with pytest.raises(kind) as caught:
        yield caught
    for part in parts:
        assert part in str(caught.value)
    if ranks is not None:
        assert caught.value.ranks == ranks, str(caught.value)
