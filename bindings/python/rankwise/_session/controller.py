"""Sends commands to a Session's workers, in the same order to all of them."""

import atexit
import collections
import contextlib
import itertools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankwise import _native
from rankwise._core.stores import TCPStore
from rankwise._errors import AbortedError, Error
from rankwise._rpc.pickling import Parts, dumps
from rankwise._session import protocol
from rankwise._session.message_dispatcher import MessageDispatcher
from rankwise._session.registry import Registry
from rankwise._session.replacement import Replacer
from rankwise._session.results import Calls, Results

SHUTDOWN_SECONDS = 5.0
_SHUT_DOWN = "the Session has been shut down"
_MOST_DROPPED = 256  # One command's header carries at most this many keys of dropped Refs.


class Controller:
    """Workers may connect from the start, but commands can be sent only once all have."""

    def __init__(
        self,
        config: protocol.WorkerConfig,
        token: bytes,
        on_message: Callable[..., object] | None,
        num_nodes: int = 0,
        hosts_store: bool = True,
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(atexit.unregister, self.close)
            if hosts_store:  # The workers form their group there.
                store = TCPStore(config.host, 0, is_server=True, token=token)
                stack.callback(store.close, 0)
                config = config._replace(store_port=store.port)
            self._node = _native.Node(token, config.max_message_bytes, True)
            self.config = config._replace(port=self._node.listen(config.host, config.port))
            self.cleanup = stack.pop_all()  # close() unwinds this last.
        self._messages = MessageDispatcher(self._node, on_message)
        self.registry = Registry(self._node, self.config, num_nodes, self._messages.deliver)
        self.results = Results(self.registry)
        self.replacer = Replacer(self._node, self.registry, self.results, self.config, token)
        self.cleanup.callback(self.replacer.close)
        self._replacing = threading.Lock()
        self._order = threading.Lock()
        self._numbers = itertools.count()
        self._last: Calls = []
        self._last_is_current = True
        self._closing = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        self._dropped: collections.deque[int] = collections.deque()
        # A finalizer may run on any thread and so cannot take a lock. It queues its work here.
        self.deferred: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run_deferred, name="rankwise-deferred", daemon=True).start()
        atexit.register(self.close)

    def refusals(self) -> str:
        """Returns sentences that name the nodes which came with a different token, if any."""
        return self._node.refusals()

    def form_groups(self) -> None:
        """Has the workers form their first groups. It must come before any other command."""
        command = dumps((None, []))
        orders = [(self.registry.links[n], command) for n in range(self.config.size)]
        calls = self._node.call(orders, protocol.FORM, math.inf)
        if loss := self.registry.loss():  # A later loss abandons the calls.
            raise loss
        wait_for(calls)
        self.results.of_all(calls)

    def replace_workers(self, timeout: float) -> list[int]:
        self.require_free_thread()
        with self._replacing:
            with self._order:
                pings = self._send_to_all(protocol.DROP, [[]] * self.config.size, 0)
            if not (lost := self.replacer.gather(pings, timeout, self._require_open)):
                return []
            # No task can start while a worker is lost, so no Ref gets a key in the meantime.
            with self._order:
                next_key = next(self._numbers)
            lost_values = self.replacer.form(next_key)
            with self._order:
                self.results.forget_loss(next_key)
                self.replacer.commit(lost_values)
                self._last, self._last_is_current = [], True
            return lost

    def start(self, payloads: Sequence[Parts], keep: bool) -> tuple[int, Calls]:
        """Sends each worker its task. Returns the task's number, which is its result's key."""
        if not self._in_on_message():  # The queues drain only after on_message has returned.
            self._node.wait_for_room(list(self.registry.links.values()))
        with self._order:
            if loss := self.registry.loss():
                raise loss
            self._drop_queued(leave=_MOST_DROPPED)
            # If the last task succeeded everywhere, the workers need not check their groups.
            settled = self._last_is_current and all(call.succeeded() for call in self._last)
            if self.registry.needs_repair:
                settled = self.registry.needs_repair = False
            number = next(self._numbers)
            self._last_is_current = False  # An interrupt may come once the task is on its way.
            try:
                calls = self._last = self._send_to_all(
                    protocol.TASK, payloads, number, settled, keep
                )
            except BaseException:
                self.drop(number)
                raise
            self._last_is_current = True
        if self.registry.lost.is_set():  # A worker was lost while the task was being sent.
            self._node.abandon_calls(protocol.TASK, protocol.WORKER_LOST)
        if keep:
            self.results.watch(calls)
        return number, calls

    def get(self, key: int, worker: int, made_by: Calls) -> Any:
        self.require_free_thread()
        with self._order:
            self._require_open()
            command: Parts = [protocol.header(key)]
            (call,) = self._node.call(
                [(self.registry.links[worker], command)], protocol.GET, math.inf
            )
        call.wait(None)
        if not call.succeeded():  # This worker's error may only follow from another's.
            wait_for(made_by)
        return self.results.of_all([call])[0]

    def drop(self, key: int) -> None:
        self._dropped.append(key)
        self.deferred.put(self._send_dropped)

    def require_free_thread(self) -> None:
        if self._in_on_message():
            raise Error("on_message cannot wait for a task, since tasks wait for on_message")

    def close(self, timeout: float = SHUTDOWN_SECONDS) -> None:
        """Gives the tasks `timeout` to finish, fails the rest, and ends the workers."""
        if self._pid != os.getpid():  # A forked child leaves its parent's workers alone.
            return
        with self._closing:
            if not self._closed:
                self._closed = True
                with self.cleanup:
                    self._shut_down(timeout)

    @contextlib.contextmanager
    def closed_on_failure(self) -> Iterator["Controller"]:
        try:
            yield self
        except BaseException:
            self.close(0)
            raise

    def _shut_down(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            if not self._in_on_message():
                for call in self._last:
                    call.wait(max(deadline - time.monotonic(), 0))
            if timeout > 0:  # The program meant its tasks to finish, so it is told if one has not.
                self._node.abandon_calls(protocol.TASK, _SHUT_DOWN)
            for error in iter(self.results.take_unreported, None):
                logging.getLogger("rankwise").error("a task behind a Ref raised", exc_info=error)
        finally:
            self._node.abandon_calls(protocol.TASK, _SHUT_DOWN)
            self.registry.shut_down()
            self._node.close(_SHUT_DOWN)
            self._messages.close()
            self.deferred.put(None)

    def _in_on_message(self) -> bool:
        return threading.current_thread() is self._messages.thread

    def _require_open(self) -> None:
        if self._closed:
            raise AbortedError(_SHUT_DOWN)

    def _send_to_all(self, command: str, payloads: Sequence[Parts], *details: Any) -> Calls:
        self._require_open()
        dropped = tuple(self._dropped[n] for n in range(min(len(self._dropped), _MOST_DROPPED)))
        header = protocol.header(*details, dropped=dropped)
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
            self._send_to_all(protocol.DROP, [[]] * self.config.size, 0)

    def _run_deferred(self) -> None:
        for action in iter(self.deferred.get, None):
            action()


def wait_for(calls: Calls) -> None:
    for call in calls:
        call.wait(None)
