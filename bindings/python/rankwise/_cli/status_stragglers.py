"""Finds the ranks that keep the others waiting, from the histories of their collectives.

A collective ends on all ranks at about the same time. So the less time a rank has spent in one, the
later it came, and no clocks need to agree.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rankwise import _native

_LEAST_CALLS = 8
_LEAST_SECONDS = 0.5
_MOST_SECONDS = 60.0
_LEAST_SHARE = 0.1


class Stragglers(NamedTuple):
    ranks: list[int]
    share: float
    """The part of their time that the other ranks would save if these were as quick as the rest."""
    seconds_per_call: float


def find_stragglers(ranks: Sequence[_native.RankStatus]) -> Stragglers | None:
    histories: dict[str, dict[int, dict[int, _native.CallRecord]]] = defaultdict(dict)
    for rank in ranks:
        for group in rank.groups:
            done = [call for call in group.calls if call.number and call.state == "done"]
            histories[group.id][rank.rank] = {call.number: call for call in done}
    found = [_in_group(by_rank) for by_rank in histories.values() if len(by_rank) > 1]
    return max(filter(None, found), key=lambda each: each.share, default=None)


def _in_group(by_rank: dict[int, dict[int, _native.CallRecord]]) -> Stragglers | None:
    numbers = sorted(set.intersection(*map(set, by_rank.values())))
    clock = next(iter(by_rank.values()))
    ends = {number: clock[number].start + clock[number].duration for number in numbers}
    numbers = [number for number in numbers if ends[numbers[-1]] - ends[number] < _MOST_SECONDS]
    if len(numbers) < _LEAST_CALLS:
        return None
    span = ends[numbers[-1]] - ends[numbers[0]]
    if span < _LEAST_SECONDS:
        return None

    longest = {n: max(calls[n].duration for calls in by_rank.values()) for n in numbers[1:]}
    lateness = {}
    for rank, calls in by_rank.items():
        delays = sorted(first - calls[number].duration for number, first in longest.items())
        lateness[rank] = sum(delays[:-2])  # A pause or two, as for a checkpoint, make no straggler.

    # Stragglers are at most half of the ranks, and stand well apart from the rest.
    order = sorted(lateness, key=lambda rank: -lateness[rank])
    gaps = {n: lateness[order[n - 1]] - lateness[order[n]] for n in range(1, len(order) // 2 + 1)}
    count = max(gaps, key=lambda n: gaps[n])
    if gaps[count] < max(_LEAST_SHARE * span, lateness[order[count]]):
        return None
    cost = lateness[order[0]] - lateness[order[count]]
    return Stragglers(sorted(order[:count]), cost / span, cost / max(len(longest) - 2, 1))
