"""How nodes gather before any process starts, for `rankwise run` and for `rankwise worker`."""

import contextlib
import functools
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import rankwise
from rankwise import _environment as env
from rankwise import _native
from rankwise._core.stores import refusals_of
from rankwise._launch import addresses, job_id
from rankwise._launch.errors import CommandError, name_ranks, say
from rankwise._launch.events import EventLog, NodeInfo, NodeLost, SharedEventLog
from rankwise._launch.job_spec import LOOPBACK, JobSpec

ANY_NODE = -1
_ADDRESS_KEY = "rankwise/run"
_REPORT_WAIT_SECONDS = 10.0


class NodeRendezvous:
    """Decides which nodes may join, and numbers them. Its owner feeds it the nodes' requests."""

    def __init__(self, size: int, own: NodeInfo) -> None:
        self.size, self._own = size, own
        self.joined: dict[int, NodeInfo] = {}

    @property
    def complete(self) -> bool:
        return len(self.joined) == self.size

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.size)) - {each.node for each in self.joined.values()})

    def admit(self, key: int, new: NodeInfo, workers: int = 0) -> None:
        """Adds a node or raises CommandError. Once all have joined, each ANY_NODE gets a rank.

        A Session passes the number of `workers` that each of its nodes must have.
        """
        if refusal := self._refusal(new, workers):
            raise CommandError(refusal, 2)
        self.joined[key] = new
        if self.complete:
            unplaced = [key for key, each in self.joined.items() if each.node == ANY_NODE]
            for key, node in zip(unplaced, self.missing, strict=True):
                self.joined[key] = self.joined[key]._replace(node=node)

    def _refusal(self, new: NodeInfo, workers: int) -> str:
        for name, value in self._own.settings.items():
            if new.settings.get(name) != value:
                return f"{name} is {value} on {self._own}, and {new.settings.get(name)} on {new}"
        if workers and new.ranks not in (0, workers):
            return f"each node must have {workers} workers, and -n is {new.ranks}"
        if new.node >= self.size:
            return f"--node-rank is {new.node}, and the last node is {self.size - 1}"
        for other in self.joined.values():
            if other.node == new.node != ANY_NODE:
                return f"two nodes have --node-rank {new.node}, on {other.host} and {new.host}"
        # Node 0 always asks for its rank, so a place is kept for it.
        if new.node != 0 and sum(each.node != 0 for each in self.joined.values()) >= self.size - 1:
            return "all the nodes are there already"
        return ""


class NodeGroup(NamedTuple):
    """What a launcher shares with the others, once it has joined them."""

    key: int  # The number by which events name this node.
    log: EventLog
    master_port: int
    token: str


@contextlib.contextmanager
def join_nodes(job: JobSpec) -> Iterator[tuple[NodeGroup, list[NodeInfo]]]:
    """Waits for the other launchers of a job of fixed size, and yields them too.

    Node 0 listens on the master port only until all have joined, and directs them from there to a
    private store. That leaves the port free for torch.distributed, whose rank 0 must listen on it.
    Both stores need the user's secret, which each node finds for itself.
    """
    address, port = job.master_addr or LOOPBACK, job.master_port or 0
    own = NodeInfo(job.node_rank, socket.gethostname(), job.ranks, settings_of(job), address)
    members, log, token = [own], EventLog(), env.TOKEN.read() or secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        if job.nnodes > 1:
            with contextlib.ExitStack() as until_joined:
                refusals: Callable[[], str] = str
                if job.node_rank == 0:
                    public = host_store(address, port, None)
                    until_joined.callback(public.close, 0)
                    refusals = functools.partial(refusals_of, public)
                    token = token_of(nonce := secrets.token_hex(16))
                    store = host_store(address, 0, token)
                    public.set(_ADDRESS_KEY, json.dumps([store.port, nonce, job_id.of(job)]))
                else:
                    store, token = _connect(job, address, port)
                    own = own._replace(address=addresses.own_address([address]))
                log = SharedEventLog(store, own)
                stack.callback(log.close)
                rendezvous = NodeRendezvous(job.nnodes, own)
                members = _gather(log, rendezvous, job.join_timeout, refusals)
        if job.node_rank == 0:
            port = reserve_port(stack.enter_context(socket.socket()), port)
        yield NodeGroup(job.node_rank, log, port, token), members


