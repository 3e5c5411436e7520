"""The controller's end of the links: who has come, and who is lost."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._errors import PeerLostError
from rankwise._rpc.pickling import dumps, loads
from rankwise._session import terms

# How long the end of a worker's link waits for its node's word on how it ended.
_REPORT_SECONDS = 1.0


@dataclasses.dataclass
class _Node:
    request: _native.Request
    host: str
    position: int | None


class Registry:
    """Its thread takes every call to the controller, and never waits for anything else."""

    def __init__(
        self,
        node: _native.Node,
        config: terms.Seat,
        num_nodes: int,
        deliver: Callable[[int, _native.Request], None],
    ) -> None:
        """With no nodes, the workers start by other means."""
        self._node, self._config, self._deliver = node, config, deliver
        self._num_nodes = num_nodes
        self._per_node = config.size // max(num_nodes, 1)
        self._nodes: dict[int, _Node] = {}
        self._seated = False
        self._ids: dict[int, int] = {}
        self._staying: list[_native.Request] = []
        self._lock = threading.Lock()
        self._dismissed = False
        self._loss: tuple[str, list[int]] | None = None
        self.links: dict[int, _native.Link] = {}
        self.complete = threading.Event()
        self.lost = threading.Event()
        self.broken = False
        """Whether a worker has asked for a repair."""
        threading.Thread(target=self._serve, name="rankwise-session", daemon=True).start()

    def loss(self) -> PeerLostError | None:
        return self._loss and PeerLostError(*self._loss)

    def missing(self) -> str:
        if not self._seated and self._num_nodes:
            hosts = ", ".join(each.host for each in list(self._nodes.values()))
            return f"{len(self._nodes)} of {self._num_nodes} nodes came ({hosts})"
        return f"workers {sorted(set(range(self._config.size)) - set(self.links))} did not come"

    def dismiss(self) -> None:
        """Tells the nodes and the workers to end."""
        self._dismissed = True
        while self._staying:
            self._node.reply(self._staying.pop(), dumps(None), False)

    def _serve(self) -> None:
        while (request := self._node.take()) is not None:
            kind, link = request.handler, request.link_number
            if request.ended is not None:
                self._link_ended(link, request.ended)
            elif kind == terms.MESSAGE:
                self._deliver(self._ids[link], request)
            elif kind == terms.NODE:
                self._admit(request, *loads(request.take()))
            elif kind == terms.EXIT:
                number, obituary = loads(request.take())
                self._lose([number], obituary)
            elif kind == terms.WORKER:
                self._staying.append(request)
                self._ids[link] = loads(request.take())
                self.links[self._ids[link]] = request.link
                if len(self.links) == self._config.size:
                    self.complete.set()
            elif kind == terms.BROKEN:
                self.broken = True
                self._node.reply(request, [], False)
            elif kind == terms.STAY:
                self._staying.append(request)

    def _admit(self, request: _native.Request, versions: str, *details: Any) -> None:
        host, count, position = details
        if refusal := self._refusal(versions, count, position):
            return self._node.reply(request, [refusal.encode()], True)
        self._nodes[request.link_number] = _Node(request, host, position)
        if len(self._nodes) < self._num_nodes:
            return
        self._seated = True
        free = sorted(set(range(self._num_nodes)) - {n.position for n in self._nodes.values()})
        for each in self._nodes.values():
            each.position = free.pop(0) if each.position is None else each.position
            config = self._config.at(node=each.position, id=each.position * self._per_node)
            self._node.reply(each.request, dumps((config, self._per_node)), False)

    def _refusal(self, versions: str, count: int | None, position: int | None) -> str:
        taken = {each.position: each.host for each in self._nodes.values()}
        others = sum(each.position != 0 for each in self._nodes.values())
        if versions != terms.VERSIONS:
            return f"it has {terms.VERSIONS}, and this node {versions}"
        if self._seated or (position != 0 and others >= self._num_nodes - 1):
            return "all its nodes are there already"
        if count not in (None, self._per_node):
            return f"each node must have {self._per_node} workers, and -n is {count}"
        if position is not None and position >= self._num_nodes:
            return f"--node-rank is {position}, and its last node is {self._num_nodes - 1}"
        if position is not None and position in taken:
            return f"{taken[position]} has --node-rank {position} already"
        return ""

    def _link_ended(self, link: int, reason: str) -> None:
        if self._dismissed:
            return
        if link in self._ids:
            number = self._ids[link]
            delay = _REPORT_SECONDS if self._num_nodes else 0
            timer = threading.Timer(
                delay, self._lose, [[number], f"lost worker {number}: {reason}"]
            )
            timer.daemon = True
            timer.start()
        elif not self._seated:
            self._nodes.pop(link, None)
        elif (node := self._nodes.get(link)) and node.position is not None:
            first = node.position * self._per_node
            ids = list(range(first, first + self._per_node))
            self._lose(ids, f"lost node {node.position} ({node.host}) with workers {ids}: {reason}")

    def _lose(self, ids: list[int], text: str) -> None:
        with self._lock:
            if self._loss is not None or self._dismissed:
                return
            self._loss = text, ids
        self.lost.set()
        self._node.abandon_calls(terms.TASK, "a worker was lost")
