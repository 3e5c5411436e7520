"""Divides the CPUs that this process may use among the ranks."""

import contextlib
import itertools
import math
import os
from pathlib import Path

_TOPOLOGY = Path("/sys/devices/system/cpu")
_CGROUPS = Path("/sys/fs/cgroup")


def usable(cgroups: Path = _CGROUPS) -> int:
    """Counts the CPUs within the cgroup's quota. A container often sees more than it may use."""
    count = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # The file may be absent or say "max".
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in names).split())
            if quota > 0:
                return min(count, math.ceil(quota / period))
    return count


def threads_each(ranks: int) -> int:
    """Returns OMP_NUM_THREADS, without which each rank's BLAS starts a thread for every core."""
    return max(1, usable() // ranks)


def cores() -> list[list[int]]:
    """Groups the allowed CPUs by physical core, with the cores of a socket next to each other."""

    def place(cpu: int) -> tuple[int, ...]:
        names = ("physical_package_id", "core_id")
        try:
            return tuple(int((_TOPOLOGY / f"cpu{cpu}/topology" / n).read_text()) for n in names)
        except OSError:
            return (0, cpu)

    places = {cpu: place(cpu) for cpu in sorted(os.sched_getaffinity(0))}
    ordered = sorted(places, key=places.__getitem__)
    return [list(core) for _, core in itertools.groupby(ordered, places.__getitem__)]


def shares(cores: list[list[int]], ranks: int) -> list[list[int]]:
    """Gives each rank whole cores if there are enough, or else CPUs, which ranks may share."""
    units = cores if ranks <= len(cores) else [[cpu] for core in cores for cpu in core]
    bounds = [rank * len(units) // ranks for rank in range(ranks + 1)]
    return [
        [cpu for unit in units[first : max(last, first + 1)] for cpu in unit]
        for first, last in itertools.pairwise(bounds)
    ]
