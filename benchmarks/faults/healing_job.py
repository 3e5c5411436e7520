"""A job that heals itself: its ranks sum without pause, shrink after a loss and admit newcomers."""

import contextlib
import ctypes
import functools
import json
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import numpy as np

import rankwise as rw
from fault_harness import HANG_SECONDS, Usage, usage
from hosts import Host
from processes import Child, ProcessError, context, rank_variables

_PORT = 29500  # The hosts are this program's own.
_LENGTH = 16_384


class Status(ctypes.Structure):
    """What a process shows of itself, in shared memory."""

    _fields_ = (
        ("is_member", ctypes.c_bool),
        ("global_rank", ctypes.c_int),
        ("size", ctypes.c_int),  # That of the group of its last sum.
        ("sums", ctypes.c_long),
        ("changed_at", ctypes.c_double),  # When its first sum in that group ended.
        ("arrived_at", ctypes.c_double),  # When it last began to join.
        ("refusal", ctypes.c_char * 300),  # Why it last ceased to be a member.
        ("asked", ctypes.c_bool),  # It answers with its Usage, and clears this.
    )


class Process:
    def __init__(self, child: Child, host: Host, status: Status) -> None:
        self.child, self.host, self.status = child, host, status

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):  # Its end has been reported already.
            os.kill(self.child.pid, number)

    def count_descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.child.pid}/fd"))

    def usage(self) -> Usage:
        self.status.asked = True
        return Usage(*self.child.receive())


class HealingJob(contextlib.ExitStack):
    """Rank 0 hosts the first coordinator. A process that is refused as a member joins afresh."""

    def __init__(self, places: Sequence[Host], variables: dict[str, str], pause: float = 0) -> None:
        """`pause` is the time that each rank sleeps between its sums."""
        super().__init__()
        self._variables, self._pause = variables, pause
        self._addresses = ",".join(dict.fromkeys(host.address for host in places))
        self._log = self.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        self.processes: list[Process] = []
        self.callback(lambda: self.kill(*self.processes))
        for rank, host in enumerate(places):
            self._start(host, rank_variables(rank, len(places), places[0].address, _PORT))

    def __enter__(self) -> "HealingJob":
        return self

    def add_newcomer(self, host: Host) -> Process:
        return self._start(host, None)

    def kill(self, *processes: Process) -> None:
        for each in processes:
            each.signal(signal.SIGKILL)
        for each in processes:
            each.child.__exit__()
            self.processes.remove(each)

    def members(self) -> list[Process]:
        """By rank, so the first hosts the coordinator."""
        members = (each for each in self.processes if each.status.is_member)
        return sorted(members, key=lambda each: each.status.global_rank)

    def await_sums(self, processes: Sequence[Process]) -> bool:
        """Waits until exactly those sum together. Returns False if none is a member any more."""
        before = [each.status.sums for each in processes]
        statuses = [each.status for each in processes]

        def is_whole() -> bool:
            for index, status in enumerate(statuses):
                if not status.is_member or status.size != len(statuses):
                    before[index] = status.sums
            return all(now.sums > then + 2 for now, then in zip(statuses, before, strict=True))

        self.await_that(lambda: is_whole() or not any(each.is_member for each in statuses))
        return any(each.is_member for each in statuses)

    def await_that(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            for each in self.processes:
                each.child.require_no_message()
            if time.monotonic() > deadline:
                raise ProcessError("the job hangs")
            time.sleep(0.005)

    def require_one_history(self) -> None:
        """Each group that has summed may have only ranks of the one before, and new numbers."""
        self._log.seek(0)
        entries = sorted(json.loads(line) for line in self._log.read().splitlines())
        summed = {name for _, name, _, _, _, has_summed in entries if has_summed}
        owners: dict[int, int] = {}
        groups: dict[str, list[int]] = {}
        for _, name, ranks, rank, pid, _ in entries:
            if owners.setdefault(rank, pid) != pid or groups.setdefault(name, ranks) != ranks:
                raise ProcessError(f"rank {rank} or group {name} exists twice")
        last: list[int] = []
        newest = -1
        for name in filter(summed.__contains__, groups):
            if any(rank <= newest and rank not in last for rank in groups[name]):
                raise ProcessError(f"there were two jobs: {last}, and {groups[name]} in {name}")
            last, newest = groups[name], max(newest, *groups[name])

    def _start(self, host: Host, place: dict[str, str] | None) -> Process:
        status = context.RawValue(Status)
        status.is_member = place is not None
        body = functools.partial(self._run, host, place, status)
        self.processes.append(Process(Child("a rank", body, HANG_SECONDS), host, status))
        return self.processes[-1]

    def _run(
        self, host: Host, place: dict[str, str] | None, status: Status, pipe: Connection
    ) -> None:
        host.enter()
        os.environ.update(self._variables | (place or {}))
        group = rw.Group() if place else None
        while True:
            while group is None:
                status.arrived_at = time.monotonic()
                with contextlib.suppress(rw.RendezvousError):  # The job may have ended.
                    group = rw.Group(join=True, master_addr=self._addresses, master_port=_PORT)
            with group as old:
                group = self._use(old, status, pipe)
                status.is_member = group is not None

    def _use(self, group: rw.Group, status: Status, pipe: Connection) -> rw.Group | None:
        """Returns the group that follows this one, or None if this process is not in it."""
        ranks = group.global_ranks
        status.global_rank, status.is_member = ranks[group.rank], True
        self._record(group, has_summed=False)
        try:
            for step in range(1 << 62):
                x = np.full(_LENGTH, ranks[group.rank] + step % 1000, np.float32)
                if not (group.all_reduce(x) == sum(ranks) + step % 1000 * len(ranks)).all():
                    raise ProcessError(f"a wrong sum in {group}")
                if step == 0:
                    status.changed_at, status.size = time.monotonic(), len(ranks)
                    self._record(group, has_summed=True)
                status.sums += 1
                if status.asked:
                    status.asked = False
                    pipe.send(tuple(usage()))
                if self._pause:
                    time.sleep(self._pause)
                if (larger := group.grow()) is not group:
                    return larger
        except rw.PeerLostError as loss:
            try:
                return group.shrink()
            except rw.PeerLostError as error:
                story = f"rank {status.global_rank}: {str(loss)[:120]}; then {error}"
                status.refusal = story.encode()[:299]
        return None

    def _record(self, group: rw.Group, has_summed: bool) -> None:
        ranks = group.global_ranks
        entry = [time.monotonic(), group.id, ranks, ranks[group.rank], os.getpid(), has_summed]
        self._log.write(json.dumps(entry).encode() + b"\n")
