"""What the launchers of a job tell each other.

All post to one log and read it in the same order. So they come to the same conclusions, with no
further talk, and a launcher that is alone runs the same code.
"""

import collections
import contextlib
import json
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import rankwise
from rankwise._launch.failures import Failure

_KEY = "events"
_PARTING_SECONDS = 2.0


class NodeInfo(NamedTuple):
    node: int
    host: str
    ranks: int
    terms: dict[str, str]
    """What the nodes must agree on."""

    def __str__(self) -> str:
        return f"node {self.node} ({self.host})"


class StoreReady(NamedTuple):
    """Node 0 hosts a new store for the ranks."""

    port: int


class NodeSignalled(NamedTuple):
    node: int
    number: int


class RankSucceeded(NamedTuple):
    """The first of a node's ranks to exit with 0."""

    ranks: list[int]
    what: str


class NodeDone(NamedTuple):
    """The node's ranks have ended."""

    node: int


class NodeLost(NamedTuple):
    """The node's launcher has died or fallen silent."""

    node: int


Event = NodeInfo | StoreReady | Failure | RankSucceeded | NodeSignalled | NodeDone | NodeLost

_KINDS: dict[str, Callable[..., Event]] = {
    kind.__name__: kind
    for kind in (NodeInfo, StoreReady, Failure, RankSucceeded, NodeSignalled, NodeDone, NodeLost)
}


def _encode(event: Event) -> str:
    return json.dumps([type(event).__name__, *event])


class EventLog:
    """The log of a launcher that is alone."""

    def __init__(self) -> None:
        self.unread: collections.deque[Event] = collections.deque()

    def post(self, event: Event) -> None:
        self.unread.append(event)

    def follow(self, wake: Callable[[], None]) -> None:
        """From now on, calls `wake` when an event arrives from elsewhere."""


class SharedEventLog(EventLog):
    """A log in node 0's store. Threads do the talking, so that no silence holds the launcher up."""

    def __init__(self, store: rankwise.TCPStore, hello: NodeInfo) -> None:
        super().__init__()
        self._store = store
        self._read = 0
        store.post_on_disconnect(_KEY, _encode(NodeLost(hello.node)))
        store.post(_KEY, _encode(hello))
        self._outbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()
        self._receiver: threading.Thread | None = None

    def post(self, event: Event) -> None:
        self._outbox.put(event)

    def next(self, timeout: float) -> Event:
        """Waits for an event. Only before follow()."""
        try:
            kind, *fields = json.loads(self._store.get(f"{_KEY}/{self._read + 1}", timeout))
        except rankwise.PeerLostError:
            return NodeLost(0)
        self._read += 1
        return _KINDS[kind](*fields)

    def follow(self, wake: Callable[[], None]) -> None:
        self._receiver = threading.Thread(target=self._receive, args=[wake], daemon=True)
        self._receiver.start()

    def close(self) -> None:
        """Node 0 stays for a moment, until the others have read the last events."""
        self._outbox.put(None)
        self._sender.join(_PARTING_SECONDS)
        self._store.close(_PARTING_SECONDS)
        self._sender.join()
        if self._receiver is not None:
            self._receiver.join()

    def _send(self) -> None:
        with contextlib.suppress(rankwise.Error):  # The receiver reports the loss.
            while (event := self._outbox.get()) is not None:
                self._store.post(_KEY, _encode(event))

    def _receive(self, wake: Callable[[], None]) -> None:
        with contextlib.suppress(rankwise.Error):  # We have closed the store.
            while True:
                self.unread.append(event := self.next(float("inf")))
                wake()
                if isinstance(event, NodeLost) and event.node == 0:
                    return
