"""Divides the CPUs that this process may use among the ranks."""

import itertools
import math
import os
from collections.abc import Iterable

from rankwise import _native

Domain = int | list["Domain"]
"""A CPU, or what a package, a NUMA node, a cache or a core consists of."""

_LEVELS = 4


def usable(root: str = "") -> int:
    """Counts the CPUs within the cgroup's quota. A container often sees more than it may use."""
    count, quota = len(os.sched_getaffinity(0)), _native.cpu_quota(root)
    return count if quota is None else min(count, math.ceil(quota))


def threads_each(ranks: int) -> int:
    """Returns OMP_NUM_THREADS, without which each rank's BLAS starts a thread for every core."""
    return max(1, usable() // ranks)


def topology(cpus: Iterable[int] = (), root: str = "") -> Domain:
    """Nests the CPUs, by default the allowed ones. `root` is the folder that holds /sys."""
    places = {cpu: _native.domains_of(cpu, root) for cpu in sorted(cpus or os.sched_getaffinity(0))}
    for cpu, place in places.items():
        if place[-1] < 0:
            place[-1] = cpu

    def nest(members: list[int], level: int) -> list[Domain]:
        if level == _LEVELS:
            return list(members)
        groups = itertools.groupby(members, lambda cpu: places[cpu][level])
        return [nest(list(group), level + 1) for _, group in groups]

    return nest(sorted(places, key=places.__getitem__), 0)


def _parts(domain: Domain, levels_down: int) -> list[Domain]:
    if levels_down == 0 or isinstance(domain, int):
        return [domain]
    return [part for child in domain for part in _parts(child, levels_down - 1)]


def _cpus(domains: list[Domain]) -> list[int]:
    return [cpu for cpu in _parts(domains, _LEVELS + 2) if isinstance(cpu, int)]


def shares(host: Domain, ranks: int) -> list[list[int]]:
    """Returns each rank's CPUs: whole cores if there are enough, or else CPUs that they may share.

    Consecutive ranks are neighbours. Each rank lies inside one cache, or else one NUMA node, or
    else one package, unless that would leave some rank with less than its even share.
    """
    depth = _LEVELS if ranks <= len(_parts(host, _LEVELS)) else _LEVELS + 1
    each = len(_parts(host, depth)) // ranks
    domains, room = [_parts(host, depth)], [ranks]
    for level in range(1, _LEVELS if each else 0):
        narrower = [_parts(domain, depth - level) for domain in _parts(host, level)]
        fitting = [len(units) // each for units in narrower]
        if min(fitting) > 0 and sum(fitting) >= ranks:
            domains, room = narrower, fitting
    counts = [0] * len(domains)
    for _ in range(ranks):
        counts[min(range(len(domains)), key=lambda i: (counts[i] + 1) / room[i])] += 1
    return [share for pair in zip(domains, counts, strict=True) for share in _divide(*pair)]


def _divide(units: list[Domain], ranks: int) -> list[list[int]]:
    starts = [rank * len(units) // ranks for rank in range(ranks)]
    return [
        _cpus(units[first : max(last, first + 1)])
        for first, last in itertools.pairwise([*starts, len(units)])
    ]
