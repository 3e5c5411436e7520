"""Writes to one of our standard streams on a thread, so that a slow reader holds up only output."""

import collections
import os
import select
import threading
from collections.abc import Callable

_BACKLOG_BYTES = 1 << 20


class AsyncWriter:
    """It calls `wake` when it has caught up or failed."""

    def __init__(self, descriptor: int, wake: Callable[[], None]) -> None:
        self.descriptor = descriptor
        self.error: OSError | None = None
        self._wake = wake
        self._chunks: collections.deque[bytes] = collections.deque()
        self._backlog = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def congested(self) -> bool:
        return self._backlog > _BACKLOG_BYTES

    @property
    def flushed(self) -> bool:
        return self._backlog == 0

    def write(self, data: bytes) -> None:
        with self._changed:
            self._chunks.append(data)
            self._backlog += len(data)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = b"".join(self._chunks)
                self._chunks.clear()
            self._send(memoryview(data))
            with self._changed:
                self._backlog -= len(data)
            self._wake()

    def _send(self, data: memoryview) -> None:
        while data and self.error is None:
            try:
                data = data[os.write(self.descriptor, data) :]
            except BlockingIOError:  # Whoever shares the stream has made it non-blocking.
                select.select([], [self.descriptor], [])
            except OSError as error:
                self.error = error
