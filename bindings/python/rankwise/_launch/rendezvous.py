"""How the launchers of a job find each other, before any rank starts.

Node 0 listens on the master port only until all have come, and sends them on to a store of its
own. So that port is free for torch.distributed, whose rank 0 must listen there.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import rankwise
from rankwise._cli.common import CommandError, name_ranks, say
from rankwise._launch import job_id
from rankwise._launch.events import EventLog, NodeInfo, NodeLost, SharedEventLog
from rankwise._launch.job_spec import LOOPBACK, JobSpec

T = TypeVar("T")

_INVITATION = "rankwise/run"
# After this long, a wait is worth a word.
_QUIET_SECONDS = 10.0


class NodeGroup(NamedTuple):
    nodes: list[NodeInfo]
    log: EventLog
    address: str
    master_port: int
    token: str

    def host_store(self) -> rankwise.TCPStore:
        return _host(self.address, 0, self.token)


@contextlib.contextmanager
def assemble(job: JobSpec) -> Iterator[NodeGroup]:
    address, port = job.master_addr or LOOPBACK, job.master_port or 0
    terms = {
        "rankwise": rankwise.__version__,
        "--nnodes": str(job.nodes),
        "--min-ranks": str(job.min_ranks or "not given"),
        "--max-restarts": str(job.max_restarts),
        "--mesh": "".join((job.mesh or "").lower().split()) or "not given",
        "--drive": (job.drive or "").strip().lower() or "not given",
    }
    hello = NodeInfo(job.node, socket.gethostname(), job.ranks, terms)
    with contextlib.ExitStack() as stack:
        if job.nodes == 1:
            nodes, log, token = [hello], EventLog(), secrets.token_hex(32)
        else:
            with contextlib.ExitStack() as door:
                store, token = _invite(job, door) if job.node == 0 else _enter(job)
                log = SharedEventLog(store, hello)
                stack.callback(log.close)
                nodes = _gather(log, job, hello)
        if job.node == 0:
            port = stack.enter_context(_reserve(port)).getsockname()[1]
        yield NodeGroup(nodes, log, address, port, token)


def _host(address: str, port: int, token: str | None) -> rankwise.TCPStore:
    try:
        return rankwise.TCPStore(address, port, is_server=True, token=token)
    except (rankwise.Error, ValueError) as error:
        hint = ". Node 0 needs a free --master-port on --master-addr" if port else ""
        raise CommandError(f"cannot host the job's store: {error}{hint}") from error


def _reserve(port: int) -> socket.socket:
    """Binds without listening: the kernel gives the port to nobody, yet a rank may listen on it."""
    holder = socket.socket()
    # On port 0, this option would let the kernel pick a port that another job has reserved.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
    try:
        holder.bind(("", port))
    except OSError as error:
        holder.close()
        raise CommandError(f"cannot use --master-port {port}: {error.strerror}") from error
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return holder


def _invite(job: JobSpec, door: contextlib.ExitStack) -> tuple[rankwise.TCPStore, str]:
    address, port = job.master_addr or LOOPBACK, job.master_port or 0
    public = _host(address, port, None)
    door.callback(public.close, 0)
    token = os.environ.get("RANKWISE_TOKEN", "").strip() or secrets.token_hex(32)
    store = _host(address, 0, token)
    public.set(_INVITATION, json.dumps([store.port, token, job_id.of(job)]))
    return store, token


def _enter(job: JobSpec) -> tuple[rankwise.TCPStore, str]:
    address, port = job.master_addr or LOOPBACK, job.master_port or 0

    def read_invitation(seconds: float) -> bytes:
        with rankwise.TCPStore(address, port, timeout=seconds) as public:
            return public.get(_INVITATION)

    try:
        deadline = time.monotonic() + job.join_timeout
        note = _patiently(read_invitation, deadline, f"node 0 at {address}:{port}")
        store_port, token, theirs = json.loads(note)
        if difference := job_id.difference(job_id.of(job), theirs):
            raise CommandError(
                f"{address}:{port} {difference}. Choose another --master-port. If they are one "
                "job, set the same RANKWISE_JOB_ID on every node"
            )
        return rankwise.TCPStore(address, store_port, token=token, timeout=job.join_timeout), token
    except (rankwise.Error, ValueError) as error:
        raise CommandError(f"cannot join node 0: {error}") from error


def _patiently(attempt: Callable[[float], T], deadline: float, awaited: str) -> T:
    """Calls `attempt` with a timeout, and says what it waits for if that takes long."""
    if deadline - time.monotonic() > _QUIET_SECONDS:
        quiet_until = time.monotonic() + _QUIET_SECONDS
        try:
            return attempt(_QUIET_SECONDS)
        except rankwise.Error:
            if time.monotonic() < quiet_until:
                raise
        say(f"waiting for {awaited}")
    return attempt(max(round(deadline - time.monotonic(), 1), 0.1))


def _gather(log: SharedEventLog, job: JobSpec, own: NodeInfo) -> list[NodeInfo]:
    deadline = time.monotonic() + job.join_timeout
    nodes: dict[int, NodeInfo] = {}
    while missing := [node for node in range(job.nodes) if node not in nodes]:
        awaited = name_ranks(missing, "node")
        try:
            event = _patiently(log.next, deadline, awaited)
        except rankwise.TimeoutError as error:
            raise CommandError(f"{awaited} did not join within {job.join_timeout:g} s") from error
        if isinstance(event, NodeLost):
            who = nodes.get(event.node, f"node {event.node}")
            raise CommandError(f"{who} has left, while the job was waiting for {awaited}")
        assert isinstance(event, NodeInfo)
        _check(event, own, nodes)
        nodes[event.node] = event
    return [nodes[node] for node in range(job.nodes)]


def _check(new: NodeInfo, own: NodeInfo, nodes: dict[int, NodeInfo]) -> None:
    if new.node in nodes:
        raise CommandError(
            f"two launchers have --node-rank {new.node}, on {nodes[new.node].host} and {new.host}",
            2,
        )
    for name, value in own.terms.items():
        if new.terms.get(name) != value:
            raise CommandError(f"{name} is {value} on {own}, and {new.terms.get(name)} on {new}", 2)
