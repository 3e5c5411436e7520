"""Compares RPC with torch's, and a Session with mpi4py's MPIPoolExecutor, in turns.

It runs in a network namespace, and so needs root: torch's store listens on every interface.
"""

import argparse
import collections
import json
import statistics
import sys
from pathlib import Path

import comparison
import mpi_install
from processes import Command, run

_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def contenders() -> dict[str, Command]:
    loops = str(Path(__file__).resolve().with_name("remote_loops.py"))
    pair = [*comparison.RANKWISE, "run", "-n", "2", loops]
    commands = {
        "rankwise RPC": Command([*pair, "rpc"], _VARIABLES),
        "torch RPC, TCP": Command([*pair, "torch-tcp"], _VARIABLES),
        "torch RPC, shared memory": Command([*pair, "torch"], _VARIABLES),
        "rankwise Session": Command([sys.executable, loops, "session"], _VARIABLES),
    }
    for name, title in mpi_install.TITLES.items():
        mpi = mpi_install.set_up(name, comparison.MPI_FOLDER)
        words = [*mpi.launcher(3), sys.executable, "-m", "mpi4py.futures", loops, "mpi"]
        commands[f"MPIPoolExecutor, {title}"] = Command(words, _VARIABLES | mpi.environment(3))
    return commands


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=comparison.positive, default=5, help="default: 5")
    rounds = parser.parse_args().rounds
    commands = contenders()
    print(comparison.MACHINE.format(**comparison.describe_machine()))

    times: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    with comparison.isolated_host():
        for name in comparison.take_turns(commands, rounds):
            figures = json.loads(run(commands[name], timeout=600).splitlines()[-1])
            for case, microseconds in figures.items():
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
