"""A forked job whose processes can be signalled and measured, for the faults and the soak."""

import contextlib
import ctypes
import functools
import gc
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import rankwise as rw
from hosts import Host
from processes import Child, ProcessError, rank_variables

BACKENDS = ["shm", "tcp", "shm+tcp", "gloo", "shm+gloo", "ucx", "shm+ucx"]
HANG_SECONDS = 60.0  # A process that is silent for this long counts as hung.


class Usage(NamedTuple):
    resident: int
    heap: int
    descriptors: int
    threads: int


class _Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def usage() -> Usage:
    """Measures what this process holds, after freeing what it can."""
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
    deadline = time.monotonic() + HANG_SECONDS / 4
    while (after := now()).descriptors > before.descriptors or after.threads > before.threads:
        if time.monotonic() > deadline:
            raise ProcessError(f"something was left behind: {before} became {after}")
        time.sleep(0.005)


def _serve(address: str) -> Any:
    return rw.TCPStore(address, 0, is_server=True)


@contextlib.contextmanager
def forked_job(
    hosts: Sequence[Host | None],
    body: Callable[[int, Connection], None],
    variables: dict[str, str],
    serve: Callable[[str], Any] = _serve,
) -> Iterator[tuple[list[Child], Child, Usage]]:
    """Yields the ranks, the store's process, and that process's Usage before any rank started.

    Each rank runs `body(rank, pipe)` on its host, where None is this one. The store runs on rank
    0's host, as under a launcher, and answers request() with its Usage.
    """

    def run_store(pipe: Connection) -> None:
        if hosts[0]:
            hosts[0].enter()
        store = serve(address)
        pipe.send(store.port)
        while pipe.recv() is None:
            pipe.send(usage())

    def run_rank(rank: int, pipe: Connection) -> None:
        if host := hosts[rank]:
            host.enter()
        os.environ.update(variables | rank_variables(rank, len(hosts), address, port))
        body(rank, pipe)

    address = hosts[0].address if hosts[0] else "127.0.0.1"
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Child("the store", run_store, HANG_SECONDS))
        port, idle = store.receive(), store.request()
        ranks = [
            stack.enter_context(Child(f"rank {n}", functools.partial(run_rank, n), HANG_SECONDS))
            for n in range(len(hosts))
        ]
        yield ranks, store, idle
