"""`rankwise status`: asks a job's ranks what they are doing.

Without JOB, it asks the job at `MASTER_ADDR` and `MASTER_PORT`, or else every job of yours that has
a rank on this host. A pid means the job of that rank or launcher.

`HOST:PORT` means the job of that store, from any host. Once the store is lost, give any living host
of the job and the same port. You need the job's key file or `RANKWISE_TOKEN`. Under `rankwise run`,
the master port will do on the job's own nodes; elsewhere give the ranks' token, and the port in
their `RANKWISE_STORE`.

| State | The rank |
|---|---|
| `waiting` | is in a call |
| `busy` | is outside the library |
| `failed` | has a failed group |
| `shrinking` | is in `shrink()` |
| `silent` | is connected, but did not answer within 2 s: it is stopped, frozen or cut off |
| `left` | has closed its groups |
| `lost` | has died |
| `joining` | waits for the job to form |
| `missing` | has not arrived |

The exit code is 0 if the job could be asked, whatever the verdict. That takes its coordinator, so a
job whose `rankwise run` (or rank 0, without one) is stopped cannot be asked until its ranks have
chosen another.

A straggler is a rank, or up to half of the ranks, without whose lateness the others would save a
tenth of their time or more, over the last minute of their histories. With `--json`, each job has
its `store`, `backend`, `encryption`, `verdict`, `culprits` and `ranks`.
"""

import argparse
import dataclasses
import json
import os
import socket
import time
from pathlib import Path

