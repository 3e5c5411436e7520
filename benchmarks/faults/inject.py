"""Measures how fast 4 ranks notice a loss and go on, and tries random faults on them.

The hosts are network namespaces, so it needs root.
"""

import argparse
import collections
import importlib
import os
import statistics
import sys

import hosts
import recovery
from chaos import Trial
from fault_harness import BACKENDS
from processes import ProcessError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rounds", type=int, default=12, help="losses to time for each row (default: 12)")
    add("--trials", type=int, default=500, help="random faults (default: 500)")
    add("--seed", type=int, default=0, help="of the first trial; they count up (default: 0)")
    add("--backends", nargs="+", type=str.lower, choices=BACKENDS, default=BACKENDS)
    add(
        "--patience",
        type=float,
        default=1,
        metavar="SECONDS",
        help="rankwise's heartbeat timeout, and torch's timeout (default: 1)",
    )
    options = parser.parse_args()
    if min(options.rounds, options.trials) < 0 or not 0 < options.patience <= 20:
        parser.error("--rounds and --trials must be 0 or more, and --patience above 0 and up to 20")
    return options


def run_trials(options: argparse.Namespace) -> int:
    seeds = range(options.seed, options.seed + options.trials)
    trials = [Trial.draw(seed, options.backends) for seed in seeds]
    wrong = 0
    with hosts.Network(3) as network:
        for host in network.hosts:  # Other programs' files must not count as left behind.
            host.run("mount", "-t", "tmpfs", "none", "/dev/shm")
        for trial in trials:
            try:
                trial.run(network.hosts, options.patience)
            except ProcessError as error:
                wrong += 1
                print(f"{trial}\n  {error}", flush=True)
    counts = sorted(collections.Counter(trial.fault for trial in trials).items())
    kinds = ", ".join(f"{count} {fault}" for fault, count in counts)
    print(f"{len(trials)} trials ({kinds}): {wrong} went wrong", flush=True)
    return wrong


def report_times(options: argparse.Namespace) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # The ranks of both libraries inherit torch, since a larger process takes longer to die.
    importlib.import_module("torch.distributed")
    print(f"Milliseconds from the fault for the slowest survivor, over {options.rounds} rounds")
    print(f"{'':30}{'error':>10}{'worst':>10}{'all_reduce':>12}{'worst':>10}")
    for fault in ("SIGKILL", "SIGSTOP", "partition"):
        rows = [each for each in options.backends if (fault, each) != ("partition", "shm")]
        times: dict[str, list[recovery.Times]] = {row: [] for row in [*rows, recovery.TORCH]}
        for turn in range(options.rounds):
            for row, seen in times.items():
                seen.append(recovery.measure(row, fault, turn % recovery.RANKS, options.patience))
        for row, seen in times.items():
            name = "torch Gloo" if row == recovery.TORCH else f"rankwise {row}"
            errors, sums = ([1000 * each for each in column] for column in zip(*seen, strict=True))
            figures = f"{statistics.median(errors):10.1f}{max(errors):10.1f}"
            figures += f"{statistics.median(sums):12.1f}{max(sums):10.1f}"
            print(f"{fault:11}{name:19}{figures}", flush=True)


def main() -> int:
    options = parse_arguments()
    if not hosts.may_make_hosts():
        sys.exit("inject.py: cannot make network namespaces; this needs root")
    wrong = run_trials(options) if options.trials else 0
    try:
        if options.rounds:
            report_times(options)
    except ProcessError as error:
        sys.exit(f"inject.py: {error}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
