"""Turns the runs of one_host.py into medians, ratios and tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

OURS = "rankwise"
_KEY = ("collective", "type", "redop", "size")
_LIMITS = ("flag", "memcpy")


@dataclass(frozen=True)
class Run:
    """One sweep."""

    library: str
    transport: str
    results: list[dict[str, Any]]


def summarise(runs: Iterable[Run]) -> dict[str, Any]:
    """Returns the cells of one language, and the geometric means of their ratios.

    A library's time is the median over the rounds, on its best transport in that cell. A ratio is
    the faster MPI's time over ours, so below 1 is a loss.
    """
    samples: dict[tuple[Any, ...], dict[str, dict[str, list[float]]]] = {}
    limits: dict[tuple[Any, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for result in run.results:
            key = tuple(result[field] for field in _KEY)
            cell = samples.setdefault(key, {})
            rounds = cell.setdefault(run.library, {}).setdefault(run.transport, [])
            rounds.append(result["time_us"])
            for name in _LIMITS:
                if f"{name}_us" in result:
                    limits[key][name].append(result[f"{name}_us"])

    cells = []
    ratios = defaultdict(list)
    for key, libraries in samples.items():
        best = {
            library: min((statistics.median(times), name) for name, times in transports.items())
            for library, transports in libraries.items()
        }
        ratio = min(time for library, (time, _) in best.items() if library != OURS) / best[OURS][0]
        ratios[key[0]].append(ratio)
        cells.append(
            {
                **dict(zip(_KEY, key, strict=True)),
                "time_us": {library: time for library, (time, _) in best.items()},
                "transport": {library: name for library, (_, name) in best.items()},
                "ratio": ratio,
                "limits_us": {name: statistics.median(each) for name, each in limits[key].items()},
                "rounds_us": libraries,
            }
        )
    means = {name: statistics.geometric_mean(values) for name, values in ratios.items()}
    means["all cells"] = statistics.geometric_mean(cell["ratio"] for cell in cells)
    return {"cells": cells, "geometric_means": means}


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
        yield f"  {name:16}{mean:6.2f}   worst {worst:.2f}, slower in {losses} of {len(cells)}"


def size_text(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
