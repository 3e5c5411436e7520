"""Measures a store's server with thousands of clients, each on a loopback socket of its own.

In `join`, simulated ranks do all that forming a shm+gloo group asks of the store. In `keys`, real
clients of rankwise or torch connect, set a key and add to a counter, one after another.

It runs in a network namespace, and so needs root: torch asks DNS for the name of every client.
"""

import argparse
import contextlib
import importlib
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hosts

_BUILD = Path(os.environ.get("RANKWISE_BUILD_DIR", Path(__file__).parents[2] / "build" / "release"))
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


def play(library: str, port: int, first: int, count: int) -> None:
    """Serves, or is `count` clients, until the input ends."""
    importlib.import_module("rankwise" if library == "rankwise" else "torch.distributed")
    stores = [open_store(library, 0)] if port == 0 else []
    start = time.perf_counter()
    for rank in range(first, first + count):
        stores.append(open_store(library, port))
        stores[-1].set(f"address/{rank}", "x" * 64)
        if stores[-1].add("arrived", 1) != rank + 1:
            raise SystemExit("the counter is wrong")
    print(stores[0].port if port == 0 else time.perf_counter() - start, flush=True)
    sys.stdin.read()
    os._exit(0)


@contextlib.contextmanager
def started(*command: object) -> Iterator[tuple[int, list[str]]]:
    """Gives the pid and the words of the first line printed."""
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True) as process:
        words = process.stdout.readline().split() if process.stdout else []
        if not words:
            raise SystemExit(f"store.py: {command[0]} failed")
        yield process.pid, words


def resident_bytes(pid: int) -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def measure(library: str, task: str, ranks: int) -> tuple[float, float, float]:
    """Returns, for each rank: microseconds, the server's bytes, and bytes downloaded."""
    role = [sys.executable, __file__, "--play", library]
    with contextlib.ExitStack() as stack:
        server, [port] = stack.enter_context(started(*role, 0, 0, 0))
        before = resident_bytes(server)
        seconds = downloaded = 0.0
        if task == "join":
            _, words = stack.enter_context(started(_BUILD / "rankwise-joiners", port, ranks))
            seconds, downloaded = map(float, words)
        for first in range(0, ranks if task == "keys" else 0, _CLIENTS_PER_PROCESS):
            count = min(_CLIENTS_PER_PROCESS, ranks - first)
            seconds += float(stack.enter_context(started(*role, port, first, count))[1][0])
        return seconds / ranks * 1e6, (resident_bytes(server) - before) / ranks, downloaded / ranks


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[1000, 10_000], help="default: 1000 10000")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--no-torch", action="store_true", help="leave torch's TCPStore out")
    add("--play", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return play(options.play[0], *map(int, options.play[1:]))
    if min(options.rounds, *options.ranks) < 1:
        parser.error("--ranks and --rounds must be 1 or more")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    with hosts.Network(1) as network:
        network.hosts[0].know({"localhost": "::ffff:127.0.0.1"})
        network.hosts[0].enter()
        report(options)


if __name__ == "__main__":
    main()
