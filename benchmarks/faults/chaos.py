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
from fault_harness import Crew, TroubleError, require_nothing_left, usage
from hosts import Host

RANKS = 4
_LENGTHS = (1, 30, 2000, 40_000, 300_000)


@dataclass(frozen=True)
class Trial:
    seed: int
    backend: str
    layout: str
    """A letter for each rank's host."""
    fault: str
    victim: int
    delay: float
    """Seconds from the forming of the group to the signal."""
    odd_step: int
    """The call in which the victim of a mismatch differs."""

    @staticmethod
    def draw(seed: int, backends: Sequence[str]) -> "Trial":
        chance = random.Random(seed)
        backend = chance.choice(backends)
        layout = "aaaa" if backend == "shm" else chance.choice(["aabb", "abab", "abbb", "abca"])
        fault = chance.choice(["kill", "stop", "mismatch"])
        victim, delay, step = chance.randrange(RANKS), chance.random() / 5, chance.randrange(30)
        return Trial(seed, backend, layout, fault, victim, delay, step)

    def run(self, hosts: Sequence[Host], patience: float) -> None:
        """Raises TroubleError unless all goes as promised."""
        files = set(os.listdir("/dev/shm"))
        places = [hosts[ord(letter) - ord("a")] for letter in self.layout]
        variables = {"RANKWISE_BACKEND": self.backend, "RANKWISE_HEARTBEAT_TIMEOUT": str(patience)}
        with Crew(places, self._play, variables) as crew:
            for member in crew.ranks:
                member.hear()
            victim = crew.ranks[self.victim]
            if self.fault != "mismatch":
                time.sleep(self.delay)
                victim.signal(signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
            for member in crew.ranks:
                if member is not victim:
                    member.require_clean_exit()
            if self.fault == "stop":
                victim.signal(signal.SIGCONT)
            if self.fault != "kill":
                victim.require_clean_exit()
            require_nothing_left(crew.idle_store, crew.store.ask)
        if new := set(os.listdir("/dev/shm")) - files:
            raise TroubleError(f"/dev/shm has gained {sorted(new)}")

    def _play(self, rank: int, pipe: Connection) -> None:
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
                self._be_refused(world)
            else:
                self._go_on(world)
        require_nothing_left(before)

    def _work(self, world: rw.Group) -> None:
        """Ends only by an exception."""
        chance = random.Random(self.seed)
        for step in itertools.count():
            odd = self.fault == "mismatch" and step == self.odd_step
            kind = chance.choice(workload.COLLECTIVES if odd else workload.CALLS)
            length = chance.choice(_LENGTHS)
            others = [(each, length) for each in ("all_gather", "broadcast") if each != kind]
            unlike = chance.choice([(kind, length + 1), (kind, length // 2), *others])
            if odd and world.rank == self.victim:
                kind, length = unlike
            workload.call(world, kind, step, length)
            if odd:
                raise TroubleError("the mismatch went unnoticed")

    def _require_blame(self, error: rw.Error) -> None:
        if error.ranks != [self.victim]:
            raise TroubleError(f"wrong blame, on {error.ranks}: {error}")

    def _be_refused(self, world: rw.Group) -> None:
        try:
            world.shrink()
        except rw.PeerLostError as error:
            return self._require_blame(error)
        raise TroubleError("a lost rank got a group")

    def _go_on(self, world: rw.Group) -> None:
        left = [r for r in range(RANKS) if r != self.victim or self.fault == "mismatch"]
        with world.shrink() as rest:
            if rest.global_ranks != left:
                raise TroubleError(f"the shrunk group has {rest.global_ranks}")
            for step, kind in enumerate(workload.CALLS):
                workload.call(rest, kind, step, _LENGTHS[(self.seed + step) % len(_LENGTHS)])
