"""Runs a test's code as the ranks of a job, each a real process."""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback

import pytest

import rankwise as rw
from command_line import PATIENCE, environment
from ports import reserved_port

BACKENDS = ["shm", "gloo", "shm+gloo", "ucx", "shm+ucx"]

context = multiprocessing.get_context("fork")


class Job:
    """Rank 0 hosts the store, as it does without a launcher."""

    def __init__(self, size, backend="auto", **variables):
        self.size = size
        self.backend = backend
        self.port = reserved_port()
        self._variables = variables

    def host(self, rank):
        """For a composed backend, hosts of unequal sizes whose ranks are not consecutive."""
        return "abacbaab"[rank % 8] if "+" in self.backend else ""

    def variables(self, rank):
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.port),
            "RANKWISE_BACKEND": self.backend,
            "RANKWISE_HOST_ID": self.host(rank),
            **self._variables,
        }

    def enter(self, rank):
        """Makes this process that rank."""
        os.environ.update(self.variables(rank))

    def run(self, body, *, killed=(), **options):
        """Returns each rank's `body(group)`, on a default group made with `options`."""

        def with_group(_):
            with rw.init_process_group(**options) as group:
                return body(group)

        return self.spawn(with_group, killed=killed)

    def spawn(self, body, *, ranks=None, killed=()):
        """Returns each rank's `body(rank)`. Those in `killed` must die of SIGKILL instead."""
        started = []
        try:
            for rank in range(self.size) if ranks is None else ranks:
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=self._main, args=(rank, body, writer))
                process.start()
                writer.close()
                started.append((rank, process, reader))
            outcomes = [_outcome(process, reader) for _, process, reader in started]
        finally:
            for _, process, _ in started:
                process.kill()
                process.join()

        problems = [
            f"--- rank {rank}, exit code {process.exitcode}\n{problem or ''}"
            for (rank, process, _), (_, problem) in zip(started, outcomes, strict=True)
            if problem or process.exitcode != (-signal.SIGKILL if rank in killed else 0)
        ]
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)
        return [result for result, _ in outcomes]

    def _main(self, rank, body, writer):
        gc.freeze()  # Otherwise the collector would copy every page of the parent's objects.
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
        try:
            self.enter(rank)
            writer.send((body(rank), None))
        except BaseException:
            writer.send((None, traceback.format_exc()))

    def scripts(self, source):
        """Runs `source` in fresh interpreters, for what happens at their start and exit."""
        prelude = "import os, sys, time, numpy as np, rankwise as rw\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            processes = []
            for rank in range(self.size):
                process = subprocess.Popen(
                    command, env=environment(**self.variables(rank)), **pipes
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            streams = [process.communicate(timeout=PATIENCE) for process in processes]
        return [(each.returncode, *texts) for each, texts in zip(processes, streams, strict=True)]


class Launched(Job):
    """Another process hosts the store, as a launcher does."""

    def spawn(self, body, **options):
        def host():
            with rw.TCPStore("127.0.0.1", self.port, is_server=True):
                ready.set()
                signal.pause()

        ready = context.Event()
        self.store_process = context.Process(target=host)
        self.store_process.start()
        try:
            assert ready.wait(PATIENCE)
            return super().spawn(body, **options)
        finally:
            self.store_process.kill()
            self.store_process.join()


def _outcome(process, reader):
    outcome = None, None
    with reader, contextlib.suppress(EOFError):
        if reader.poll(PATIENCE + 10):
            outcome = reader.recv()
    process.join(PATIENCE)
    return outcome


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
