"""The `rankwise` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

import rankwise
from rankwise._cli import bench, doctor, run, status
from rankwise._cli.common import CommandError, say

# Each module has SUMMARY and main(arguments).
_COMMANDS = {"run": run, "doctor": doctor, "status": status, "bench": bench}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    listing = "".join(f"\n  {name:8}{module.SUMMARY}" for name, module in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="rankwise",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        epilog=f"commands:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rankwise {rankwise.__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help="one of those below")
    # Only the first word, so that this parser cannot claim a flag meant for the user's program.
    command = _COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        code: int = command.main(arguments[1:])
    except CommandError as error:
        say(str(error))
        return error.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code
