"""Turns the ranks' answers into the rows and the verdict that `rankwise status` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rankwise import _native
from rankwise._cli.status_stragglers import find_stragglers
from rankwise._launch.errors import name_ranks

_STUCK_SECONDS = 1.0  # A shorter wait is normal.


@dataclass
class Row:
    """Describes a rank by the call that it is in, or else by its last call."""

    rank: int
    host: str | None
    pid: int | None
    state: str
    group: str | None = None
    number: int | None = None
    call: str | None = None
    seconds: float | None = None  # The time since the rank entered the call, or left it.
    waits_for: list[int] = field(default_factory=list)
    error: str | None = None
    calls_per_second: float = 0
    bytes_per_second: float = 0
    share_in_calls: float = 0
    stack: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        call = f"call #{self.number}, {self.call}," if self.number else self.call
        return f'{call} on group "{self.group}"'


class Diagnosis:
    def __init__(self, ranks: Sequence[_native.RankStatus], now: float) -> None:
        # This holds, for each group, the number of the last collective that each rank has begun.
        self._reached: dict[str, dict[int, int]] = {}
        for rank in ranks:
            for group in rank.groups:
                last = max((call.number for call in group.calls), default=0)
                self._reached.setdefault(group.id, {})[rank.rank] = last
        self._stragglers = find_stragglers(ranks)
        self.rows = [self._describe(rank, now) for rank in ranks]
        self.verdict, self.culprits = self._judge()

    def _describe(self, rank: _native.RankStatus, now: float) -> Row:
        row = Row(rank.rank, rank.host or None, rank.pid or None, rank.state)
        if rank.state != "answered":
            return row
        groups, row.stack = rank.groups, rank.stack
        row.calls_per_second = sum(group.activity.calls_per_second for group in groups)
        row.bytes_per_second = sum(group.activity.bytes_per_second for group in groups)
        row.share_in_calls = min(sum(group.activity.share_in_calls for group in groups), 1)
        calls = [(group.id, call) for group in groups for call in group.calls]
        waits = [each for each in calls if each[1].state == "running" and each[1].awaited]
        current = [group for group in groups if not group.replaced]
        row.error = next((group.error for group in current if group.error), None)
        row.state = "failed" if row.error else "busy" if current or not groups else "shrinking"
        if waits:
            row.state = "waiting"
            row.group, call = max(waits, key=lambda each: each[1].duration)
            row.seconds = call.duration
            row.waits_for = self._needed(rank.rank, row.group, call)
        elif calls:
            row.group, call = max(calls, key=lambda each: each[1].start)
            ended = call.start + (0 if call.state == "running" else call.duration)
            row.seconds = max(now - ended, 0.0)
        else:
            return row
        row.number, row.call = call.number or None, call.call
        return row

    def _needed(self, rank: int, group: str, call: _native.CallRecord) -> list[int]:
        reached = self._reached[group]
        if call.number:
            return [peer for peer, last in reached.items() if last < call.number]
        return [call.peer] if call.peer >= 0 else [peer for peer in reached if peer != rank]

    def _in_state(self, *states: str) -> list[int]:
        return [row.rank for row in self.rows if row.state in states]

    def _judge(self) -> tuple[str, list[int]]:
        if missing := self._in_state("missing"):
            return f"{_subject(missing, 'has', 'have')} not joined", missing
        if silent := self._in_state("silent"):
            subject = _subject(silent, "does", "do")
            return f"{subject} not answer: stopped, frozen or cut off", silent
        lost = self._in_state("lost")
        if failed := [row for row in self.rows if row.error]:
            first_line = str(failed[0].error).partition("\n")[0]
            who = name_ranks([row.rank for row in failed])
            return f"a group has failed on {who}: {first_line}", lost
        if self._in_state("shrinking") and (late := self._in_state("busy", "waiting")):
            return f"{_subject(late, 'has', 'have')} not finished shrink()", late
        stuck = [
            r for r in self.rows if r.state == "waiting" and (r.seconds or 0) >= _STUCK_SECONDS
        ]
        if stuck:
            return self._trace_waits(max(stuck, key=lambda row: row.seconds or 0))
        if slow := self._stragglers:
            return (
                f"{_subject(slow.ranks, 'is a straggler', 'are stragglers')}, and the others lose "
                f"{slow.share:.0%} of their time by waiting, or {slow.seconds_per_call * 1e3:.3g} "
                "ms a call"
            ), slow.ranks
        without = f" without {name_ranks(lost)}" if lost else ""
        return f"running{without}: no rank has waited for {_STUCK_SECONDS:g} s", []

    def _trace_waits(self, start: Row) -> tuple[str, list[int]]:
        """Follows the waits to ranks that wait for nobody, or else around a cycle."""
        rows = {row.rank: row for row in self.rows}  # A job that has healed has gaps in its ranks.
        if gone := sorted({rank for row in self.rows for rank in row.waits_for} - rows.keys()):
            return f"{_subject(gone, 'is', 'are')} no longer in the job", gone
        seen, queue = {start.rank}, [start]
        for row in queue:
            peers = [rows[rank] for rank in row.waits_for]
            if free := [peer.rank for peer in peers if peer.state != "waiting"]:
                subject = _subject(free, "has", "have")
                verb = "reached" if row.number else f"answered rank {row.rank}'s"
                return f"{subject} not {verb} {row.place}", free
            queue += [peer for peer in peers if peer.rank not in seen]
            seen.update(row.waits_for)

        path = [start]
        while path[-1].waits_for and path[-1] not in path[:-1]:
            path.append(rows[path[-1].waits_for[0]])
        cycle = path[path.index(path[-1]) : -1]
        if not cycle:
            return f"all its ranks are in {path[-1].place}", []
        if any((row.seconds or 0) < _STUCK_SECONDS for row in cycle):
            return f"rank {start.rank} waits in {start.place} for {name_ranks(start.waits_for)}", []
        links = (f"rank {r.rank} waits in {r.place} for rank {r.waits_for[0]}" for r in cycle)
        return "deadlock: " + "; ".join(links), sorted(row.rank for row in cycle)


def _subject(ranks: Sequence[int], one: str, many: str) -> str:
    return f"{name_ranks(ranks)} {one if len(ranks) == 1 else many}"
