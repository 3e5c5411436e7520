"""A job of forked processes to watch and harm, for the fault benchmark and the soak."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import rankwise as rw
from hosts import Host

BACKENDS = ["shm", "gloo", "shm+gloo", "ucx", "shm+ucx"]
HANG = 60.0
"""Seconds without a word after which a process counts as hung."""


class TroubleError(Exception):
    """A process hung, crashed or saw something wrong."""


class Usage(NamedTuple):
    resident: int
    heap: int
    descriptors: int
    threads: int


class _Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def usage() -> Usage:
    """What this process holds, once it has given back what it can."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _Heap
    counts = libc.mallinfo2().counts
    mapped, allocated = counts[4], counts[7]
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
    return Usage(
        sum(map(int, sizes)) << 10,
        mapped + allocated,
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
    )


def require_nothing_left(before: Usage, now: Callable[[], Usage] = usage) -> None:
    """The kernel lists a thread for a moment after it is joined, so this allows some time."""
    deadline = time.monotonic() + HANG / 4
    while (after := now()).descriptors > before.descriptors or after.threads > before.threads:
        if time.monotonic() > deadline:
            raise TroubleError(f"something was left behind: {before} became {after}")
        time.sleep(0.005)


class Member:
    """A process that runs `body(pipe)`."""

    def __init__(self, name: str, host: Host | None, body: Callable[[Connection], None]) -> None:
        def main() -> None:
            if host is not None:
                host.enter()
            try:
                body(theirs)
            except Exception as error:
                theirs.send(TroubleError(f"{name}: {type(error).__name__}: {error}"))

        self.name = name
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=main)
        gc.freeze()  # Otherwise its collections would copy our pages.
        self._process.start()
        theirs.close()

    def hear(self) -> Any:
        if not self._pipe.poll(HANG):
            raise TroubleError(f"{self.name} hangs")
        try:
            said = self._pipe.recv()
        except EOFError:
            self._process.join(HANG)
            raise TroubleError(f"{self.name} ended with {self._process.exitcode}") from None
        if isinstance(said, TroubleError):
            raise said
        return said

    def tell(self) -> None:
        self._pipe.send(None)

    def ask(self) -> Any:
        self.tell()
        return self.hear()

    def signal(self, number: signal.Signals) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)

    def require_clean_exit(self) -> None:
        self._process.join(HANG)
        if self._pipe.poll() and self._process.exitcode == 0:
            with contextlib.suppress(EOFError):
                raise self._pipe.recv()
        if self._process.exitcode != 0:
            raise TroubleError(f"{self.name} has exit code {self._process.exitcode}")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


def _serve(address: str) -> Any:
    return rw.TCPStore(address, 0, is_server=True)


class Crew(contextlib.ExitStack):
    """A context manager. The store has a process of its own on rank 0's host, as under a launcher.

    Each rank runs `body(rank, pipe)` with the launcher's variables set. A host of None is this one.
    The store's process answers `ask()` with its Usage.
    """

    def __init__(
        self,
        hosts: Sequence[Host | None],
        body: Callable[[int, Connection], None],
        variables: dict[str, str],
        serve: Callable[[str], Any] = _serve,
    ) -> None:
        def keep_store(pipe: Connection) -> None:
            store = serve(address)
            pipe.send(store.port)
            while pipe.recv() is None:
                pipe.send(usage())

        def start(rank: int) -> Member:
            def play(pipe: Connection) -> None:
                place = {"RANK": rank, "WORLD_SIZE": len(hosts), "MASTER_PORT": port}
                os.environ.update(variables, MASTER_ADDR=address)
                os.environ.update({name: str(value) for name, value in place.items()})
                body(rank, pipe)

            return stack.enter_context(
                contextlib.closing(Member(f"rank {rank}", hosts[rank], play))
            )

        super().__init__()
        address = hosts[0].address if hosts[0] else "127.0.0.1"
        with contextlib.ExitStack() as stack:
            self.store = Member("the store", hosts[0], keep_store)
            stack.callback(self.store.close)
            port = self.store.hear()
            self.idle_store: Usage = self.store.ask()
            self.ranks = [start(rank) for rank in range(len(hosts))]
            self.push(stack.pop_all())

    def __enter__(self) -> "Crew":
        return self
