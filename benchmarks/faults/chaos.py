"""Trials that kill, stop or mismatch a random rank at a random moment, and judge what follows."""

import itertools
import os
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import rankwise as rw
import workload
from fault_harness import forked_job, require_nothing_left, usage
from hosts import Host
from processes import ProcessError

RANKS = 4
_LENGTHS = (1, 30, 2000, 40_000, 300_000)


def _shared_files(hosts: Sequence[Host]) -> set[str]:
    return {name for host in hosts for name in os.listdir(f"/proc/{host.pid}/root/dev/shm")}


@dataclass(frozen=True)
class Trial:
    seed: int
    backend: str
    layout: str  # A letter for each rank's host.
    fault: str
    victim: int
    delay: float  # The seconds from the forming of the group to the signal.
    mismatch_step: int  # The call in which the victim of a mismatch differs.

    @staticmethod
    def draw(seed: int, backends: Sequence[str]) -> "Trial":
        rng = random.Random(seed)
        backend = rng.choice(backends)
        layout = "aaaa" if backend == "shm" else rng.choice(["aabb", "abab", "abbb", "abca"])
        fault = rng.choice(["kill", "stop", "mismatch"])
        victim, delay, step = rng.randrange(RANKS), rng.random() / 5, rng.randrange(30)
        return Trial(seed, backend, layout, fault, victim, delay, step)

    def run(self, hosts: Sequence[Host], patience: float) -> None:
        """Raises ProcessError unless all goes as promised. No other program may use the hosts."""
        files = _shared_files(hosts)
        places = [hosts[ord(letter) - ord("a")] for letter in self.layout]
        variables = {"RANKWISE_BACKEND": self.backend, "RANKWISE_HEARTBEAT_TIMEOUT": str(patience)}
        with forked_job(places, self._run_rank, variables) as (ranks, store, idle):
            for child in ranks:
                child.receive()
            victim = ranks[self.victim]
            if self.fault != "mismatch":
                time.sleep(self.delay)
                os.kill(victim.pid, signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
            for child in ranks:
                if child is not victim:
                    child.result()
            if self.fault == "stop":
                os.kill(victim.pid, signal.SIGCONT)
            if self.fault != "kill":
                victim.result()
            require_nothing_left(idle, store.request)
        if new := _shared_files(hosts) - files:
            raise ProcessError(f"/dev/shm has gained {sorted(new)}")

    def _run_rank(self, rank: int, pipe: Connection) -> None:
        # libuv keeps one pipe for the life of the process.
        rw.TCPStore("127.0.0.1", 0, is_server=True).close()
        before = usage()
        expected = rw.MismatchError if self.fault == "mismatch" else rw.PeerLostError
        with rw.Group() as world:
            pipe.send(None)
            try:
                self._work(world)
            except expected as error:
                self._require_blame(error)
            if self.fault == "stop" and rank == self.victim:
                self._require_refusal(world)
            else:
                self._shrink_and_continue(world)
        require_nothing_left(before)

    def _work(self, world: rw.Group) -> None:
        """Makes random calls until one raises."""
        rng = random.Random(self.seed)
        for step in itertools.count():
            odd = self.fault == "mismatch" and step == self.mismatch_step
            kind = rng.choice(workload.COLLECTIVES if odd else workload.CALLS)
            length = rng.choice(_LENGTHS)
            others = [(each, length) for each in ("all_gather", "broadcast") if each != kind]
            unlike = rng.choice([(kind, length + 1), (kind, length // 2), *others])
            if odd and world.rank == self.victim:
                kind, length = unlike
            workload.call(world, kind, step, length)
            if odd:
                raise ProcessError("the mismatch went unnoticed")

    def _require_blame(self, error: rw.Error) -> None:
        if error.ranks != [self.victim]:
            raise ProcessError(f"wrong blame, on {error.ranks}: {error}")

    def _require_refusal(self, world: rw.Group) -> None:
        try:
            world.shrink()
        except rw.PeerLostError as error:
            return self._require_blame(error)
        raise ProcessError("a lost rank got a group")

    def _shrink_and_continue(self, world: rw.Group) -> None:
        left = [r for r in range(RANKS) if r != self.victim or self.fault == "mismatch"]
        with world.shrink() as rest:
            if rest.global_ranks != left:
                raise ProcessError(f"the shrunk group has {rest.global_ranks}")
            for step, kind in enumerate(workload.CALLS):
                workload.call(rest, kind, step, _LENGTHS[(self.seed + step) % len(_LENGTHS)])
