"""What the subcommands share: messages, errors and argument types."""

import argparse
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

# The codes that shells use.
NOT_EXECUTABLE = 126
NOT_FOUND = 127

_MAX_RANKS_PER_HOST = 4096


class CommandError(Exception):
    """Ends the command with a message and an exit code, without a traceback."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def say(message: str) -> None:
    """Writes a line to standard error in one piece, since the ranks write there too."""
    # A closed pipe or a lost terminal must not keep the launcher from stopping the ranks.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"rankwise: {message}\n"))


def become(command: list[str], variables: Mapping[str, str] = os.environ) -> NoReturn:
    """Replaces this process with the command."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would pass on.
    os.execvpe(command[0], command, variables)


def rank_count(text: str) -> int:
    """The argparse type of a number of ranks."""
    with contextlib.suppress(ValueError):
        if 1 <= (count := int(text)) <= _MAX_RANKS_PER_HOST:
            return count
    raise argparse.ArgumentTypeError(
        f"the number of ranks must be a whole number from 1 to {_MAX_RANKS_PER_HOST}, not {text!r}"
    )


def seconds(text: str) -> float:
    """The argparse type of a time."""
    with contextlib.suppress(ValueError):
        if (value := float(text)) >= 0:
            return value
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)


def name_ranks(ranks: Sequence[int], noun: str = "rank") -> str:
    """Such as "rank 3" or "ranks 0-2, 4"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listing = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
    return f"{noun} {listing}" if len(ranks) == 1 else f"{noun}s {listing}"
