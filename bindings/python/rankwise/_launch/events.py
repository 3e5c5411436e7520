"""The events that the launchers of a job tell each other about.

All launchers post to one log and read it in the same order, so they reach the same conclusions
without further messages. The launcher of a job on one node runs the same code on a local log.
"""

import collections
import contextlib
import json
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple, get_args

import rankwise
from rankwise._launch.failures import Failure

_KEY = "events"
LINGER_SECONDS = 2.0


class NodeInfo(NamedTuple):
    """A node asks to join. All nodes must have the same `settings`."""

    node: int
    host: str
    ranks: int
    settings: dict[str, str]
    address: str = ""  # Where the other nodes reach it.

    def __str__(self) -> str:
        return f"node {self.node} ({self.host})" if self.node >= 0 else self.host


class StoreReady(NamedTuple):
    """The first node hosts a new store for the ranks."""

    node: int
    port: int


class RankSucceeded(NamedTuple):
    """A rank has exited with 0. Unless the job takes newcomers, only a node's first is posted."""

    ranks: list[int]
    what: str


class RankAdmitted(NamedTuple):
    """A replacement, or a rank of a late node, has become a member of the job."""

    rank: int


class RankWithdrawn(NamedTuple):
    """A rank that the job was doing without has ended, which is no failure."""

    rank: int
    what: str


class NodeSignalled(NamedTuple):
    node: int
    number: int


class NodeDone(NamedTuple):
    node: int


class NodeLost(NamedTuple):
    """The node's launcher has died or has stopped answering."""

    node: int


class JobCreated(NamedTuple):
    """The first event under --nnodes MIN:MAX. The next three also occur only there."""

    nonce: str  # Each node derives the job's token from it.
    ids: dict[str, str]
    settings: dict[str, str]
    master_addr: str


class NodeArrived(NamedTuple):
    key: int  # Later events name the node by this, which no other launcher of the job ever has.
    node: int  # Its --node-rank, which may be missing or another node's too.
    host: str
    ranks: int
    address: str
    port: int  # It accepts connections for as long as the launcher lives.
    at_master: bool

    @property
    def info(self) -> NodeInfo:
        return NodeInfo(self.node, self.host, self.ranks, {}, self.address)


class RunsElsewhere(NamedTuple):
    """The job that these launchers were about to start is already running on those hosts."""

    hosts: list[str]


class CutOff(NamedTuple):
    """This launcher has lost the majority of the others. No other launcher sees the event."""

    node: int
    reason: str


_RankEvent = Failure | RankSucceeded | RankAdmitted | RankWithdrawn
_NodeEvent = NodeInfo | NodeArrived | NodeSignalled | NodeDone | NodeLost | CutOff
Event = _RankEvent | _NodeEvent | JobCreated | RunsElsewhere | StoreReady
_KINDS: dict[str, Callable[..., Event]] = {kind.__name__: kind for kind in get_args(Event)}


def _encode(event: Event) -> str:
    return json.dumps([type(event).__name__, *event])


class EventLog:
    """The log of a job on one node."""

    def __init__(self) -> None:
        self.unread: collections.deque[Event] = collections.deque()

    def post(self, event: Event) -> None:
        self.unread.append(event)

    def follow(self, wake: Callable[[], None]) -> None:
        """From now on, calls `wake` whenever another thread has added an event to `unread`."""


class SharedEventLog(EventLog):
    """A log in node 0's store. Threads talk to the store, so the launcher never waits for it."""

    def __init__(self, store: rankwise.TCPStore, own: NodeInfo) -> None:
        super().__init__()
        self._store = store
        self._read = 0
        store.post_on_disconnect(_KEY, _encode(NodeLost(own.node)))
        store.post(_KEY, _encode(own))
        self._outbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._send, daemon=True)]
        self._threads[0].start()

    def post(self, event: Event) -> None:
        self._outbox.put(event)

    def next(self, timeout: float) -> Event:
        """Waits for the next event. After follow(), only the log's own thread may call this."""
        try:
            kind, *fields = json.loads(self._store.get(f"{_KEY}/{self._read + 1}", timeout))
        except rankwise.PeerLostError:
            return NodeLost(0)
        self._read += 1
        return _KINDS[kind](*fields)

    def follow(self, wake: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=self._receive, args=[wake], daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        """On node 0, this waits briefly so that the other nodes can read the last events."""
        self._outbox.put(None)
        self._threads[0].join(LINGER_SECONDS)
        self._store.close(LINGER_SECONDS)
        for thread in self._threads:
            thread.join()

    def _send(self) -> None:
        with contextlib.suppress(rankwise.Error):  # The receiving thread reports the loss.
            while (event := self._outbox.get()) is not None:
                self._store.post(_KEY, _encode(event))

    def _receive(self, wake: Callable[[], None]) -> None:
        with contextlib.suppress(rankwise.Error):  # This process has closed the store.
            while True:
                self.unread.append(event := self.next(float("inf")))
                wake()
                if isinstance(event, NodeLost) and event.node == 0:
                    return
