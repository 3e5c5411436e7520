"""Makes many calls and many groups on 4 ranks, and shows whether any process grows."""

import argparse
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

import rankwise as rw
import workload
from fault_harness import BACKENDS, Usage, forked_job, usage
from processes import ProcessError

_RANKS = 4
_STAGES = 100
# Allocators and the history's pages may still add this much after the first half.
_SLACK = Usage(resident=1 << 20, heap=32 << 10, descriptors=0, threads=0)


def make_calls(count: int, pause: Callable[[], None]) -> None:
    kinds = [kind for kind in workload.CALLS if kind != "split"]
    with rw.Group() as group:
        for stage in range(_STAGES):
            for step in range(count * stage // _STAGES, count * (stage + 1) // _STAGES):
                length = 300_000 if step < len(kinds) or step % 1000 == 0 else step % 50
                workload.call(group, kinds[step % len(kinds)], step, length)
            group.barrier()
            pause()


def make_groups(count: int, pause: Callable[[], None]) -> None:
    for stage in range(_STAGES):
        for step in range(count * stage // _STAGES, count * (stage + 1) // _STAGES):
            with rw.Group() as world:
                workload.call(world, "split", step, 10)
                with world.shrink() as rest:
                    workload.call(rest, workload.CALLS[step % len(workload.CALLS)], step, 10)
        pause()


def soak(task: Callable[[int, Callable[[], None]], None], count: int, backend: str) -> bool:
    """Prints what each process held halfway and at the end. Returns whether one grew."""

    def run_rank(rank: int, pipe: Connection) -> None:
        def pause() -> None:
            pipe.send(None)
            pipe.recv()
            pipe.send(usage())
            pipe.recv()

        os.environ["RANKWISE_HOST_ID"] = str(rank // 2) if "+" in backend else ""
        task(count, pause)

    samples = []
    with forked_job([None] * _RANKS, run_rank, {"RANKWISE_BACKEND": backend}) as (ranks, store, _):
        for _ in range(_STAGES):
            for child in ranks:
                child.receive()
            samples.append([child.request() for child in [*ranks, store]])
            for child in ranks:
                child.send()
        for child in ranks:
            child.receive()

    grew = False
    for child, column in zip([*ranks, store], zip(*samples, strict=True), strict=True):
        # Take the least of ten samples, since one may catch a thread or a message that is ending.
        middle, end = (
            Usage(*map(min, zip(*column[stop - 10 : stop], strict=True)))
            for stop in (_STAGES // 2, _STAGES)
        )
        over = [
            n
            for n, a, b, slack in zip(Usage._fields, middle, end, _SLACK, strict=True)
            if b > a + slack
        ]
        cells = [
            f"{a >> s:,} > {b >> s:,}" for a, b, s in zip(middle, end, (10, 10, 0, 0), strict=True)
        ]
        remark = f"  GREW: {', '.join(over)}" if over else ""
        print(f"  {child.name:10}{''.join(f'{cell:>18}' for cell in cells)}{remark}")
        grew |= bool(over)
    return grew


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--calls", type=int, default=1_000_000, help="on one group (default: 1000000)")
    add("--cycles", type=int, default=1000, help="of init, split, shrink and close (default: 1000)")
    add("--backend", type=str.lower, choices=BACKENDS, default="shm")
    options = parser.parse_args()
    if min(options.calls, options.cycles) < _STAGES:
        parser.error(f"--calls and --cycles must be {_STAGES} or more")

    titles = ["resident KiB", "heap KiB", "descriptors", "threads"]
    print(f"{'half > end':12}{''.join(f'{title:>18}' for title in titles)}")
    grew = False
    for task, count, unit in [
        (make_calls, options.calls, "calls"),
        (make_groups, options.cycles, "cycles"),
    ]:
        print(f"{count:,} {unit} on {options.backend}", flush=True)
        try:
            grew |= soak(task, count, options.backend)
        except ProcessError as error:
            sys.exit(f"soak.py: {error}")
    print("Something grew." if grew else "Nothing grew.")
    return 1 if grew else 0


if __name__ == "__main__":
    sys.exit(main())
