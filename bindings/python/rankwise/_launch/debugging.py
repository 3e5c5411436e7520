"""Lets the rank that has the launcher's standard input sit in a debugger."""

import inspect
import os
import sys

from rankwise import _environment as env

_A_DAY = "86400"


def variables(rank: int, stdin_rank: int | None) -> dict[str, str]:
    """Returns what a rank gets on top of its usual environment."""
    added: dict[str, str] = {}
    if stdin_rank is not None and os.isatty(0):  # The user has chosen a rank to talk to.
        added = {variable: _A_DAY for variable in env.TIMEOUTS if not variable.read()}
    if rank != (stdin_rank or 0) and env.BREAKPOINT.read() != "0":
        added[env.BREAKPOINT] = f"{__name__}.{skip_breakpoint.__name__}"
    return added


def advice(rank: object) -> str:
    return f"only one rank gets standard input; to debug this one, pass --stdin-rank {rank}"


def skip_breakpoint(*_: object, **__: object) -> None:
    """Stands in for breakpoint() on the other ranks, where a debugger would quit at once."""
    caller = inspect.stack(0)[1]
    place = f"{caller.filename}:{caller.lineno}"
    print(
        f"rankwise: skipping the breakpoint at {place}: {advice(env.RANK.read())}", file=sys.stderr
    )
