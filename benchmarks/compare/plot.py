"""Draws the JSON of one_host.py: time against size for each library, with a panel for each call."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

import ratios

_COLUMNS = 4
_STYLES = {ratios.OURS: "o-", ratios.SHARED: "o:", "Open MPI": "s--", "MPICH": "^--"}


def draw_panel(panel: Any, name: str, cells: list[dict[str, Any]], mean: float) -> None:
    sizes = [cell["size"] for cell in cells]
    for library in cells[0]["time_us"]:
        times = [cell["time_us"][library] for cell in cells]
        label = "rankwise, shared buffers" if library == ratios.SHARED else library
        panel.loglog(sizes, times, _STYLES[library], label=label, markersize=3, linewidth=1.3)
    if cells[0]["limits_us"]:
        limits = [max(cell["limits_us"].values()) for cell in cells]
        panel.loglog(sizes, limits, ":", color="gray", label="a bare flag, or local copies")
    ticks = sizes[:: max(len(sizes) // 4, 1)]
    panel.set_xticks(ticks, [ratios.size_text(size) for size in ticks])
    panel.minorticks_off()
    panel.grid(alpha=0.25)
    panel.set_title(f"{name}: {mean:.1f} times as fast")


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

    columns = min(len(calls), _COLUMNS)
    rows = -(-len(calls) // columns)
    figure = Figure(figsize=(1 + 3.2 * columns, 0.8 + 2.6 * rows), layout="constrained")
    for number, (name, cells) in enumerate(calls.items(), 1):
        panel = figure.add_subplot(rows, columns, number)
        draw_panel(panel, name, cells, summary["geometric_means"][name])
    figure.axes[0].legend(frameon=False)
    figure.supylabel("Microseconds a call (lower is faster)")
    figure.suptitle(
        f"{language}, {comparison['ranks']} ranks on {comparison['machine']['cpu']}. "
        "Ratios are geometric means, against the faster MPI at each size."
    )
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
