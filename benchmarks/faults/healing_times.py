"""Times how long a job takes to lose a rank or its coordinator, and to take in a newcomer."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import numpy as np

import rankwise as rw
from fault_harness import forked_job
from healing_job import HealingJob
from hosts import Host
from processes import ProcessError

EVENTS = ["a rank dies", "the coordinator dies", "a newcomer arrives"]


def measure(places: Sequence[Host], backend: str, rounds: int) -> dict[str, list[float]]:
    """Returns the seconds from each event until the slowest rank has finished its first sum."""
    times: dict[str, list[float]] = {event: [] for event in EVENTS}
    with HealingJob(places, {"RANKWISE_BACKEND": backend}) as job:

        def first_sum() -> float:
            if not job.await_sums(job.processes):
                raise ProcessError("the job has ended")
            return float(max(each.status.changed_at for each in job.processes))

        first_sum()
        for turn in range(2 * rounds):
            members = job.members()
            victim = members[0] if turn % 2 else random.choice(members[1:])
            time.sleep(random.uniform(0.05, 0.1))
            start = time.monotonic()
            job.kill(victim)
            times[EVENTS[turn % 2]].append(first_sum() - start)
            newcomer = job.add_newcomer(victim.host)
            times[EVENTS[2]].append(first_sum() - newcomer.status.arrived_at)
        job.require_one_history()
    return times


def idle_grow(places: Sequence[Host], backend: str) -> tuple[float, float]:
    """Returns the seconds of grow() with nobody waiting, and of an all_reduce of one number."""

    def run_rank(_: int, pipe: Connection) -> None:
        x, repeats = np.zeros(1, np.float32), 2000
        with rw.Group() as group:
            calls: list[Callable[[], object]] = [lambda: group.grow(), lambda: group.all_reduce(x)]
            times: list[list[float]] = [[], []]
            for _ in range(21):
                for call, seen in zip(calls, times, strict=True):
                    start = time.perf_counter()
                    for _ in range(repeats):
                        call()
                    seen.append((time.perf_counter() - start) / repeats)
            pipe.send([*map(statistics.median, times)])

    with forked_job(places, run_rank, {"RANKWISE_BACKEND": backend}) as (ranks, _, _):
        grow, all_reduce = max(child.receive() for child in ranks)
    return grow, all_reduce
