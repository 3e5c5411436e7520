"""A process that kills what is left of a job when the launcher exits or dies.

The kernel's parent-death signal reaches the ranks, but not the processes that they started. The
launcher writes a line to our standard input for each process group: its number when it starts, and
minus its number when it has emptied. The input ends when the launcher does, however that happens.

Processes that have left their group are found by the inherited variable that our argument names.
A line with 0 says to leave those processes alone.

This runs as a script, without the package, so that it is small and starts fast.
"""

import contextlib
import os
import signal
import sys


def marked(variable: bytes) -> set[int]:
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb") as variables:
            if b"\0%s=" % variable in b"\0" + variables.read():
                found.add(int(name))
    return found


def main() -> None:
    groups: set[int] = set()
    sweep = True
    for group in map(int, sys.stdin):
        if group > 0:
            groups.add(group)
        else:
            groups.discard(-group)
        sweep = sweep and group != 0
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    killed: set[int] = set()
    # A process may have started another one during the scan, so scan until none is new.
    while sweep and (strays := marked(os.fsencode(sys.argv[1])) - killed):
        for pid in strays:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= strays


if __name__ == "__main__":
    main()
