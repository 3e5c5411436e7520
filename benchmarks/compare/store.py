"""Measures a store's server with thousands of clients, each on a loopback socket of its own.

In `join`, simulated ranks do all that forming a shm+tcp group asks of the store. In `keys`, real
clients of rankwise or torch connect, set a key and add to a counter, one after another.

It runs in a network namespace, and so needs root: torch asks DNS for the name of every client.
"""

import argparse
import contextlib
import functools
import importlib
import re
import resource
import signal
import socket
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import PIPE
from typing import Any

from comparison import BUILD, exit_on_error, isolated_host, positive
from processes import Child, ProcessError, running

_CLIENTS_PER_PROCESS = 1000  # A rankwise client has a thread and five descriptors.


def open_store(library: str, port: int) -> Any:
    """Port 0 makes a server."""
    if library == "rankwise":
        return importlib.import_module("rankwise").TCPStore("127.0.0.1", port, is_server=port == 0)
    torch_store = importlib.import_module("torch.distributed").TCPStore
    if port != 0:
        return torch_store("127.0.0.1", port, wait_for_workers=False)
    # Left to itself, torch would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    own = {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    return torch_store("127.0.0.1", is_master=True, wait_for_workers=False, **own)


def serve(library: str, pipe: Connection) -> None:
    store = open_store(library, 0)
    pipe.send(store.port)
    signal.pause()


def run_clients(library: str, port: int, ranks: range, pipe: Connection) -> None:
    """Sends the seconds that the clients took, and keeps them connected."""
    importlib.import_module("rankwise" if library == "rankwise" else "torch.distributed")
    stores = []
    start = time.perf_counter()
    for rank in ranks:
        stores.append(open_store(library, port))
        stores[-1].set(f"address/{rank}", "x" * 64)
        if stores[-1].add("arrived", 1) != rank + 1:
            raise ProcessError("the counter is wrong")
    pipe.send(time.perf_counter() - start)
    signal.pause()


def resident_bytes(pid: int) -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def measure(library: str, task: str, ranks: int) -> tuple[float, float, float]:
    """Returns, for each rank: microseconds, the server's bytes, and bytes downloaded."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Child("the server", functools.partial(serve, library), 600))
        port = server.receive()
        before = resident_bytes(server.pid)
        seconds = downloaded = 0.0
        if task == "join":
            command = [BUILD / "rankwise-store-load", port, ranks]
            load = stack.enter_context(running(command, stdin=PIPE, stdout=PIPE))
            if not (line := load.stdout and load.stdout.readline()):
                raise ProcessError(f"{command[0]} failed")
            seconds, downloaded = map(float, line.split())
        for first in range(0, ranks if task == "keys" else 0, _CLIENTS_PER_PROCESS):
            share = range(first, min(first + _CLIENTS_PER_PROCESS, ranks))
            body = functools.partial(run_clients, library, port, share)
            seconds += stack.enter_context(Child("the clients", body, 600)).receive()
        memory = resident_bytes(server.pid) - before
    return seconds / ranks * 1e6, memory / ranks, downloaded / ranks


def report(options: argparse.Namespace) -> None:
    print(f"For each rank, median of {options.rounds} rounds")
    print(f"{'':16}{'ranks':>8}{'time (us)':>12}{'server (B)':>12}{'download (B)':>14}")
    rows = [("rankwise", "join"), ("rankwise", "keys"), ("torch", "keys")]
    for library, task in rows[:2] if options.no_torch else rows:
        for ranks in options.ranks:
            rounds = [measure(library, task, ranks) for _ in range(options.rounds)]
            micros, memory, download = map(statistics.median, zip(*rounds, strict=True))
            last = f"{download:14.0f}" if task == "join" else ""
            print(f"{library:10}{task:6}{ranks:8}{micros:12.1f}{memory:12.0f}{last}", flush=True)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=positive, nargs="+", default=[1000, 10_000], help="default: 1000 10000")
    add("--rounds", type=positive, default=3, help="default: 3")
    add("--no-torch", action="store_true", help="leave torch's TCPStore out")
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with isolated_host():
        report(options)


if __name__ == "__main__":
    main()
