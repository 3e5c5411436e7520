"""Finds the stores of the jobs that have ranks on this host, by the ranks' signposts."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_SIGNPOST = "/memfd:rankwise-store (deleted)"


class Address(NamedTuple):
    host: str
    port: int
    token: bytes | None
    """None means that of the environment."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def find_stores(ancestor: int | None = None) -> list[Address]:
    """Looks in that process and its descendants, or in all."""
    parents = _parents()
    found = []
    for pid in sorted(parents):
        line = [pid]
        while line[-1] != ancestor and line[-1] in parents and len(line) <= len(parents):
            line.append(parents[line[-1]])
        if ancestor is None or line[-1] == ancestor:
            found += _signposts(pid)
    return found


def adopt_launcher_store(master_port: int) -> None:
    """`rankwise run` tells only its ranks where the store behind a master port is. We ask them."""
    setting = re.compile(rb"(?:^|\0)RANKWISE_STORE=(\S+ %d \d+)" % master_port)
    for pid in _parents():
        with contextlib.suppress(OSError):
            found = setting.search(Path(f"/proc/{pid}/environ").read_bytes())
            if found and _signposts(pid):
                os.environb[b"RANKWISE_STORE"] = found[1]
                return


def _parents() -> dict[int, int]:
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parents[int(name)] = int(stat_fields(int(name))[1])
    return parents


def stat_fields(pid: int) -> list[bytes]:
    """A process's state, its parent and so on: what /proc has after its name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _signposts(pid: int) -> list[Address]:
    addresses = []
    # Processes and descriptors come and go, and those of other users are closed to us.
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):
                if os.readlink(link) == _SIGNPOST:
                    host, port, token = link.read_bytes().split(b"\n", 2)
                    addresses.append(Address(os.fsdecode(host), int(port), token))
    return addresses
