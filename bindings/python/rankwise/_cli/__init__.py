"""The `rankwise` command."""

import argparse
import importlib
import os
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
        epilog=f"commands:{listing}\n\n`rankwise help COMMAND` gives the rules behind its flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rankwise {rankwise.__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help="one of those below")
    wants_rules = arguments[:1] == ["help"]
    # Only one word, so that this parser cannot claim a flag meant for the user's program.
    word = (arguments[1:2] or ["--help"]) if wants_rules else arguments[:1]
    command = importlib.import_module(f"{__name__}.{parser.parse_args(word).command}")
    try:
        if wants_rules:
            print(command.__doc__)
        code: int = 0 if wants_rules else command.main(arguments[1:])
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python would report the closed pipe again, when it flushes at the exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except CommandError as error:
        say(str(error))
        return error.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code
