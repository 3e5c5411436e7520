"""Compares RPC with torch's, and a Session with mpi4py's MPIPoolExecutor, in turns.

It runs in a network namespace, and so needs root: torch's store listens on every interface.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import hosts
import one_host
import peers

_HERE = Path(__file__).resolve().parent
_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

Start = tuple[list[str], dict[str, str]]


def contenders() -> dict[str, Start]:
    loops = str(_HERE / "remote_loops.py")
    pair = [sys.executable, "-m", "rankwise", "run", "-n", "2", loops]
    starts: dict[str, Start] = {
        "rankwise RPC": ([*pair, "rpc"], {}),
        "torch RPC, TCP": ([*pair, "torch-tcp"], {}),
        "torch RPC, shared memory": ([*pair, "torch"], {}),
        "rankwise Session": ([sys.executable, loops, "session"], {}),
    }
    for name, title in peers.TITLES.items():
        mpi = peers.set_up(name, _HERE.parents[1] / "build" / "peers")
        command = [*mpi.launcher(3), sys.executable, "-m", "mpi4py.futures", loops, "mpi"]
        variables = mpi.environment(3, next(iter(peers.TRANSPORTS[name])))
        starts[f"MPIPoolExecutor, {title}"] = command, variables
    return starts


def run(start: Start) -> dict[str, float]:
    command, variables = start
    job = subprocess.run(
        command,
        env=os.environ | _VARIABLES | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if job.returncode != 0:
        raise SystemExit(f"remote_calls.py: {' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    figures: dict[str, float] = json.loads(job.stdout.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    starts = contenders()
    machine = one_host.describe_machine()
    print("{cpu}, {cores} cores, Linux {kernel}, load {load:.1f} at the start".format(**machine))

    times: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    with hosts.Network(1) as network:
        host = network.hosts[0]
        host.know({host.name: host.address, "localhost": "::ffff:127.0.0.1"})
        host.enter()
        for number in range(rounds):
            for name in reversed(starts) if number % 2 else starts:
                for case, microseconds in run(starts[name]).items():
                    times[case].setdefault(name, []).append(microseconds)

    for case, by_name in times.items():
        print(f"\n{case}: microseconds in {rounds} rounds, median (least to most)")
        ours = statistics.median(next(iter(by_name.values())))
        for name, each in by_name.items():
            median = statistics.median(each)
            verdict = f"{median / ours:6.2f}x{' LOSS' * (median < ours)}"
            print(f"  {name:28}{median:9.0f} {verdict:13}({min(each):.0f} to {max(each):.0f})")


if __name__ == "__main__":
    main()
