"""Draws the JSON of one_host.py: the ratio to MPI against size, with a line for each call."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

import ratios

_MARKERS = "os^vDPX"


def draw(comparison: dict[str, Any], language: str) -> Figure:
    summary = comparison["languages"][language]
    calls: dict[str, list[dict[str, Any]]] = {}
    for cell in summary["cells"]:
        if cell["size"]:
            calls.setdefault(cell["collective"], []).append(cell)
    if any(len({cell["size"] for cell in cells}) < len(cells) for cells in calls.values()):
        raise ValueError("a plot takes one datatype and one operator")
    if not calls:
        raise ValueError("no call in it has a size")

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for (name, cells), marker in zip(calls.items(), itertools.cycle(_MARKERS)):
        label = f"{name}: {summary['geometric_means'][name]:.1f} times as fast"
        points = [cell["size"] for cell in cells], [cell["ratio"] for cell in cells]
        axes.loglog(*points, marker=marker, label=label, markersize=3.5, linewidth=1.3, base=2)
    axes.axhline(1, color="black", linewidth=1)
    sizes = sorted({cell["size"] for cells in calls.values() for cell in cells})
    ticks = sizes[:: max(len(sizes) // 6, 1)]
    axes.set_xticks(ticks, [ratios.size_text(size) for size in ticks])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set_ylabel("MPI's time over rankwise's (above 1, rankwise wins)")
    axes.set_title(
        f"{language}, {comparison['ranks']} ranks on {comparison['machine']['cpu']}, "
        "against the faster MPI at each size"
    )
    figure.legend(loc="outside right center", title="Geometric means", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by one_host.py --json")
    parser.add_argument("picture", type=Path, help="its ending gives the format, such as .svg")
    parser.add_argument("--language", choices=["C++", "Python"], help="default: the first in it")
    options = parser.parse_args()
    rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "rankwise"})
    try:
        comparison = json.loads(options.json.read_text())
        language = options.language or next(iter(comparison["languages"]))
        draw(comparison, language).savefig(options.picture)
    except KeyError as error:
        parser.error(f"{options.json} has no {error}; is it from one_host.py --json?")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
