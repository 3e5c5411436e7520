"""Turns the runs of one_host.py into medians, ratios and tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Cell = dict[str, Any]

OURS = "rankwise"
SHARED = "shared"
"""rankwise on buffers from Group::empty. It is compared with OURS, and is not a peer."""
_SHARED_FROM = 128 << 10
_KEY = ("collective", "type", "redop", "size")
_LIMITS = ("flag", "memcpy")


@dataclass(frozen=True)
class Run:
    """One sweep."""

    library: str
    transport: str
    results: list[dict[str, Any]]


def _name(result: dict[str, Any]) -> str:
    root = result.get("root", -1)
    return str(result["collective"]) + ("" if root in (-1, "rotate") else f", root {root}")


def summarise(runs: Iterable[Run]) -> dict[str, Any]:
    """Returns the cells of one language, and the geometric means of their ratios.

    A library's time is the median over the rounds, on its best transport in that cell. A ratio is
    the faster MPI's time over ours, so below 1 is a loss.
    """
    samples: dict[tuple[Any, ...], dict[str, dict[str, list[float]]]] = {}
    limits: dict[tuple[Any, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for result in run.results:
            key = (_name(result), *(result[field] for field in _KEY[1:]))
            cell = samples.setdefault(key, {})
            rounds = cell.setdefault(run.library, {}).setdefault(run.transport, [])
            rounds.append(result["time_us"])
            for name in _LIMITS:
                if f"{name}_us" in result:
                    limits[key][name].append(result[f"{name}_us"])

    cells = []
    for key, libraries in samples.items():
        best = {
            library: min((statistics.median(times), name) for name, times in transports.items())
            for library, transports in libraries.items()
        }
        peer = min(time for library, (time, _) in best.items() if library not in (OURS, SHARED))
        cells.append(
            {
                **dict(zip(_KEY, key, strict=True)),
                "time_us": {library: time for library, (time, _) in best.items()},
                "transport": {library: name for library, (_, name) in best.items()},
                "ratio": peer / best[OURS][0],
                "limits_us": {name: statistics.median(each) for name, each in limits[key].items()},
                "rounds_us": libraries,
            }
        )
    return {
        "cells": cells,
        "geometric_means": _means(cells, lambda cell: cell["ratio"]),
        "geometric_means_at_limit": _means(cells, _ratio_at_limit),
        "geometric_means_of_shared": _means(cells, _gain_of_shared),
    }


def _means(cells: list[Cell], ratio: Callable[[Cell], float | None]) -> dict[str, float]:
    ratios = defaultdict(list)
    for name in dict.fromkeys(cell["collective"] for cell in cells) | {"all cells": None}:
        for cell in cells:
            if name in (cell["collective"], "all cells") and (value := ratio(cell)) is not None:
                ratios[name].append(value)
    return {name: statistics.geometric_mean(values) for name, values in ratios.items()}


def _ratio_at_limit(cell: Cell) -> float | None:
    """The ratio of a call that took only as long as the larger of its two limits."""
    limits = cell["limits_us"].values()
    return cell["ratio"] * cell["time_us"][OURS] / max(limits) if limits else None


def _gain_of_shared(cell: Cell) -> float | None:
    times = cell["time_us"]
    return times[OURS] / times[SHARED] if SHARED in times and cell["size"] >= _SHARED_FROM else None


def table(language: str, summary: dict[str, Any]) -> Iterator[str]:
    """The lines that show a summary."""
    heading = None
    for cell in summary["cells"]:
        times = cell["time_us"]
        peers = [library for library in times if library != OURS]
        words = [cell[field] for field in _KEY[:3] if cell[field] != "none"]
        if heading != words:
            heading = words
            yield f"\n{language}, {' '.join(words)}: microseconds a call"
            columns = "".join(f"{library:>12}{'':9}" for library in peers)
            limits = "".join(f"{name:>11}" for name in cell["limits_us"])
            yield f"{'size':>9}{limits}{OURS:>12}{columns}{'ratio':>7}"
        columns = "".join(f"{times[name]:12.3f} {cell['transport'][name]:8}" for name in peers)
        limits = "".join(f"{time:11.3f}" for time in cell["limits_us"].values())
        verdict = "  LOSS" if cell["ratio"] < 1 else ""
        size = size_text(cell["size"])
        yield f"{size:>9}{limits}{times[OURS]:12.3f}{columns}{cell['ratio']:7.2f}{verdict}"

    yield f"\n{language}: geometric mean of the faster peer's time over rankwise's"
    for name, mean in summary["geometric_means"].items():
        cells = [cell for cell in summary["cells"] if name in (cell["collective"], "all cells")]
        losses = sum(cell["ratio"] < 1 for cell in cells)
        worst = min(cell["ratio"] for cell in cells)
        line = f"  {name:20}{mean:6.2f}   worst {worst:.2f}, slower in {losses} of {len(cells)}"
        if at_limit := summary["geometric_means_at_limit"].get(name):
            line += f"; {at_limit:.2f} at the limits"
        yield line
    if summary["geometric_means_of_shared"]:
        yield f"\n{language}: time on private over shared buffers, from {size_text(_SHARED_FROM)}"
    for name, mean in summary["geometric_means_of_shared"].items():
        yield f"  {name:20}{mean:6.2f}"


def table_by_ranks(language: str, summaries: dict[int, dict[str, Any]]) -> Iterator[str]:
    """The geometric means of several rank counts, side by side."""
    yield f"\n{language}: geometric means by the number of ranks"
    yield f"  {'':20}" + "".join(f"{ranks:7}" for ranks in summaries)
    means = [summary["geometric_means"] for summary in summaries.values()]
    for name in means[0]:
        yield f"  {name:20}" + "".join(f"{each.get(name, math.nan):7.2f}" for each in means)


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
