"""How the launcher and the other commands report to the user."""

import contextlib
import os
from collections.abc import Iterable

# The exit codes that shells use.
NOT_EXECUTABLE, NOT_FOUND = 126, 127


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


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """Returns text such as "rank 3" or "ranks 0-2, 4"."""
    ranks = set(ranks)
    firsts = sorted(rank for rank in ranks if rank - 1 not in ranks)
    lasts = sorted(rank for rank in ranks if rank + 1 not in ranks)
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{noun if len(ranks) == 1 else noun + 's'} {', '.join(runs)}"
