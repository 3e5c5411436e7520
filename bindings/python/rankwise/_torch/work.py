"""Calls in flight, as torch's Work and Future."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rankwise._torch.eager import never_compiled
from rankwise._torch.lane import Lane, Task


class Call(Protocol):
    def wait(self, timeout: float | None, /) -> Any: ...
    def done(self) -> bool: ...


@never_compiled
class Work(dist.Work):
    """Any number of calls on the CPU, and the tensors that they fill."""

    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor], lane: Lane | None) -> None:
        """Without a lane, the calls are messages, which no collective has to wait for."""
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._lane = lane
        self._future: Future[list[Tensor]] | None = None
        self._settling: Task | None = None

    @classmethod
    def of_all(cls, works: Sequence[dist.Work], lane: Lane) -> "Work":
        ours = [work for work in works if isinstance(work, Work)]
        if len(ours) < len(works):
            raise ValueError("calls that are coalesced must be on one kind of device")
        calls = [call for work in ours for call in work._calls]
        return cls(calls, [tensor for work in ours for tensor in work._outputs], lane)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch says "no limit" with 0 or less.
        seconds = timeout.total_seconds() if timeout and timeout > timedelta() else None
        for call in self._calls:
            call.wait(seconds)
        if self._settling is not None and self._lane is not None and not self._lane.is_current:
            self._settling.wait(seconds)
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def exception(self) -> Any:
        return self._outcome() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        sender: int = self._calls[0].wait(None)
        return sender

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _outcome(self) -> Exception | None:
        try:
            for call in self._calls:
                call.wait(None)
        except Exception as error:
            return error
        return None

    def _make_future(self) -> Future[list[Tensor]]:
        inner: Future[list[Tensor]] = Future()
        # C++ takes the exception of a future that Python has set for a value, and DDP crashes on
        # it. One that a callback raises is a real error to both.
        outer = inner.then(lambda done: done.wait())

        def settle() -> None:
            if (error := self._outcome()) is None:
                inner.set_result(list(self._outputs))
            else:
                inner.set_exception(error)

        if self.is_completed():
            settle()
        elif self._lane is not None:
            self._settling = self._lane.add(settle)
        else:
            (own := Lane()).add(settle)
            own.close()
        if torch._C._current_graph_task_id() >= 0:
            # A future turns any error into a RuntimeError. This comes before DDP's wait for it, at
            # the end of the backward pass, and raises the error as it is.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return outer