from rankwise import Error, _native
from rankwise import _environment as env
from rankwise._cli.common import table
from rankwise._cli.status_verdict import Diagnosis, Row
from rankwise._cli.status_watch import watch
from rankwise._launch.discovery import Address, adopt_launcher_store, find_stores
from rankwise._launch.errors import CommandError, name_ranks, say
from rankwise._launch.group_log import GROUP_ID


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise status",
        description="Shows each rank's current call, and who holds the job up. Without JOB it "
        "takes MASTER_ADDR and MASTER_PORT, or else every job of yours on this host.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "job",
        metavar="JOB",
        nargs="?",
        help="the pid of a rank or of its launcher, or the job's HOST:PORT, which from a host "
        "outside the job needs the ranks' RANKWISE_TOKEN or key file",
    )
    parser.add_argument("--json", action="store_true", help="print a list of jobs as JSON")
    parser.add_argument(
        "--stacks",
        action="store_true",
        help="also show the Python stacks of the ranks that hold the job up, or else of all",
    )
    parser.add_argument(
        "--trace", metavar="FILE", type=Path, help="also write the ranks' histories for Perfetto"
    )
    parser.add_argument(
        "--watch", action="store_true", help="show calls, bytes and waiting live, until Ctrl-C"
    )
    options = parser.parse_args(arguments)
    if options.watch and (options.json or options.stacks or options.trace):
        parser.error("--watch takes none of --json, --stacks and --trace")

    jobs, code = [], 0
    for address in _stores(options.job):
        try:
            found = _inspect(address, options.stacks)
        except (Error, ValueError) as error:
            say(f"{error}. Its process is the launcher, or else rank 0; check that it is running.")
            code = 1
            continue
        programs = [ranks for ranks in found if not _are_launchers(ranks)]
        jobs += [(address, ranks, Diagnosis(ranks, time.time())) for ranks in programs]
        if not found:
            say(f"the store at {address} has no job")
            code = 1

    if not jobs and code == 0:
        raise CommandError("the launcher is running, but none of its ranks is in a job yet")
    if options.watch and len(jobs) > 1:
        raise CommandError(f"--watch is for one job, and there are {len(jobs)}; give JOB")
    if options.watch and jobs:
        watch(lambda: _look_again(jobs[0][0]))
    elif options.json:
        print(json.dumps([_as_json(*job) for job in jobs], indent=1))
    elif jobs:
        print("\n\n".join(_as_text(*job, options.stacks) for job in jobs))
    if options.trace is not None and jobs:
        if len(jobs) > 1:
            raise CommandError(f"a trace is of one job, and there are {len(jobs)}; give JOB")
        try:
            options.trace.write_text(_native.to_trace(jobs[0][1]), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {options.trace}: {error.strerror}") from error
    return code


def _inspect(store: Address, stacks: bool = False) -> list[list[_native.RankStatus]]:
    return _native.inspect(os.fsencode(store.host), store.port, store.token, True, stacks)


def _look_again(store: Address) -> tuple[str, Diagnosis | None] | None:
    """Returns None once the job has ended, and no diagnosis while it does not answer."""
    try:
        programs = [ranks for ranks in _inspect(store) if not _are_launchers(ranks)]
    except Error as error:
        return None if _is_closed(store) else (f"The job does not answer: {error}", None)
    if not programs:
        return None
    title = f"Job at {store}, {len(programs[0])} ranks, {time.strftime('%H:%M:%S')}"
    return title, Diagnosis(programs[0], time.time())


def _is_closed(store: Address) -> bool:
    """The kernel accepts connections for a process that is stopped, but not for a dead one."""
    try:
        socket.create_connection((store.host, store.port), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _are_launchers(ranks: list[_native.RankStatus]) -> bool:
    """Under --nnodes MIN:MAX the launchers are a job too, but not one that the user asks about."""
    return any(group.id.split("/")[0] == GROUP_ID for rank in ranks for group in rank.groups)


def _stores(job: str | None) -> list[Address]:
    master = env.MASTER_ADDR.read(), env.MASTER_PORT.read()
    if job is None and all(master):
        job = ":".join(master)
    host, colon, number = (part.strip() for part in (job or "").rpartition(":"))
    valid = number.isdecimal() and len(number) < 9 and bool(host) == bool(colon)
    if job is not None and not valid:
        raise CommandError(f"{job!r} is neither a pid nor HOST:PORT", 2)
    if host:
        host, port = host.strip("[]"), int(number)
        return [Address(host, port, adopt_launcher_store(host, port))]
    # Ranks of one job may know its store by different names.
    stores = {(each.port, each.token): each for each in find_stores(int(number) if job else None)}
    if not stores:
        where = f"in process {number} or those that it started" if job else "of yours on this host"
        raise CommandError(f"there is no job with several ranks {where}")
    return list(stores.values())


def _transport(ranks: list[_native.RankStatus]) -> tuple[str, str]:
    """Returns the job's widest backend and what is encrypted, or empty strings until it has one."""
    groups = [group for rank in ranks for group in rank.groups if group.backend]
    if not groups:
        return "", ""
    widest = max(groups, key=lambda group: (group.backend != "shm", len(group.backend)))
    if widest.backend.endswith(("gloo", "ucx")):
        return widest.backend, "TLS 1.3 for the store, and none for calls"
    if widest.backend == "shm":
        return widest.backend, "TLS 1.3 for the store, and calls stay on one host"
    return (
        widest.backend,
        f"TLS 1.3 for all {'traffic' if widest.encrypts_arrays else 'but arrays'}",
    )


def _as_json(
    store: Address, ranks: list[_native.RankStatus], diagnosis: Diagnosis
) -> dict[str, object]:
    backend, encryption = _transport(ranks)
    return {
        "store": str(store),
        "backend": backend,
        "encryption": encryption,
        "verdict": diagnosis.verdict,
        "culprits": diagnosis.culprits,
        "ranks": [dataclasses.asdict(row) for row in diagnosis.rows],
    }


def _as_text(
    store: Address, ranks: list[_native.RankStatus], diagnosis: Diagnosis, stacks: bool
) -> str:
    rows = [["RANK", "HOST", "PID", "STATE", "FOR", "GROUP", "CALL"], *map(_cells, diagnosis.rows)]
    backend, encryption = _transport(ranks)
    over = f", over {backend}. Encryption: {encryption}" if backend else ""
    report = f"Job at {store}{over}\n{table(rows)}\nVerdict: {diagnosis.verdict}"
    return "\n\n".join([report, *(_stacks(diagnosis) if stacks else [])])


def _stacks(diagnosis: Diagnosis) -> list[str]:
    """Ranks with the same stack are shown once."""
    ranks_with: dict[tuple[str, ...], list[int]] = {}
    for row in diagnosis.rows:
        if row.rank in diagnosis.culprits or not diagnosis.culprits:
            ranks_with.setdefault(tuple(row.stack), []).append(row.rank)
    return [
        "\n  ".join([f"Stack of {name_ranks(ranks)}, innermost call last:", *stack])
        if stack
        else f"No stack from {name_ranks(ranks)}: only a Python rank that answers has one."
        for stack, ranks in ranks_with.items()
    ]


def _cells(row: Row) -> list[str]:
    call = f"#{row.number} {row.call}" if row.number else row.call
    if call and row.state != "waiting":
        call = f"after {call}"
    seconds = None if row.seconds is None else f"{row.seconds:.1f} s"
    cells = [row.rank, row.host, row.pid, row.state, seconds, row.group, call]
    return ["-" if cell is None else str(cell) for cell in cells]
