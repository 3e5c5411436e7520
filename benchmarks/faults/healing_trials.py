"""Trials that hit a job with faults, also while it recovers, and judge whether it heals."""

import collections
import itertools
import random
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fault_harness import Usage
from healing_job import HealingJob, Process
from hosts import Host
from processes import ProcessError

_RANKS = 5
_TRIALS_PER_JOB = 20
_FAULTS = ["kill", "kill", "kill several", "freeze", "partition", "join and die"]


@dataclass
class Tally:
    faults: collections.Counter[str] = field(default_factory=collections.Counter)
    second_faults: int = 0
    ended: int = 0  # The trials in which no side kept a majority, so that the job rightly ended.
    wrong: int = 0
    descriptors: list[int] = field(default_factory=list)  # The most of any rank, after each trial.


class Trial:
    """One or two faults in a job of five ranks. Afterwards it must be whole again."""

    def __init__(self, seed: int, job: HealingJob, hosts: Sequence[Host], patience: float) -> None:
        self._rng, self._job, self._hosts, self._patience = (
            random.Random(seed),
            job,
            hosts,
            patience,
        )
        self._killed = 0
        self._frozen: list[Process] = []
        self._cut_off: Host | None = None
        self.faults = [self._rng.choice(_FAULTS) for _ in range(self._rng.choice([1, 2, 2]))]

    def run(self) -> bool:
        """Returns whether the job is still there."""
        job, rng = self._job, self._rng
        members = job.members()
        try:
            for fault in self.faults:
                self._inject(fault, members)
                # The next fault meets the recovery, which for a silence begins after the timeout.
                is_silence = fault in ("freeze", "partition")
                wait = rng.uniform(0, 2 * self._patience) if is_silence else rng.uniform(0, 0.015)
                time.sleep(wait)
            silent = [p for p in members if p in self._frozen or p.host is self._cut_off]
            if silent and rng.random() < 0.7:
                self._outlast(silent)
        finally:
            if self._cut_off:
                self._cut_off.reconnect()
            for each in self._frozen:
                if each in job.processes:
                    each.signal(signal.SIGCONT)
        while len(job.processes) < _RANKS:
            job.add_newcomer(rng.choice(self._hosts))
        if job.await_sums(job.processes):
            return True
        if not silent or self._killed + len(silent) <= _RANKS // 2:
            reasons = "".join(f"\n  {each.status.refusal.decode()}" for each in job.processes)
            raise ProcessError(f"the job has ended, though it had a majority{reasons}")
        return False

    def _inject(self, fault: str, members: list[Process]) -> None:
        job, rng = self._job, self._rng
        living = [each for each in members if each in job.processes]
        # Half of the faults hit the coordinator, or the rank that is taking over.
        victim = living[0] if rng.random() < 0.5 else rng.choice(living)
        if fault in ("kill", "kill several") and len(living) > 1:
            others = [each for each in living if each is not victim]
            more = rng.sample(others, rng.randrange(len(others))) if fault != "kill" else []
            self._killed += 1 + len(more)
            job.kill(victim, *more)
            if rng.random() < 0.5:
                job.add_newcomer(rng.choice(self._hosts))
        elif fault == "freeze":
            self._frozen.append(victim)
            victim.signal(signal.SIGSTOP)
        elif fault == "partition" and not self._cut_off:
            self._cut_off = victim.host
            victim.host.cut_off()
        elif fault == "join and die":
            newcomer = job.add_newcomer(rng.choice(self._hosts))
            time.sleep(rng.uniform(0, 0.04))
            job.kill(newcomer)

    def _outlast(self, silent: list[Process]) -> None:
        """Waits until every rank that runs is in a group of one side alone, or has been refused."""
        job = self._job

        def has_settled(process: Process) -> bool:
            is_far = process.host is self._cut_off
            side = [
                p for p in running if (p.host is self._cut_off) == is_far and p.status.is_member
            ]
            return not process.status.is_member or (
                process.status.size == len(side) and process.status.sums > sums[process] + 2
            )

        running = [each for each in job.processes if each not in self._frozen]
        sums = {each: each.status.sums for each in running}
        job.await_that(lambda: all(map(has_settled, running)))


def run_trials(
    seeds: range, hosts: Sequence[Host], backends: Sequence[str], patience: float
) -> Tally:
    """A job lasts for many trials. The backend of each follows from the seed of its first."""
    tally = Tally()
    remaining = iter(seeds)
    for first in remaining:
        rng = random.Random(first)
        backend = rng.choice(backends)
        used = hosts[:1] if backend == "shm" else hosts
        places = [*used, *rng.choices(used, k=_RANKS)][:_RANKS]
        variables = {"RANKWISE_BACKEND": backend, "RANKWISE_HEARTBEAT_TIMEOUT": str(patience)}
        own_seeds = itertools.chain([first], itertools.islice(remaining, _TRIALS_PER_JOB - 1))
        with HealingJob(places, variables, pause=0.001) as job:
            _run_on(job, own_seeds, used, patience, tally, backend)
    return tally


def _run_on(
    job: HealingJob,
    seeds: Iterator[int],
    hosts: Sequence[Host],
    patience: float,
    tally: Tally,
    backend: str,
) -> None:
    job.await_sums(job.processes)
    for seed in seeds:
        trial = Trial(seed, job, hosts, patience)
        tally.faults[trial.faults[0]] += 1
        tally.second_faults += len(trial.faults) - 1
        try:
            goes_on = trial.run()
            job.require_one_history()
            if not goes_on:
                tally.ended += 1
                return
            tally.descriptors.append(max(each.count_descriptors() for each in job.processes))
        except ProcessError as error:
            tally.wrong += 1
            print(f"seed {seed}, {backend}, {trial.faults}\n  {error}", flush=True)
            return


def measure_growth(hosts: Sequence[Host], cycles: int) -> list[tuple[Usage, Usage]]:
    """Replaces a third rank again and again. Returns what the coordinator's rank and the other one
    hold after the first third of the cycles, and at the end.
    """
    with HealingJob([hosts[0], hosts[1], hosts[1]], {}, pause=0.001) as job:
        lasting = job.processes[:2]
        readings = []
        for cycle in range(cycles + 1):
            if not job.await_sums(job.processes):
                raise ProcessError("the job has ended")
            if cycle in (cycles // 3, cycles):
                readings.append([each.usage() for each in lasting])
            job.kill(job.processes[-1])
            job.await_sums(lasting)
            job.add_newcomer(hosts[1])
    return list(zip(*readings, strict=True))
