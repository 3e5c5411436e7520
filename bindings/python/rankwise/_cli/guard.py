"""A process that kills a job's process groups if the launcher dies without doing so.

The kernel's parent-death signal reaches the ranks, but not the processes that they started. The
launcher writes a line to our standard input for each group: its number when it starts, and minus
its number when it has emptied. The input ends when the launcher does, however that happens.

This runs as a script, without the package, so that it is small and starts fast.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    groups: set[int] = set()
    for group in map(int, sys.stdin):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
