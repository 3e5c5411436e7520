"""`rankwise doctor`: what works on this host, and whether a job's ranks reach each other."""

import argparse
import importlib.metadata
import os
import platform
import socket

import numpy as np

import rankwise
from rankwise import _native
from rankwise._cli.common import seconds, table
from rankwise._core.group import nccl_of_wheel
from rankwise._launch.errors import CommandError, name_ranks

_BACKENDS = ("shm", "tcp", "gloo", "ucx", "nccl")
# A message of this size needs full-size packets, which a link with a wrong MTU drops.
_PROBE_BYTES = 1 << 16


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise doctor",
        description="Shows the versions, the backends that work here and why others do not, the "
        "address that a rank would advertise, and the launcher. Run as the ranks of a job, it "
        "also sends a message between every two of them.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=30.0,
        help="how long to wait for another rank (default: %(default)g)",
    )
    options = parser.parse_args(arguments)

    findings = {each.topic: each for each in _native.examine(os.fsencode(nccl_of_wheel()))}
    launched = findings["launcher"].ok
    rank, size = (rankwise.get_rank(), rankwise.get_world_size()) if launched else (0, 1)
    if rank == 0:
        rows = [[topic, _verdict(finding)] for topic, finding in findings.items()]
        print(table(_versions() + rows), flush=True)
    # A host may well lack a GPU or Gloo. Whether this job needs them shows below.
    problems = [it.text for topic, it in findings.items() if not it.ok and topic not in _BACKENDS]
    if not any(findings[backend].ok for backend in _BACKENDS):
        problems.append("no backend works")
    if problems:
        raise CommandError("; ".join(problems))
    if size > 1:
        try:
            _check_job(findings, options.timeout)
        except (rankwise.Error, ValueError) as error:
            raise CommandError(f"rank {rank}: {type(error).__name__}: {error}") from error
    return 0


def _versions() -> list[list[str]]:
    rows = [
        ["rankwise", f"{rankwise.__version__}, in {os.path.dirname(rankwise.__file__)}"],
        ["python", f"{platform.python_version()}, on {platform.platform()}"],
    ]
    for name in ("numpy", "torch", "jax"):
        versions = [each.version for each in importlib.metadata.distributions(name=name)]
        rows.append([name, versions[0] if versions else "not installed"])
    return rows


def _verdict(finding: _native.Finding) -> str:
    if finding.topic in _BACKENDS:
        return f"{'usable' if finding.ok else 'not usable'}: {finding.text}"
    return finding.text if finding.ok else f"problem: {finding.text}"


def _check_job(findings: dict[str, _native.Finding], timeout: float) -> None:
    with rankwise.Group(timeout=timeout) as group:
        usable = ", ".join(backend for backend in _BACKENDS if findings[backend].ok)
        address = findings["address"].text.split()[0].rstrip(",.")
        row = [str(group.rank), socket.gethostname(), address, findings["simd"].text, usable]
        reports = group.all_gather_object((row, _garbled_from(group)))
        if group.rank == 0:
            rows = [["RANK", "HOST", "ADDRESS", "SIMD", "USABLE"], *(row for row, _ in reports)]
            print(f"\n{table(rows)}", flush=True)
        for rank, (_, senders) in enumerate(reports):
            if senders:
                raise CommandError(f"rank {rank} got wrong bytes from {name_ranks(senders)}")
        if group.rank == 0:
            print(f"All {group.size} ranks reach each other, over {group.backend}.")


def _garbled_from(group: rankwise.Group) -> list[int]:
    """Exchanges a message with each other rank, and returns those whose bytes were wrong."""

    def message(sender: int, receiver: int) -> np.ndarray:
        return np.arange(_PROBE_BYTES // 8) + sender * group.size + receiver

    garbled = []
    for distance in range(1, group.size):
        target, source = (group.rank + distance) % group.size, (group.rank - distance) % group.size
        received = np.zeros_like(sent := message(group.rank, target))
        sending = group.isend(sent, target)
        group.recv(received, source)
        sending.wait()
        if not np.array_equal(received, message(source, group.rank)):
            garbled.append(source)
    return garbled