def settings_of(job: JobSpec) -> dict[str, str]:
    """Returns what must be the same on all nodes."""
    return {
        "rankwise": rankwise.__version__,
        "--nnodes": f"{job.min_nodes}:{job.nnodes}" if job.is_elastic else str(job.nnodes),
        "--min-ranks": str(job.min_ranks or "not given"),
        "--max-restarts": str(job.max_restarts),
        "--respawn": str(job.respawn),
        "--stdin-rank": str(job.stdin_rank or 0),
        "--replace-gloo": "given" if job.replace_gloo else "not given",
        "--mesh": "".join((job.mesh or "").lower().split()) or "not given",
        "--drive": (job.drive or "").strip().lower() or "not given",
    }


def other_job(where: str, difference: str) -> CommandError:
    return CommandError(
        f"{where} {difference}. Choose another --master-port. If they are one job, set the same "
        "RANKWISE_JOB_ID on every node"
    )


def token_of(nonce: str) -> str:
    """Returns the user's token, or else one for this job alone that follows from the key file."""
    return env.TOKEN.read() or _native.derive_token(nonce)


def host_store(address: str, port: int, token: str | None) -> rankwise.TCPStore:
    try:
        return rankwise.TCPStore(address, port, is_server=True, token=token)
    except (rankwise.Error, ValueError) as error:
        hint = ". Node 0 needs a free --master-port on --master-addr" if port else ""
        raise CommandError(f"cannot host the job's store: {error}{hint}") from error


def reserve_port(holder: socket.socket, port: int) -> int:
    """Binds without listening, so that a rank may listen on the port but no other job gets it."""
    # On port 0, this option would let the kernel pick a port that another job has reserved.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
    try:
        holder.bind(("", port))
    except OSError as error:
        raise CommandError(f"cannot use --master-port {port}: {error.strerror}") from error
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return int(holder.getsockname()[1])


def _connect(job: JobSpec, address: str, port: int) -> tuple[rankwise.TCPStore, str]:
    try:
        with (
            waiting_for(f"node 0 at {address}:{port}"),
            rankwise.TCPStore(address, port, timeout=max(job.join_timeout, 0.1)) as public,
        ):
            store_port, nonce, theirs = json.loads(public.get(_ADDRESS_KEY))
        if difference := job_id.difference(job_id.of(job), theirs):
            raise other_job(f"{address}:{port}", difference)
        token = token_of(nonce)
        return rankwise.TCPStore(address, store_port, token=token, timeout=job.join_timeout), token
    except (rankwise.Error, ValueError) as error:
        raise CommandError(f"cannot join node 0: {error}") from error


def _gather(
    log: SharedEventLog, rendezvous: NodeRendezvous, timeout: float, refusals: Callable[[], str]
) -> list[NodeInfo]:
    deadline = time.monotonic() + timeout
    while not rendezvous.complete:
        awaited = name_ranks(rendezvous.missing, "node")
        try:
            with waiting_for(awaited):
                event = log.next(max(deadline - time.monotonic(), 0.1))
        except rankwise.TimeoutError as error:
            problem = f"{awaited} did not join within {timeout:g} s.{refusals()}"
            raise CommandError(problem) from error
        if isinstance(event, NodeLost):
            who = rendezvous.joined.get(event.node, f"node {event.node}")
            raise CommandError(f"{who} has left, while the job was waiting for {awaited}")
        assert isinstance(event, NodeInfo)
        rendezvous.admit(event.node, event)
    return sorted(rendezvous.joined.values())


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Tells the user what the block waits for, if it takes long."""
    timer = threading.Timer(_REPORT_WAIT_SECONDS, say, [f"waiting for {what}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
