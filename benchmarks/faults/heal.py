"""Measures how fast a job heals, and tries random faults on one that must go on healing.

The hosts are network namespaces, so it needs root.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence

import healing_times
import hosts
from fault_harness import BACKENDS
from healing_trials import measure_growth, run_trials
from processes import ProcessError

_MOST_HEAP_PER_CYCLE = 64  # In bytes. Anything that is kept for each lost rank is larger.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rounds", type=int, default=20, help="losses to time for each row (default: 20)")
    add("--ranks", type=int, nargs="+", default=[4, 16], help="of the timed jobs (default: 4 16)")
    add("--trials", type=int, default=1000, help="random faults (default: 1000)")
    add("--seed", type=int, default=0, help="of the first trial; they count up (default: 0)")
    add("--cycles", type=int, default=900, help="replacements to look for growth (default: 900)")
    add("--backends", nargs="+", type=str.lower, choices=BACKENDS, default=BACKENDS)
    add(
        "--patience",
        type=float,
        default=1,
        metavar="SECONDS",
        help="the heartbeat timeout of the trials (default: 1)",
    )
    options = parser.parse_args()
    if min(options.rounds, options.trials, options.cycles) < 0 or not 0 < options.patience <= 10:
        parser.error("the counts must be 0 or more, and --patience above 0 and up to 10")
    if min(options.ranks) < 2 or 0 < options.cycles < 3:
        parser.error("--ranks must be 2 or more, and --cycles 0 or at least 3")
    return options


def report_times(places: Sequence[hosts.Host], options: argparse.Namespace) -> None:
    print(f"Milliseconds to the first sum, median and worst of {options.rounds} rounds")
    print(f"{'':20}" + "".join(f"{event:>22}" for event in healing_times.EVENTS))
    for ranks in options.ranks:
        for backend in options.backends:
            layout = [places[0 if backend == "shm" else 2 * n // ranks] for n in range(ranks)]
            row = f"{ranks:3} ranks {backend:10}"
            for seen in healing_times.measure(layout, backend, options.rounds).values():
                row += f"{1000 * statistics.median(seen):14.1f}{1000 * max(seen):8.1f}"
            print(row, flush=True)
    for backend, layout in [("shm", [places[0]] * 2), ("tcp", [*places[:2]])]:
        if backend in options.backends:
            grow, all_reduce = (1e6 * each for each in healing_times.idle_grow(layout, backend))
            print(f"2 ranks on {backend}: idle grow {grow:.2f} us, all_reduce {all_reduce:.2f} us")


def report_trials(places: Sequence[hosts.Host], options: argparse.Namespace) -> bool:
    seeds = range(options.seed, options.seed + options.trials)
    tally = run_trials(seeds, places, options.backends, options.patience)
    kinds = ", ".join(f"{count} {fault}" for fault, count in sorted(tally.faults.items()))
    print(f"{len(seeds)} trials ({kinds}), {tally.second_faults} with a second fault")
    print(f"{tally.ended} left no majority and ended the job; {tally.wrong} went wrong")
    if half := len(tally.descriptors) // 2:
        early, late = max(tally.descriptors[:half]), max(tally.descriptors[half:])
        print(f"Most descriptors of a rank: {early} in the first half, {late} in the second")
    return tally.wrong == 0


def report_growth(places: Sequence[hosts.Host], cycles: int) -> bool:
    counted = cycles - cycles // 3
    steady = True
    readings = measure_growth(places, cycles)
    for who, (before, after) in zip(["coordinator", "other rank"], readings, strict=True):
        heap = (after.heap - before.heap) / counted
        more = after.descriptors - before.descriptors, after.threads - before.threads
        print(
            f"The {who} over {counted} replacements: {heap:+.0f} bytes of heap each, "
            f"{more[0]:+} descriptors, {more[1]:+} threads"
        )
        steady &= max(more) <= 0 and (heap <= _MOST_HEAP_PER_CYCLE or cycles < 300)
    return steady


def main() -> int:
    options = parse_arguments()
    if not hosts.may_make_hosts():
        sys.exit("heal.py: cannot make network namespaces; this needs root")
    good = True
    try:
        with hosts.Network(3) as network:
            if options.rounds:
                report_times(network.hosts, options)
            if options.cycles:
                good &= report_growth(network.hosts, options.cycles)
            if options.trials:
                good &= report_trials(network.hosts, options)
    except ProcessError as error:
        sys.exit(f"heal.py: {error}")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
