"""Calls in flight, as torch's Work and Future."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import rankwise
from rankwise import _native
from rankwise._torch.eager import never_compiled
from rankwise._torch.lane import Lane, Task, crew, holding_a_lane

Call = _native.Pending | rankwise.Work | Task


@never_compiled
class Work(dist.Work):
    """Any number of calls on the CPU, and the tensors that they fill."""

    _future: Future[list[Tensor]] | None = None
    _turn: Task | None = None
    """In the lane, for the future's callbacks."""

    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor], lane: Lane | None) -> None:
        """Without a lane, the calls are messages, which no collective has to wait for."""
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._lane = lane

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
        if self._turn is not None and not holding_a_lane():
            self._turn.wait(seconds)
        elif self._turn is None and self._future is not None:
            self._settle()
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
        return cast(int, self._calls[0].wait(None))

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
        self._inner: Future[list[Tensor]] = Future()
        self._settling = threading.RLock()
        # C++ takes the exception of a future that Python has set for a value, and DDP crashes on
        # it. One that a callback raises is a real error to both.
        outer = self._inner.then(lambda done: done.wait())
        in_backward_pass = torch._C._current_graph_task_id() >= 0
        if self.is_completed() or (self._lane is not None and holding_a_lane()):
            self._settle()
        elif self._lane is not None and in_backward_pass:
            # The callbacks of DDP's hooks make calls themselves. Those must come before the next
            # bucket's on every rank, whichever is ready first.
            self._turn = self._lane.add(self._settle)
        else:
            self._settle_when_done()
        if in_backward_pass:
            # A future turns any error into a RuntimeError. This comes before DDP's wait for it, at
            # the end of the backward pass, and raises the error as it is.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        return outer

    def _settle_when_done(self, _: object = None) -> None:
        call = next((call for call in self._calls if not call.done()), None)
        if call is None:
            return crew.run(self._settle)
        if isinstance(call, _native.Pending):
            call = rankwise.Work(call, lambda returned: returned)
        call.add_done_callback(self._settle_when_done)

    def _settle(self) -> None:
        """Returns once the future's callbacks have run, unless it is one of them that asks."""
        error = self._outcome()
        with self._settling:
            if self._inner.done():
                return
            if error is None:
                self._inner.set_result(list(self._outputs))
            else:
                self._inner.set_exception(error)
