"""`rankwise run`: turns its command line into a job."""

import argparse
import contextlib
import os
import shutil
import sys

from rankwise._cli.common import NOT_EXECUTABLE, NOT_FOUND, CommandError, rank_count
from rankwise._cli.launcher import DEFAULT_GRACE, launch

SUMMARY = "run a program as several ranks on this host"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise run",
        usage="%(prog)s -n N [OPTIONS] [-m] PROGRAM [ARGS ...]",
        description="Runs N copies of a program as the ranks of one job. If one fails, stops the "
        "others and exits with its code.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--ranks", metavar="N", type=rank_count, required=True, help="the number of ranks"
    )
    parser.add_argument(
        "-m", "--module", action="store_true", help="PROGRAM is a module, as in `python -m`"
    )
    parser.add_argument(
        "--min-ranks",
        metavar="M",
        type=rank_count,
        help="let the job go on, and succeed, while M ranks have not failed (default: N)",
    )
    parser.add_argument(
        "--grace",
        metavar="SECONDS",
        type=_seconds,
        default=DEFAULT_GRACE,
        help="how long a rank that is told to stop has before SIGKILL (default: %(default)g)",
    )
    parser.add_argument(
        "words",
        metavar="PROGRAM [ARGS ...]",
        nargs=argparse.REMAINDER,
        help="a Python script or any executable, and its arguments",
    )
    options = parser.parse_args(arguments)
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        parser.error("give a PROGRAM to run")
    spare = options.ranks - (options.min_ranks or options.ranks)
    if spare < 0:
        parser.error(f"--min-ranks is {options.min_ranks}, and there are {options.ranks} ranks")
    start = [sys.executable, "-m", words[0]] if options.module else _resolve(words[0])
    return launch([*start, *words[1:]], options.ranks, options.grace, spare)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def _resolve(program: str) -> list[str]:
    """Returns the start of the command that runs `program`, or says why nothing can."""
    if program.endswith(".py") and os.path.isfile(program):
        return [sys.executable, "--", program]
    if shutil.which(program):
        return [program]
    if not os.path.exists(program):
        where = "" if os.sep in program else " here or on PATH"
        raise CommandError(f"cannot run {program!r}: no such file{where}", NOT_FOUND)
    if os.path.isdir(program):
        raise CommandError(f"cannot run {program!r}: it is a directory", NOT_EXECUTABLE)
    if not os.access(program, os.X_OK):
        raise CommandError(
            f"cannot run {program!r}: it is not executable. Use chmod +x, or put its interpreter "
            "before it",
            NOT_EXECUTABLE,
        )
    raise CommandError(f"cannot run {program!r}: it is not on PATH. Write ./{program}", NOT_FOUND)
