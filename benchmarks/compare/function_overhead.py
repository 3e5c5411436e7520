"""Times rw.all_reduce beside Group.all_reduce. It runs on every rank, and prints one line."""

import statistics
import time

import numpy as np

import rankwise as rw

_CALLS = 20_000
_ROUNDS = 51


def main() -> None:
    group = rw.init_process_group()
    x = np.zeros(2, np.float32)
    methods, extras = [], []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_CALLS):
            group.all_reduce(x)
        middle = time.perf_counter_ns()
        for _ in range(_CALLS):
            rw.all_reduce(x)
        end = time.perf_counter_ns()
        methods.append((middle - start) / _CALLS)
        extras.append((end - middle) / _CALLS - methods[-1])
    if group.rank == 0:
        method, extra = statistics.median(methods), statistics.median(extras)
        print(
            f"Group.all_reduce of 8 B takes {method:.0f} ns, and rw.all_reduce {extra:.0f} ns more"
        )


if __name__ == "__main__":
    main()
