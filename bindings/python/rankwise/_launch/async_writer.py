"""Writes to a standard stream on a thread, so that a slow reader cannot block the launcher."""

import os
import queue
import select
import threading
from collections.abc import Callable


class AsyncWriter:
    """The thread calls `wake` whenever it has written something or has failed to."""

    def __init__(self, descriptor: int, wake: Callable[[], None]) -> None:
        self.descriptor = descriptor
        self.error: OSError | None = None
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = 0  # Only one thread changes each, so they need no lock.
        threading.Thread(target=self._run, args=[wake], daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def write(self, data: bytes) -> None:
        self._queued += len(data)
        self._chunks.put(data)

    def _run(self, wake: Callable[[], None]) -> None:
        while True:
            data = b"".join(self._chunks.get() for _ in range(self._chunks.qsize() or 1))
            rest = memoryview(data)
            while rest and self.error is None:
                try:
                    rest = rest[os.write(self.descriptor, rest) :]
                except BlockingIOError:  # Another process has made the stream non-blocking.
                    select.select([], [self.descriptor], [])
                except OSError as error:
                    self.error = error
            self._written += len(data)
            wake()
