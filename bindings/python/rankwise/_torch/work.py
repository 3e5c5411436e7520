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
from rankwise._torch import work_registry
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.thread_pool import Lane, Task, crew, holding_a_lane

Call = rankwise.Work | Task


def seconds_in(timeout: timedelta | None) -> float | None:
    """torch says "no limit" with 0 or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def with_real_errors(future: Future[list[Tensor]]) -> Future[list[Tensor]]:
    """C++ takes the exception of a future that Python has set for a value, and DDP crashes on it.
    One that a callback raises is a real error to both.
    """
    return future.then(lambda done: done.wait())


@no_dynamo
class Work(dist.Work):
    """Any number of calls on the CPU, and the tensors that they fill."""

    _future: Future[list[Tensor]] | None = None
    _turn: Task | None = None
    """In the lane, for the future's callbacks."""
    _entries: Sequence[work_registry.Entry] = ()

    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor], lane: Lane | None) -> None:
        """Without a lane, the calls are messages, which no collective has to wait for."""
        super().__init__()
        self._calls = calls
        self._outputs = outputs
        self._lane = lane

    @classmethod
    def of_all(cls, works: Sequence["Work"], lane: Lane) -> "Work":
        if any(type(work) is not Work for work in works):
            raise ValueError("calls that are coalesced must be on one kind of device")
        return cls((), (), lane).joined_with(works)

    def joined_with(self, earlier: Sequence["Work"]) -> "Work":
        """From now on it also stands for those calls."""
        works = [*earlier, self]
        self._calls = [call for work in works for call in work._calls]
        self._outputs = [tensor for work in works for tensor in work._outputs]
        self._entries = [entry for work in works for entry in work._entries]
        return self

    def register(self) -> None:
        """Lets `wait_tensor` wait for it."""
        self._entries = work_registry.enter(self, self._outputs)

    def _unregister(self) -> None:
        entries, self._entries = self._entries, ()
        for entry in entries:
            entry.remove()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = seconds_in(timeout)
        for call in self._calls:
            call.wait(seconds)
        if self._entries:
            self._unregister()
        if self._turn is not None and not holding_a_lane():
            self._turn.wait(seconds)
        elif self._turn is None and self._future is not None:
            self._settle()
        return True

    def is_completed(self) -> bool:
        return all(call.done() for call in self._calls)

    def exception(self) -> Any:
        return self._outcome() if all(call.done() for call in self._calls) else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        return cast(int, self._calls[0].wait(None))

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = self._make_future()
            if in_backward_pass():
                # A future turns any error into a RuntimeError. This comes before DDP's wait for it,
                # at the end of the backward pass, and raises the error as it is.
                torch.autograd.Variable._execution_engine.queue_callback(self.wait)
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
        outer = with_real_errors(self._inner)
        if self.is_completed() or (self._lane is not None and holding_a_lane()):
            self._settle()
        elif self._lane is not None and in_backward_pass():
            # The callbacks of DDP's hooks make calls themselves. Those must come before the next
            # bucket's on every rank, whichever is ready first.
            self._turn = self._lane.add(self._settle)
        else:
            self._settle_when_done()
        return outer

    def _settle_when_done(self, _: object = None) -> None:
        call = next((call for call in self._calls if not call.done()), None)
        if call is None:
            return crew.run(self._settle)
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
