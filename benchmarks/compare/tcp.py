"""Measures the tcp backend in three parts.

`calls` runs the C++ loops on two pinned ranks over loopback, in turns with Open MPI over TCP. Other
flags, such as -C, -b and -e, go to those loops. `links` runs a large all_reduce between two network
namespaces on shaped links, and needs root. `ranks` counts what a rank holds in a large job.
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import comparison
import hosts
import mpi_install
import rankwise as rw
import ratios
from processes import Child, Command, ProcessError, rank_variables

_MPI = "Open MPI"
_MODES = {"encrypted": "1", "RANKWISE_ENCRYPT=0": "0"}
_CALLS = "all_reduce,broadcast,all_gather,all_to_all,ping_pong"
_PORT = 50000
_LINK_BYTES = 32 << 20


def compare_calls(options: argparse.Namespace, flags: list[str]) -> None:
    mpi = mpi_install.set_up("openmpi", comparison.MPI_FOLDER)
    binary = mpi_install.build(mpi, comparison.MPI_FOLDER)
    over_tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    commands = {_MPI: Command([*mpi.launcher(2), str(binary)], mpi.environment(2) | over_tcp)}
    for mode, value in _MODES.items():
        variables = {"RANKWISE_BACKEND": "tcp", "RANKWISE_ENCRYPT": value}
        commands[mode] = Command([*comparison.RANKWISE, "bench", "--ranks=2"], variables)
    flags = ["-C", _CALLS, "-b", "8", "-e", "32M", "--no-rewrite", *flags, "--pin", "-c", "1"]
    runs: dict[str, list[ratios.Run]] = {name: [] for name in commands}
    versions = {}
    for name in comparison.take_turns(commands, options.rounds):
        report = comparison.run_sweep([commands[name]], flags, options.timeout)
        library = _MPI if name == _MPI else ratios.OURS
        versions[library] = report["library"]
        runs[name].append(ratios.Run(library, "tcp", report["results"]))
    print(f"Median of {options.rounds} rounds: {'; '.join(versions.values())}")
    for mode in _MODES:
        print(*ratios.table(mode, ratios.summarise(runs[mode] + runs[_MPI])), sep="\n")


def _timed_all_reduce(host: hosts.Host, rank: int, _pipe: Connection) -> float:
    host.enter()
    ports = f"{_PORT}-{_PORT + 3}"
    os.environ.update(rank_variables(rank, 2, "node-a", 29500), RANKWISE_PORT_RANGE=ports)
    times = []
    with rw.init_process_group() as group:
        for _ in range(4):
            x = np.full(_LINK_BYTES // 4, rank + 1, np.float32)
            group.barrier()
            start = time.perf_counter()
            group.all_reduce(x)
            group.barrier()
            times.append(time.perf_counter() - start)
            if not (x == 3).all():
                raise ProcessError("the sum is wrong")
    return statistics.median(times[1:])


def megabits_a_second(rate: int, each_flow: bool, timeout: float) -> float:
    """Returns the payload that crosses in each direction, under default settings."""
    with hosts.Network(2) as network:
        for host in network.hosts:
            host.cap_flows(rate, _PORT) if each_flow else host.shape(rate)
        ranks = [
            network.enter_context(
                Child(f"rank {n}", functools.partial(_timed_all_reduce, host, n), timeout)
            )
            for n, host in enumerate(network.hosts)
        ]
        return _LINK_BYTES * 8e-6 / float(max(rank.result() for rank in ranks))


def fill_links(options: argparse.Namespace) -> None:
    print(f"\nAn encrypted all_reduce of {ratios.size_text(_LINK_BYTES)}, in Mbit/s each way")
    whole = megabits_a_second(2000, False, options.timeout)
    print(f"  a link of 2000:         {whole:6.0f}, {whole / 2000:.0%} of the link")
    flows = megabits_a_second(400, True, options.timeout)
    print(f"  each flow capped at 400: {flows:5.0f}, {flows / 400:.1f} times the cap")


def _footprint(variables: dict[str, str], _pipe: Connection) -> list[tuple[int, int, int]]:
    def measure() -> tuple[int, int, int]:
        rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
        kib = next(int(row[1]) for row in rows if row[0] == "RssAnon:")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), kib

    os.environ.update(variables)
    before = measure()
    stages = []
    with rw.init_process_group("tcp") as group:
        large = np.ones((group.size, 4096), np.float32)
        group.all_reduce(np.ones(1))
        stages.append(measure())
        group.all_to_all(large)
        stages.append(measure())
        for distance in range(1, group.size):
            group.send(large[0, :1], (group.rank + distance) % group.size)
        for distance in range(1, group.size):
            group.recv(large[0, :1], (group.rank - distance) % group.size)
        stages.append(measure())
        group.barrier()
    return [(a - before[0], b - before[1], c - before[2]) for a, b, c in stages]


def _serve_store(pipe: Connection) -> None:
    with rw.TCPStore("127.0.0.1", 0, is_server=True) as store:
        pipe.send(store.port)
        pipe.recv()


def count_per_rank(options: argparse.Namespace) -> None:
    print("\nWhat a rank adds: threads, descriptors and private memory, as the ranks' median")
    for size in options.sizes:
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(Child("the store", _serve_store, options.timeout)).receive()
            ranks = [
                stack.enter_context(
                    Child(
                        f"rank {n}",
                        functools.partial(_footprint, rank_variables(n, size, "127.0.0.1", port)),
                        options.timeout,
                    )
                )
                for n in range(size)
            ]
            medians = np.median([rank.result() for rank in ranks], axis=0)
        stages = ["a small all_reduce", "then a large all_to_all", "then messages with all"]
        for stage, (threads, descriptors, kib) in zip(stages, medians, strict=True):
            print(
                f"{size:5} ranks, {stage:24}{threads:4.0f}{descriptors:6.0f}{kib / 1024:7.1f} MiB"
            )


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", choices=["calls", "links", "ranks"], help="run one part")
    add("--rounds", type=comparison.positive, default=3, help="turns in `calls` (default: 3)")
    add("--sizes", type=comparison.positive, nargs="+", default=[8, 128], help="for `ranks`")
    add("--timeout", type=float, default=600, help="seconds for one job (default: 600)")
    options, flags = parser.parse_known_args()
    print(comparison.MACHINE.format(**comparison.describe_machine()))
    if options.only in (None, "calls"):
        compare_calls(options, flags)
    if options.only in (None, "links"):
        fill_links(options)
    if options.only in (None, "ranks"):
        count_per_rank(options)


if __name__ == "__main__":
    main()
