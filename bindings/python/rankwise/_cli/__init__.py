"""The `rankwise` command."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

import rankwise
from rankwise._launch.errors import CommandError, say

# Each is a module with main(arguments). Only the chosen one is imported, so that it starts sooner.
_COMMANDS = {
    "run": "run a program as several ranks, on one node or more",
    "worker": "serve a Session's controller with workers on this node",
    "doctor": "show what works here, and check that a job's ranks reach each other",
    "status": "show what a running or hung job's ranks are doing",
    "bench": "measure the collectives on this host",
    "config": "show where the C++ headers, library and build files are",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    listing = "".join(f"\n  {name:8}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="rankwise",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        epilog=f"commands:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rankwise {rankwise.__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help="one of those below")
    # Only the first word, so that this parser cannot claim a flag meant for the user's program.
    command = importlib.import_module(f"{__name__}.{parser.parse_args(arguments[:1]).command}")
    try:
        code: int = command.main(arguments[1:])
    except CommandError as error:
        say(str(error))
        return error.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code
