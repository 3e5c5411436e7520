"""Times all_reduce on a tree of 200 small arrays beside 200 calls. It runs on every rank."""

import statistics
import time

import numpy as np

import rankwise as rw

_LEAVES = 200
_REPEATS = 200
_ROUNDS = 21


def main() -> None:
    group = rw.init_process_group()
    for elements in (1, 16, 256):
        tree = {f"layers.{at}.weight": np.zeros(elements, np.float32) for at in range(_LEAVES)}
        singly, fused = [], []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for _ in range(_REPEATS):
                for leaf in tree.values():
                    rw.all_reduce(leaf)
            middle = time.perf_counter()
            for _ in range(_REPEATS):
                rw.all_reduce(tree)
            singly.append((middle - start) / _REPEATS * 1e6)
            fused.append((time.perf_counter() - middle) / _REPEATS * 1e6)
        if group.rank == 0:
            apart, together = statistics.median(singly), statistics.median(fused)
            print(
                f"{group.backend}, {_LEAVES} arrays of {4 * elements} B: {apart:.0f} µs singly, "
                f"{together:.1f} µs as a tree, which is {together / apart:.2f} of that"
            )


if __name__ == "__main__":
    main()
