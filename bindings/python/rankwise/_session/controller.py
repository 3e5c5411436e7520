"""Commands to the workers, in one order."""

import collections
import contextlib
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rankwise import _native
from rankwise._errors import AbortedError, Error
from rankwise._rpc.pickling import Parts
from rankwise._session import terms
from rankwise._session.message_dispatcher import MessageDispatcher
from rankwise._session.registry import Registry
from rankwise._session.results import Calls, Results

_SHUT_DOWN = "the Session has been shut down"
_MOST_DROPPED = 256
"""Keys in one command's header."""


class Controller:
    """Workers may link up with it from the start. Commands need all of them."""

    def __init__(
        self,
        config: terms.Seat,
        token: bytes,
        num_nodes: int,
        on_message: Callable[..., object] | None,
    ) -> None:
        self._node = _native.Node(token, config.max_message_bytes, True)
        self.config = config.at(port=self._node.listen(config.host, config.port))
        self._messages = MessageDispatcher(self._node, on_message)
        self.registry = Registry(self._node, self.config, num_nodes, self._messages.deliver)
        self.results = Results(self.registry)
        self._order = threading.Lock()
        self._numbers = itertools.count()
        self._last: Calls = []
        self._sure_of_last = True
        self._closed = False
        self._dropped: collections.deque[int] = collections.deque()
        self.deferred: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """For finalizers, which may run anywhere and so can take no lock."""
        threading.Thread(target=self._run_deferred, name="rankwise-deferred", daemon=True).start()

    def start(self, payloads: Sequence[Parts], keep: bool) -> tuple[int, Calls]:
        """Sends each worker its task. Returns the task's number, which is its result's key."""
        if not self._in_on_message():  # Room would come only after it has returned.
            self._node.wait_for_room(list(self.registry.links.values()))
        with self._order:
            if loss := self.registry.loss():
                raise loss
            self._drop_queued(leave=_MOST_DROPPED)
            # Then the workers need not ask each other whether their groups must be repaired.
            settled = self._sure_of_last and all(call.succeeded() for call in self._last)
            if self.registry.broken:
                settled = self.registry.broken = False
            number = next(self._numbers)
            self._sure_of_last = False  # An interrupt may come once the task is on its way.
            try:
                calls = self._last = self._tell_all(terms.TASK, payloads, number, settled, keep)
            except BaseException:
                self.drop(number)
                raise
            self._sure_of_last = True
        if self.registry.lost.is_set():  # It came meanwhile.
            self._node.abandon_calls(terms.TASK, "a worker was lost")
        if keep:
            self.results.watch(calls)
        return number, calls

    def get(self, key: int, worker: int, made_by: Calls) -> Any:
        self.require_free_thread()
        with self._order:
            self._require_open()
            command: Parts = [terms.header(key)]
            (call,) = self._node.call([(self.registry.links[worker], command)], terms.GET, math.inf)
        call.wait(None)
        if not call.succeeded():  # This worker's error may only follow from another's.
            wait_for(made_by)
        return self.results.of_one(call)

    def drop(self, key: int) -> None:
        self._dropped.append(key)
        self.deferred.put(self._send_dropped)

    def require_free_thread(self) -> None:
        if self._in_on_message():
            raise Error("on_message cannot wait for a task, since tasks wait for on_message")

    def close(self, patience: float) -> None:
        """Lets the tasks finish for that long, and then fails them."""
        self._closed = True
        deadline = time.monotonic() + patience
        try:
            if not self._in_on_message():
                for call in self._last:
                    call.wait(max(deadline - time.monotonic(), 0))
            if patience > 0:  # The program meant its tasks to finish, so it is told if one has not.
                self._node.abandon_calls(terms.TASK, _SHUT_DOWN)
            for error in iter(self.results.take_unreported, None):
                logging.getLogger("rankwise").error("a task behind a Ref raised", exc_info=error)
        finally:
            self._node.abandon_calls(terms.TASK, _SHUT_DOWN)
            self.registry.dismiss()
            self._node.close(_SHUT_DOWN)
            self._messages.close()
            self.deferred.put(None)

    def _in_on_message(self) -> bool:
        return threading.current_thread() is self._messages.thread

    def _require_open(self) -> None:
        if self._closed:
            raise AbortedError(_SHUT_DOWN)

    def _tell_all(self, command: str, payloads: Sequence[Parts], *details: Any) -> Calls:
        self._require_open()
        dropped = tuple(self._dropped[n] for n in range(min(len(self._dropped), _MOST_DROPPED)))
        header = terms.header(*details, dropped=dropped)
        orders = [(self.registry.links[n], [header, *parts]) for n, parts in enumerate(payloads)]
        calls = self._node.call(orders, command, math.inf)
        for _ in dropped:
            self._dropped.popleft()
        return calls

    def _send_dropped(self) -> None:
        with self._order, contextlib.suppress(AbortedError):
            self._drop_queued(leave=0)

    def _drop_queued(self, leave: int) -> None:
        while len(self._dropped) > leave:
            self._tell_all(terms.DROP, [[]] * self.config.size, 0)

    def _run_deferred(self) -> None:
        for action in iter(self.deferred.get, None):
            action()


def wait_for(calls: Calls) -> None:
    for call in calls:
        call.wait(None)
