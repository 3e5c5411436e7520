"""A remote call as a concurrent.futures.Future."""

import concurrent.futures
import time
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._core import work

Decoder = Callable[[_native.RemoteCall], Any]


class Future(concurrent.futures.Future[Any]):
    """A remote call, which cannot be cancelled. A thread that asks for the outcome completes the
    future itself, so it does not depend on the callback thread, and a callback may ask too.
    """

    def __init__(
        self,
        call: _native.RemoteCall,
        decode: Decoder,
        hold: _native.Hold | None = None,
        check: Callable[[], object] = object,
    ) -> None:
        """`hold` is released once the callbacks have run. `check` may forbid a thread to wait."""
        super().__init__()
        self.set_running_or_notify_cancel()
        self._call, self._check = call, check
        self._unclaimed = [(decode, hold)]
        work.when_done(call, self._complete)

    def result(self, timeout: float | None = None) -> Any:
        return super().result(self._await(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._await(timeout))

    def _await(self, timeout: float | None) -> float | None:
        """Waits for the native call, and returns what is left of the timeout."""
        began = time.monotonic()
        if timeout is None and self._unclaimed and not self._call.wait(0):
            self._check()
        if self._unclaimed and self._call.wait(timeout and max(timeout, 0)):
            self._complete()
        return timeout and timeout - (time.monotonic() - began)

    def _complete(self) -> None:
        try:
            decode, hold = self._unclaimed.pop()
        except IndexError:
            return
        try:
            try:
                value = decode(self._call)
            except BaseException as error:
                self.set_exception(error.with_traceback(None))  # Its frames refer to this future.
            else:
                self.set_result(value)
        finally:
            if hold is not None:
                hold.release()


def failed(error: Exception) -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_exception(error)
    return future
