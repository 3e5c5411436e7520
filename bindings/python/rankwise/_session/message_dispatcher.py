"""The thread that hands the workers' messages to `on_message`."""

import inspect
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._rpc.pickling import loads, require_intact

_CLOSE_SECONDS = 1.0


class MessageDispatcher:
    """A message is answered only once it has been handled, which slows a fast sender down."""

    def __init__(self, node: _native.Node, on_message: Callable[..., object] | None) -> None:
        self._node = node
        self._closed = False
        self._queue: queue.SimpleQueue[tuple[int, _native.IncomingCall] | None] = (
            queue.SimpleQueue()
        )
        self.thread = threading.Thread(
            target=self._serve, args=[on_message], name="rankwise-messages", daemon=True
        )
        if on_message is not None:
            self.thread.start()

    def deliver(self, worker: int, request: _native.IncomingCall) -> None:
        self._queue.put((worker, request))

    def close(self) -> None:
        """Drops the messages that have not been handled."""
        self._closed = True
        self._queue.put(None)
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(_CLOSE_SECONDS)

    def _serve(self, on_message: Callable[..., object]) -> None:
        with_id = _needs_two(on_message)
        for worker, request in iter(self._queue.get, None):
            if self._closed:
                return
            try:
                require_intact(request)
                on_message(*[worker] * with_id, loads(request.take()))
            except BaseException:
                logging.getLogger("rankwise").exception("on_message raised, for worker %d", worker)
            self._node.reply(request, [], False)


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # Some built-ins have no signature.
        pass
    return False
