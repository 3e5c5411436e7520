"""The controller's record of which nodes and workers have joined, and which are lost."""

import itertools
import math
import socket
import threading
from collections.abc import Callable

from rankwise import _native
from rankwise._errors import PeerLostError
from rankwise._launch.errors import CommandError
from rankwise._launch.events import NodeInfo
from rankwise._launch.rendezvous import NodeRendezvous
from rankwise._rpc.pickling import dumps, loads
from rankwise._session import protocol

# When a worker's link ends, its node has this long to report the worker's exit code or signal.
_REPORT_SECONDS = 1.0


class Registry:
    """Its thread takes every call to the controller, and never waits for anything else.

    Each process that is started for a worker's id has a new incarnation number, so that late news
    of a dead process is not taken for news of its replacement.
    """

    def __init__(
        self,
        node: _native.Node,
        config: protocol.WorkerConfig,
        num_nodes: int,
        deliver: Callable[[int, _native.IncomingCall], None],
    ) -> None:
        """`num_nodes` is 0 if no `rankwise worker` starts the workers."""
        self._node, self._config, self._deliver = node, config, deliver
        self._nodes = NodeRendezvous(
            num_nodes, NodeInfo(0, socket.gethostname(), 0, protocol.VERSIONS)
        )
        self._per_node = config.size // max(num_nodes, 1)
        self._lock = threading.RLock()
        # The keys of these three are the links' numbers.
        self._join_requests: dict[int, _native.IncomingCall] = {}
        self._workers: dict[int, tuple[int, int]] = {}  # A worker's id and incarnation.
        self._awaiting_shutdown: dict[int, _native.IncomingCall] = {}
        self._node_links: dict[int, _native.Link] = {}  # Those that have been given their ids.
        self._numbers = itertools.count(1)
        self._incarnations = [0] * config.size
        self._dead: dict[int, str] = {}  # How the ids' latest processes ended, if they have.
        self._arrived: dict[int, _native.Link] = {}  # Replacements that get no commands yet.
        self._shut_down = False
        self._loss: tuple[str, list[int]] | None = None
        self._replaced_loss: tuple[str, list[int]] | None = None
        self._lost_workers: dict[int, str] = {}
        self.links: dict[int, _native.Link] = {}
        self.complete = threading.Event()
        self.lost = threading.Event()
        self.needs_repair = False  # Whether a worker has reported a failed group.
        threading.Thread(target=self._serve, name="rankwise-session", daemon=True).start()

    def loss(self, replaced_too: bool = False) -> PeerLostError | None:
        """Returns the first loss since workers were last replaced, or else the one before that."""
        loss = self._loss or (self._replaced_loss if replaced_too else None)
        return loss and PeerLostError(*loss)

    def lost_workers(self) -> dict[int, str]:
        """Returns how each worker was lost, until admit_replacements()."""
        with self._lock:
            return dict(self._lost_workers)

    def dead(self) -> dict[int, str]:
        """Returns those of the lost workers for which no new process is running or on its way."""
        with self._lock:
            return dict(self._dead)

    def arrived(self) -> dict[int, _native.Link]:
        with self._lock:
            return dict(self._arrived)

    def missing_nodes(self) -> list[int]:
        with self._lock:
            return self._nodes.missing

    def missing(self) -> str:
        if not self._nodes.complete:
            hosts = [each.host for each in list(self._nodes.joined.values())]
            return f"{len(hosts)} of {self._nodes.size} nodes came ({', '.join(hosts)})"
        return f"workers {sorted(set(range(self._config.size)) - set(self.links))} did not come"

    def node_is_present(self, worker: int) -> bool:
        return worker // self._per_node in self._node_links

    def restart(self, worker: int) -> None:
        """Tells a dead worker's node to start a new process for it, if that node is present."""
        with self._lock:
            link = self._node_links.get(worker // self._per_node)
            if link is None or worker not in self._dead:
                return
            order = dumps((worker, self._expect([worker])))
        self._node.call([(link, order)], protocol.RESTART, math.inf)

    def admit_replacements(self) -> None:
        """Lets the replacements take the lost workers' places, or raises if another was lost."""
        with self._lock:
            for worker, what in self._dead.items():
                raise PeerLostError(what, [worker])
            self.links.update(self._arrived)
            self._arrived.clear()
            self._lost_workers.clear()
            self._replaced_loss, self._loss = self._loss, None
            self.needs_repair = False
            self.lost.clear()

    def shut_down(self) -> None:
        with self._lock:
            self._shut_down = True
            waiting, self._awaiting_shutdown = self._awaiting_shutdown, {}
        for request in waiting.values():
            self._node.reply(request, dumps(None), False)

    def _serve(self) -> None:
        while (request := self._node.take()) is not None:
            with self._lock:
                self._handle(request)

    def _handle(self, request: _native.IncomingCall) -> None:
        kind, link = request.handler, request.link_number
        if request.ended is not None:
            self._link_ended(link, request.ended)
        elif kind == protocol.MESSAGE:
            self._deliver(self._workers[link][0], request)
        elif kind == protocol.NODE:
            self._admit_node(request, NodeInfo(*loads(request.take())))
        elif kind == protocol.WORKER_EXITED:
            self._worker_ended(*loads(request.take()))
            self._node.reply(request, [], False)
        elif kind == protocol.WORKER:
            self._admit_worker(request, *loads(request.take()))
        elif kind == protocol.BROKEN:
            self.needs_repair = True
            self._node.reply(request, [], False)
        elif kind == protocol.AWAIT_SHUTDOWN:
            self._awaiting_shutdown[link] = request

    def _admit_node(self, request: _native.IncomingCall, new: NodeInfo) -> None:
        count = self._per_node
        try:
            self._nodes.admit(request.link_number, new, count)
        except CommandError as refusal:
            return self._node.reply(request, [str(refusal).encode()], True)
        self._join_requests[request.link_number] = request
        while self._nodes.complete and self._join_requests:
            link, request = self._join_requests.popitem()
            node = self._nodes.joined[link].node
            self._node_links[node] = request.link
            ids = self._ids_on(node)
            first = self._config._replace(id=ids[0], incarnation=self._expect(ids))
            self._node.reply(request, dumps((first, count)), False)

    def _admit_worker(self, request: _native.IncomingCall, worker: int, incarnation: int) -> None:
        if incarnation != self._incarnations[worker] or worker in self._dead:
            return self._node.reply(request, [], True)
        self._awaiting_shutdown[request.link_number] = request
        self._workers[request.link_number] = worker, incarnation
        (self._arrived if self.complete.is_set() else self.links)[worker] = request.link
        if len(self.links) == self._config.size:
            self.complete.set()

    def _ids_on(self, node: int) -> list[int]:
        return list(range(node * self._per_node, (node + 1) * self._per_node))

    def _expect(self, ids: list[int]) -> int:
        """Returns the incarnation of the processes that are about to start for these workers."""
        incarnation = next(self._numbers)
        for worker in ids:
            self._incarnations[worker] = incarnation
            self._dead.pop(worker, None)
        return incarnation

    def _link_ended(self, link: int, reason: str) -> None:
        if self._shut_down:
            return
        self._awaiting_shutdown.pop(link, None)
        if (worker := self._workers.pop(link, None)) is not None:
            report = *worker, f"lost worker {worker[0]}: {reason}"
            delay = self._nodes.size and _REPORT_SECONDS
            timer = threading.Timer(delay, self._worker_ended, report)
            timer.daemon = True
            timer.start()
        elif (lost := self._nodes.joined.pop(link, None)) is not None:
            if self._join_requests.pop(link, None) is not None:  # It had started no worker yet.
                return
            del self._node_links[lost.node]
            ids = self._ids_on(lost.node)
            self._record_loss(ids, f"lost {lost} with workers {ids}: {reason}")

    def _worker_ended(self, worker: int, incarnation: int, text: str) -> None:
        with self._lock:
            if incarnation == self._incarnations[worker]:
                self._record_loss([worker], text)

    def _record_loss(self, ids: list[int], text: str) -> None:
        if self._shut_down or self._dead.keys() >= set(ids):
            return
        for worker in ids:
            self._dead.setdefault(worker, text)
            self._lost_workers.setdefault(worker, text)
            self._arrived.pop(worker, None)
        self._loss = self._loss or (text, ids)
        self.lost.set()
        for command in (protocol.TASK, protocol.FORM):
            self._node.abandon_calls(command, protocol.WORKER_LOST)
