"""Runs the same Python loop over TCP on rankwise, torch.distributed's Gloo and Open MPI, in turns.

The hosts are network namespaces, so it needs root. With `--layout 2`, two ranks talk over one
host's loopback. With `--layout 2+2`, two hosts have two ranks each. With `--transport ucx`, Open
MPI runs over UCX as well as over its own TCP, and UCX is held to TCP for both libraries.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comparison
import hosts
import mpi_install
import ratios
from processes import Command, rank_variables

_SWEEP = [sys.executable, comparison.SWEEP]
TORCH, MPI, MPI_UCX = "torch Gloo", "Open MPI", "Open MPI/UCX"
_SMALL = 1024
Results = dict[str, dict[tuple[str, int], list[dict[str, Any]]]]


def parse_arguments() -> argparse.Namespace:
    def layout(text: str) -> list[int]:
        counts = [int(count) for count in text.split("+")]
        if min(counts) < 1 or sum(counts) < 2:
            raise ValueError(text)
        return counts

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--layout", type=layout, default=[2], help="ranks on each host, as in 3+1 (default: 2)")
    add(
        "--transport",
        type=str.lower,
        choices=["tcp", "gloo", "ucx"],
        default="tcp",
        help="rankwise's",
    )
    add("--delay", type=int, default=0, metavar="MS", help="one way, between two hosts")
    add("--largest", type=int, default=128 << 20, metavar="BYTES", help="default: 128 MiB")
    add("--rounds", type=int, default=3, help="turns that each library gets (default: 3)")
    add("--no-mpi", action="store_true", help="leave Open MPI out")
    add("--timeout", type=float, default=900, help="seconds for one sweep (default: 900)")
    add("--json", type=Path, metavar="FILE", help="also write every round's results to FILE")
    add("--peers-dir", type=Path, default=comparison.MPI_FOLDER)
    options = parser.parse_args()
    if options.rounds < 1 or options.largest < 8:
        parser.error("a comparison needs 1 round or more, and 8 bytes or more")
    if options.delay < 0 or (options.delay and len(options.layout) != 2):
        parser.error("--delay takes 0 ms or more, and a layout of two hosts, such as 2+2")
    return options


def plan(ranks: int, largest: int, step: int = 4) -> dict[str, Any]:
    """Returns cells in the form that rankwise-bench writes, from 8 bytes up in steps of 2 or 4."""
    cells = []
    for name in ("all_reduce", "broadcast", "all_gather"):
        parts = ranks if name == "all_gather" else 1
        for shift in range(3, largest.bit_length(), step // 2):
            count = (1 << shift) // 4 // parts
            calls = ranks * min(max((32 << 20 >> shift) // ranks, 1), 100 // ranks + 1)
            cell = {"collective": name, "type": "float32", "redop": "sum", "root": "rotate"}
            sizes = {"count": count, "size": 4 * count * parts}
            # In place, since torch has no other all_reduce.
            loop = {"iterations": calls, "warmup": calls, "in_place": name == "all_reduce"}
            cells += [cell | sizes | loop] if count else []
    return {"results": cells, "pinned": False, "hop": None, "batches": 3}


class Cluster:
    def __init__(self, layout: list[int], network: hosts.Network) -> None:
        self.layout, self.hosts = layout, network.hosts
        self.spread = len(layout) > 1
        self.interface = "eth0" if self.spread else "lo"

    def ranks(self, library: str, transport: str) -> Iterator[Command]:
        places = [h for h, count in zip(self.hosts, self.layout, strict=True) for _ in range(count)]
        address = self.hosts[0].address if self.spread else "127.0.0.1"
        for rank, host in enumerate(places):
            variables = rank_variables(rank, len(places), address, 29500) | {
                "GLOO_SOCKET_IFNAME": self.interface,
                "RANKWISE_BACKEND": f"shm+{transport}" if self.spread else transport,
                "UCX_TLS": "tcp",
            }
            yield Command([*host.prefix(), *_SWEEP, library], variables)

    def mpi_job(self, mpi: mpi_install.Mpi, scratch: Path, ucx: bool) -> Command:
        ranks, prefix = sum(self.layout), self.hosts[0].prefix()
        variables = mpi.environment(ranks, "ucx" if ucx else "sm") | {
            "UCX_TLS": "self,sm,tcp" if self.spread else "self,tcp",
            "UCX_NET_DEVICES": self.interface,
            "OMPI_MCA_btl": "self,vader,tcp" if self.spread else "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": self.interface,
            "PRTE_MCA_if_include": self.interface,
        }
        if not self.spread:
            return Command([*prefix, *mpi.launcher(ranks), *_SWEEP, "mpi4py"], variables)
        # Open MPI starts its daemons as ssh would: a host, then a line for its shell.
        agent = scratch / "ssh"
        cases = "".join(f"{h.name}) set -- {shlex.join(h.prefix())};;\n" for h in self.hosts)
        agent.write_text(
            f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\nhost=$1; shift; line=$*\n'
            f'case $host in\n{cases}esac\nexec "$@" sh -c "$line"\n'
        )
        agent.chmod(0o755)
        variables |= {"PRTE_MCA_plm_ssh_agent": str(agent), "OMPI_MCA_plm_rsh_agent": str(agent)}
        slots = ",".join(f"{h.name}:{n}" for h, n in zip(self.hosts, self.layout, strict=True))
        where = ["-n", str(ranks), "--host", slots, "--bind-to", "none"]
        where += ["-x", "UCX_TLS", "-x", "UCX_NET_DEVICES"]
        return Command([*prefix, str(mpi.mpiexec), *where, *_SWEEP, "mpi4py"], variables)


def collect(rounds: dict[tuple[str, int], list[dict[str, Any]]], report: dict[str, Any]) -> None:
    for cell in report["results"]:
        rounds.setdefault((cell["collective"], cell["size"]), []).append(cell)


def measure(options: argparse.Namespace, scratch: Path) -> tuple[Results, dict[str, str]]:
    cells = scratch / "cells.json"
    cells.write_text(json.dumps(plan(sum(options.layout), options.largest)))
    mpis = [] if options.no_mpi else [MPI, MPI_UCX] if options.transport == "ucx" else [MPI]
    results: Results = {library: {} for library in [ratios.OURS, TORCH, *mpis]}
    versions = {}
    with hosts.Network(len(options.layout)) as network:
        if options.delay:
            network.delay(network.hosts[-1], options.delay)
        cluster = Cluster(options.layout, network)
        for library in comparison.take_turns(results, options.rounds):
            if library in mpis:
                mpi = mpi_install.set_up("openmpi", options.peers_dir.resolve())
                commands = [cluster.mpi_job(mpi, scratch, library == MPI_UCX)]
            else:
                program = "torch" if library == TORCH else "rankwise"
                commands = list(cluster.ranks(program, options.transport))
            report = comparison.run_sweep(commands, [str(cells)], options.timeout)
            versions[library] = report["library"]
            collect(results[library], report)
    return results, versions


def table(results: Results, with_link: bool) -> Iterator[str]:
    def median(library: str, key: tuple[str, int], field: str) -> float:
        return float(statistics.median(run[field] for run in results[library][key]))

    rivals = list(results)[1:]
    gains: dict[str, dict[str, list[float]]] = {}
    small: dict[str, list[float]] = {rival: [] for rival in rivals}
    for key in results[ratios.OURS]:
        name, size = key
        if name not in gains:
            link = ", and bytes on the link for each byte of the size" if with_link else ""
            yield f"\n{name}: microseconds a call, each rival's time over rankwise's{link}"
            yield f"{'size':>9}{ratios.OURS:>12}" + "".join(f"{r:>12}{'':12}" for r in rivals)
        ours = median(ratios.OURS, key, "time_us")
        line = f"{ratios.size_text(size):>9}{ours:12.1f}"
        for rival in rivals:
            theirs = median(rival, key, "time_us")
            gains.setdefault(name, {}).setdefault(rival, []).append(theirs / ours)
            small[rival] += [theirs / ours] if size <= _SMALL else []
            line += f"{theirs:12.1f}{theirs / ours:7.2f}{' LOSS' if theirs < ours else '':5}"
        if with_link:
            shares = (f"{median(each, key, 'link_bytes') / size:.2f}" for each in results)
            line += "  " + " / ".join(shares)
        yield line.rstrip()

    yield "\nEach rival's time over rankwise's: geometric mean (worst cell)"
    gains["all cells"] = {r: [g for each in gains.values() for g in each[r]] for r in rivals}
    gains[f"up to {ratios.size_text(_SMALL)}"] = small
    for name, each in gains.items():
        means = (f"{r} {statistics.geometric_mean(g):.2f} ({min(g):.2f})" for r, g in each.items())
        yield f"  {name:12}" + "   ".join(means)


@comparison.exit_on_error()
def main() -> None:
    options = parse_arguments()
    machine = comparison.describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        results, versions = measure(options, Path(scratch))
    print(comparison.MACHINE.format(**machine))
    layout = "+".join(map(str, options.layout))
    print(f"Layout {layout}, {options.delay} ms of delay, median of {options.rounds} rounds")
    print("; ".join(dict.fromkeys(versions.values())))
    print(*table(results, len(options.layout) > 1), sep="\n")
    if options.json:
        rounds = {library: list(cells.values()) for library, cells in results.items()}
        setting = {"layout": options.layout, "delay_ms": options.delay}
        outcome = {"machine": machine, **setting, "versions": versions}
        options.json.write_text(json.dumps(outcome | {"rounds": rounds}, indent=2) + "\n")


if __name__ == "__main__":
    main()
