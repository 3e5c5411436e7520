"""The controller's record of which nodes and workers have joined, and which are lost."""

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
    """Its thread takes every call to the controller, and never waits for anything else."""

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
        self._join_requests: dict[int, _native.IncomingCall] = {}
        self._worker_ids: dict[int, int] = {}  # The keys here and above are the links' numbers.
        self._awaiting_shutdown: list[_native.IncomingCall] = []
        self._lock = threading.Lock()
        self._shut_down = False
        self._loss: tuple[str, list[int]] | None = None
        self.links: dict[int, _native.Link] = {}
        self.complete = threading.Event()
        self.lost = threading.Event()
        self.needs_repair = False  # Whether a worker has reported a failed group.
        threading.Thread(target=self._serve, name="rankwise-session", daemon=True).start()

    def loss(self) -> PeerLostError | None:
        return self._loss and PeerLostError(*self._loss)

    def missing(self) -> str:
        if not self._nodes.complete:
            hosts = [each.host for each in list(self._nodes.joined.values())]
            return f"{len(hosts)} of {self._nodes.size} nodes came ({', '.join(hosts)})"
        return f"workers {sorted(set(range(self._config.size)) - set(self.links))} did not come"

    def shut_down(self) -> None:
        self._shut_down = True
        while self._awaiting_shutdown:
            self._node.reply(self._awaiting_shutdown.pop(), dumps(None), False)

    def _serve(self) -> None:
        while (request := self._node.take()) is not None:
            kind, link = request.handler, request.link_number
            if request.ended is not None:
                self._link_ended(link, request.ended)
            elif kind == protocol.MESSAGE:
                self._deliver(self._worker_ids[link], request)
            elif kind == protocol.NODE:
                self._admit(request, NodeInfo(*loads(request.take())))
            elif kind == protocol.WORKER_EXITED:
                worker, what = loads(request.take())
                self._record_loss([worker], what)
            elif kind == protocol.WORKER:
                self._awaiting_shutdown.append(request)
                worker = self._worker_ids[link] = loads(request.take())
                self.links[worker] = request.link
                if len(self.links) == self._config.size:
                    self.complete.set()
            elif kind == protocol.BROKEN:
                self.needs_repair = True
                self._node.reply(request, [], False)
            elif kind == protocol.AWAIT_SHUTDOWN:
                self._awaiting_shutdown.append(request)

    def _admit(self, request: _native.IncomingCall, new: NodeInfo) -> None:
        count = self._per_node
        try:
            self._nodes.admit(request.link_number, new, count)
        except CommandError as refusal:
            return self._node.reply(request, [str(refusal).encode()], True)
        self._join_requests[request.link_number] = request
        if self._nodes.complete:
            for link, each in self._nodes.joined.items():
                first = self._config._replace(id=each.node * count)
                self._node.reply(self._join_requests[link], dumps((first, count)), False)

    def _link_ended(self, link: int, reason: str) -> None:
        if self._shut_down:
            return
        if (worker := self._worker_ids.get(link)) is not None:
            loss = [worker], f"lost worker {worker}: {reason}"
            timer = threading.Timer(self._nodes.size and _REPORT_SECONDS, self._record_loss, loss)
            timer.daemon = True
            timer.start()
        elif not self._nodes.complete:
            self._nodes.joined.pop(link, None)
        elif lost := self._nodes.joined.get(link):
            ids = list(range(lost.node * self._per_node, (lost.node + 1) * self._per_node))
            self._record_loss(ids, f"lost {lost} with workers {ids}: {reason}")

    def _record_loss(self, ids: list[int], text: str) -> None:
        with self._lock:
            if self._loss is not None or self._shut_down:
                return
            self._loss = text, ids
        self.lost.set()
        self._node.abandon_calls(protocol.TASK, "a worker was lost")
