"""`rankwise status --watch`: a live view that fits the terminal."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Sequence

from rankwise._cli.common import table
from rankwise._cli.status_verdict import Diagnosis, Row

_INTERVAL = 1.0
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
"""These switch to the terminal's other screen and hide the cursor, and undo that."""
_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def watch(look: Callable[[], tuple[str, Diagnosis | None] | None]) -> None:
    """Shows the title and the diagnosis that `look` gives, until it gives None or Ctrl-C comes."""
    is_terminal = sys.stdout.isatty()
    print(_ENTER * is_terminal, end="")
    try:
        while found := look():
            width, height = shutil.get_terminal_size() if is_terminal else (200, sys.maxsize)
            lines = screen(*found, width, height)
            if is_terminal:
                print(_HOME + f"{_ERASE_LINE}\n".join(lines) + _ERASE_BELOW, end="", flush=True)
            else:
                print(*lines, "", sep="\n", flush=True)
            time.sleep(_INTERVAL)
    except KeyboardInterrupt:
        return
    finally:
        print(_LEAVE * is_terminal, end="", flush=True)
    print("The job has ended.")


def screen(title: str, diagnosis: Diagnosis | None, width: int, height: int) -> list[str]:
    """Where the ranks do not all fit, it keeps the culprits and those that wait least."""
    if diagnosis is None:
        return textwrap.wrap(title, max(width - 1, 1))[:height]
    top = [title, *textwrap.wrap(f"Verdict: {diagnosis.verdict}", max(width - 1, 1)), ""]
    rows, rest = diagnosis.rows, []
    room = max(height - len(top) - 1, 2)
    if len(rows) > room:
        order = sorted(rows, key=lambda r: (r.rank not in diagnosis.culprits, r.share_in_calls))
        rows, rest = sorted(order[: room - 1], key=lambda row: row.rank), order[room - 1 :]
    cells = [["RANK", "HOST", "STATE", "CALLS/S", "BYTES/S", "WAITING", "CALL"]]
    cells += [[str(r.rank), r.host or "-", r.state, *_rates([r]), r.call or "-"] for r in rows]
    if rest:
        cells.append([f"{len(rest)} more", "", "mean", *_rates(rest), ""])
    return [line[: width - 1] for line in [*top, *table(cells).splitlines()]]


def _rates(rows: Sequence[Row]) -> list[str]:
    share = sum(row.share_in_calls for row in rows) / len(rows)
    bar = "#" * round(10 * share)
    return [
        _short(sum(row.calls_per_second for row in rows) / len(rows)),
        _short(sum(row.bytes_per_second for row in rows) / len(rows)),
        f"{share:4.0%} {bar:.<10}",
    ]


def _short(number: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:.3g}T"
