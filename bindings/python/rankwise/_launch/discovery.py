"""Finds the jobs on this host. Each rank holds a memfd with the address of its job's store."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rankwise import _environment as env

_DISCOVERY_FD = "/memfd:rankwise-store (deleted)"


class Address(NamedTuple):
    host: str
    port: int
    token: bytes | None  # None stands for RANKWISE_TOKEN.

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def find_stores(ancestor: int | None = None) -> list[Address]:
    """Searches the given process and its descendants, or else all processes."""
    pids = _parents() if ancestor is None else _family(ancestor, _parents())
    return [address for pid in sorted(pids) for address in addresses_in(pid)]


def find_members(ancestors: Iterable[int]) -> dict[int, int]:
    """Maps each process to the eldest of it and its descendants that is in a job, if any is.

    PROGRAM may be a wrapper whose child joins the job, and a fork of a member looks like a member.
    """
    parents = _parents()
    found = {pid: next(filter(addresses_in, _family(pid, parents)), 0) for pid in ancestors}
    return {ancestor: member for ancestor, member in found.items() if member}


def _family(ancestor: int, parents: dict[int, int]) -> list[int]:
    family = [ancestor]
    for pid in family:
        family += [child for child in parents if parents[child] == pid and child not in family]
    return family


def adopt_launcher_store(host: str, master_port: int) -> bytes | None:
    """Copies RANKWISE_STORE from a rank here, and returns its token if its job meets at `host`.

    Only the ranks know the real port of the store, and a token that the launcher has made.
    """
    setting = re.compile(rb"(?:^|\0)RANKWISE_STORE=((\S+) %d \d+)" % master_port)
    for pid in _parents():
        with contextlib.suppress(OSError):
            found = setting.search(Path(f"/proc/{pid}/environ").read_bytes())
            if found and (stores := addresses_in(pid)):
                env.STORE.write(os.fsdecode(found[1]))
                return stores[0].token if os.fsdecode(found[2]) == host else None
    return None


def _parents() -> dict[int, int]:
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parents[int(name)] = int(stat_fields(int(name))[1])
    return parents


def stat_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name: the state, the parent and so on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def addresses_in(pid: int) -> list[Address]:
    addresses = []
    # Processes and descriptors come and go, and those of other users cannot be read.
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):
                if os.readlink(link) == _DISCOVERY_FD:
                    host, port, token = link.read_bytes().split(b"\n", 2)
                    addresses.append(Address(os.fsdecode(host), int(port), token))
    return addresses
