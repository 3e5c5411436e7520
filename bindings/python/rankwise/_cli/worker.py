"""`rankwise worker`: a node's workers for a Session's controller."""

import argparse
import math
import os
import signal
import socket
import time

import rankwise
from rankwise import _native
from rankwise._cli.common import CommandError, rank_count, say, seconds
from rankwise._core import work as _work
from rankwise._launch import cpus, failures
from rankwise._launch.job_spec import DEFAULT_JOIN_TIMEOUT, inherited_variables
from rankwise._launch.processes import RankProcesses
from rankwise._launch.signals import SignalQueue
from rankwise._rpc.pickling import loads
from rankwise._session import terms

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REDIAL_SECONDS = 0.2


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if not (token := os.environb.get(b"RANKWISE_TOKEN", b"").strip()):
        raise CommandError("set RANKWISE_TOKEN to the token of the controller's Session.listen", 2)
    host, port = options.controller
    try:
        line = _dial(host, port, token, options.join_timeout)
        seat, count = _take_seat(line, options.workers, options.node)
    except (rankwise.Error, ValueError) as error:
        raise CommandError(str(error)) from error
    if not options.quiet:
        say(f"node {seat.node} of the Session, with ids from {seat.id}")
    code, problem = _run(line, seat.at(host=host, port=port), count, token)
    if problem and not options.quiet:
        say(problem)
    return code


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rankwise worker",
        description="Runs workers for a program that has called Session.listen, until it shuts "
        "down. RANKWISE_TOKEN must be its token.",
    )
    add = parser.add_argument
    add("controller", metavar="HOST:PORT", type=_endpoint, help="where it listens")
    add(
        *("-n", "--workers"),
        metavar="N",
        type=rank_count,
        help="their number, which must be its workers_per_node (default: that)",
    )
    add(
        *("--node-rank", "--node_rank"),
        dest="node",
        metavar="I",
        type=_position,
        help="this node's position, from 1 (default: the first that no node asks for)",
    )
    add(
        "--join-timeout",
        metavar="SECONDS",
        type=seconds,
        default=DEFAULT_JOIN_TIMEOUT,
        help=f"how long it waits for the controller to appear (default: {DEFAULT_JOIN_TIMEOUT:g})",
    )
    add("--quiet", action="store_true", help="do not report joining and losses")
    return parser.parse_args(arguments)


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = (part.strip() for part in text.rpartition(":"))
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError(f"expected HOST:PORT, such as node-a:29600, not {text!r}")
    return host, int(port)


def _position(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a node's number, not {text!r}")
    return int(text)


def _dial(host: str, port: int, token: bytes, timeout: float) -> terms.Line:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return terms.Line(host, port, token, _native.MAX_MESSAGE_BYTES)
        except (rankwise.PeerLostError, rankwise.TimeoutError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_REDIAL_SECONDS)


def _take_seat(line: terms.Line, count: int | None, position: int | None) -> tuple[terms.Seat, int]:
    """Waits until all the nodes have come."""
    call = line.call(terms.NODE, (terms.VERSIONS, socket.gethostname(), count, position))
    call.wait(None)
    refused, parts = call.take()
    if refused:
        raise CommandError(f"the controller refuses this node: {str(parts[0], 'utf-8')}")
    seat, count = loads(parts)
    return seat, count


def _run(line: terms.Line, first: terms.Seat, count: int, token: bytes) -> tuple[int, str]:
    """Returns the exit code, and what went wrong."""
    stay = line.call(terms.STAY)
    variables = {"PYTHONUNBUFFERED": "1", **inherited_variables()}
    variables.setdefault("OMP_NUM_THREADS", str(cpus.threads_each(count)))
    variables.pop("RANKWISE_MESH", None)
    variables["RANKWISE_TOKEN"] = os.fsdecode(token)
    # The Session is one job, even if a scheduler started each of its nodes as a job of its own.
    variables["RANKWISE_JOB_ID"] = f"session {first.store_port}"
    command = terms.python_command("rankwise._session.worker_main")
    problem = ""
    with SignalQueue([*_ENDING, signal.SIGCHLD]) as signals, RankProcesses() as ranks:
        for local_id in range(count):
            seat = first.at(id=first.id + local_id, local_id=local_id)
            own = {terms.SEAT_VARIABLE: seat.to_json(), "LOCAL_RANK": str(local_id)}
            ranks.start(seat.id, command, {**variables, **own}, (None, None), [])
        _work.when_done(stay, signals.wake)

        deadline = math.inf
        while (ranks.running or deadline == math.inf) and (now := time.monotonic()) < deadline:
            for number in signals.take(deadline - now, []):
                if number in _ENDING:
                    return 128 + number, f"got {number.name}; its workers are stopped"
            over = stay.wait(0)
            for worker, pid, status in ranks.reap():
                if not over:
                    where = f"{socket.gethostname()}, pid {pid}"
                    obituary = f"worker {worker} ({where}) {failures.ending(status)}"
                    line.call(terms.EXIT, (worker, obituary))
                    problem = problem or obituary * (status != 0)
            if over:
                deadline = min(deadline, time.monotonic() + terms.GRACE_SECONDS)
    try:
        stay.take()
    except rankwise.Error as error:
        problem = str(error)
    return int(bool(problem)), problem
