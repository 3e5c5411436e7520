"""`rankwise status`: asks a job's ranks what they are doing."""

import argparse
import dataclasses
import json
import os
import time
from pathlib import Path

from rankwise import Error, _native
from rankwise import _environment as env
from rankwise._cli.common import table
from rankwise._cli.status_verdict import Diagnosis, Row
from rankwise._launch.discovery import Address, adopt_launcher_store, find_stores
from rankwise._launch.errors import CommandError, say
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
        help="the pid of a rank or of its launcher, or HOST:PORT of the job's store, for which "
        "you need the job's RANKWISE_TOKEN or key file",
    )
    parser.add_argument("--json", action="store_true", help="print a list of jobs as JSON")
    parser.add_argument(
        "--trace", metavar="FILE", type=Path, help="also write the ranks' histories for Perfetto"
    )
    options = parser.parse_args(arguments)

    jobs, code = [], 0
    for address in _stores(options.job):
        try:
            host = os.fsencode(address.host)
            found = _native.inspect(host, address.port, address.token, options.trace is not None)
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
    if options.json:
        print(json.dumps([_as_json(*job) for job in jobs], indent=1))
    elif jobs:
        print("\n\n".join(_as_text(*job) for job in jobs))
    if options.trace is not None and jobs:
        if len(jobs) > 1:
            raise CommandError(f"a trace is of one job, and there are {len(jobs)}; give JOB")
        try:
            options.trace.write_text(_native.to_trace(jobs[0][1]))
        except OSError as error:
            raise CommandError(f"cannot write {options.trace}: {error.strerror}") from error
    return code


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
        adopt_launcher_store(int(number))
        return [Address(host.strip("[]"), int(number), None)]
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


def _as_text(store: Address, ranks: list[_native.RankStatus], diagnosis: Diagnosis) -> str:
    rows = [["RANK", "HOST", "PID", "STATE", "FOR", "GROUP", "CALL"], *map(_cells, diagnosis.rows)]
    backend, encryption = _transport(ranks)
    over = f", over {backend}. Encryption: {encryption}" if backend else ""
    return f"Job at {store}{over}\n{table(rows)}\nVerdict: {diagnosis.verdict}"


def _cells(row: Row) -> list[str]:
    call = f"#{row.number} {row.call}" if row.number else row.call
    if call and row.state != "waiting":
        call = f"after {call}"
    seconds = None if row.seconds is None else f"{row.seconds:.1f} s"
    cells = [row.rank, row.host, row.pid, row.state, seconds, row.group, call]
    return ["-" if cell is None else str(cell) for cell in cells]
