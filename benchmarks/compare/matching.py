"""Times the matching of messages while many receives, or many messages, are waiting.

Run it on 3 ranks. Ranks 1 and 2 each send half of the messages, and rank 0 receives them in an
order that a search from the front of a queue would find last.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rankwise as rw

Pattern = Callable[[int, int], tuple[Any, int]]
"""Gives the source and the tag of a receive, from its number and that of all receives."""


def _sender(number: int, count: int) -> int:
    return 1 + 2 * number // count


PATTERNS: dict[str, Pattern] = {
    "one tag, the last sender first": lambda number, count: (_sender(number, count), 0),
    "a tag each, reversed": lambda number, count: (_sender(number, count), number),
    "a tag each, reversed, from any rank": lambda number, count: (rw.ANY_SOURCE, number),
}


def send_all(group: rw.Group, pattern: Pattern, count: int) -> None:
    numbers = np.arange(count).reshape(count, 1)
    for sender in (2, 1):
        if group.rank == sender:
            own = [number for number in range(count) if _sender(number, count) == sender]
            # Messages of one tag keep their order, so only different tags can be reversed.
            for number in sorted(own, key=lambda number: -pattern(number, count)[1]):
                group.send(numbers[number], 0, pattern(number, count)[1])
        group.barrier()


def measure(group: rw.Group, pattern: Pattern, count: int, posted: bool) -> float:
    """Seconds from the first call to the last message. Raises if one is not in its place."""
    received = np.full((count, 1), -1)
    group.barrier()
    start = time.perf_counter()
    if not posted:
        send_all(group, pattern, count)
    mine = range(count if group.rank == 0 else 0)
    works = [group.irecv(received[number], *pattern(number, count)) for number in mine]
    if posted:
        group.barrier()
        send_all(group, pattern, count)
    for work in works:
        work.wait()
    seconds = time.perf_counter() - start
    if group.rank == 0 and not np.array_equal(received[:, 0], np.arange(count)):
        raise RuntimeError("a message went to the wrong receive")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the smaller number of messages")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    options = parser.parse_args()
    group = rw.init_process_group()
    if group.size != 3 or min(options.count, options.rounds) < 1:
        sys.exit("this needs 3 ranks, and a count and rounds of 1 or more")
    counts = options.count, 10 * options.count
    lines = [f"{'milliseconds, the median round':56}{counts[0]:10,}{counts[1]:10,}  ratio"]
    for posted, waiting in ((True, "receives wait"), (False, "messages wait")):
        for name, pattern in PATTERNS.items():
            rounds = [
                [measure(group, pattern, count, posted) for count in counts]
                for _ in range(options.rounds)
            ]
            few, many = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
            lines.append(f"{f'{waiting}: {name}':56}{few:10.1f}{many:10.1f}{many / few:7.1f}")
    if group.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
