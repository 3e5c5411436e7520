"""Calls in flight, as torch's Work and Future."""

import concurrent.futures
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import rankwise
from rankwise._arrays import torch_internals
from rankwise._arrays.torch_internals import in_backward_pass
from rankwise._torch import work_registry, wrapped_work
from rankwise._torch.completion import Call, Completion, Observer, when_done
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.side_streams import Stash
from rankwise._torch.thread_pool import ThreadPool, current_pool
from rankwise._torch.version import HAS_PYTHON_BACKENDS


@no_dynamo
class Work(dist.Work):
    """Any number of calls, and the tensors that they fill.

    CPU collectives come with their group's `queue`, and CUDA calls with the `stream` that they are
    on. A stream also moves past a call that has failed, so every way of waiting checks the calls.
    """

    started = True
    """False for a CUDA message until its batch has ended."""
    _future: Future[list[Tensor]] | None = None
    _promise: Future[list[Tensor]] | None = None
    """On the CPU, setting this one completes `_future`."""
    _callbacks_task: Call | None = None
    _entries: Sequence[work_registry.Entry] = ()
    _event: Any = None
    _completion: Completion | None = None

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: Sequence[Tensor],
        queue: ThreadPool | None = None,
        stream: Any = None,
        stashes: Sequence[Stash] = (),
    ) -> None:
        super().__init__()
        self._stashes = stashes
        self._calls, self._outputs, self._queue, self.stream = calls, outputs, queue, stream
        if stream is not None:
            self._event = stream.record_event()
            if HAS_PYTHON_BACKENDS:
                wrapped_work.pass_on("get_future")  # It is a _CheckedFuture.

    def stand_for(self, works: Sequence["Work"]) -> "Work":
        """Takes on the calls of those, which are all on the CPU or all on one GPU."""
        if len({work.stream is None for work in works}) > 1:
            raise ValueError("calls that are coalesced must be on one kind of device")
        self._calls = [call for work in works for call in work._calls]
        self._outputs = self._outputs or [tensor for work in works for tensor in work._outputs]
        self._entries = [entry for work in works for entry in work._entries]
        self._stashes = [stash for work in works for stash in work._stashes]
        if works and works[-1].stream is not None:
            self.stream = works[-1].stream
            for work in works:
                if work.stream != self.stream:
                    self.stream.wait_event(work._event)
            self._event = self.stream.record_event()
        self.started = True
        if self._completion is not None:
            self._completion.watch(self._calls)
        return self

    def register(self) -> None:
        """Lets `wait_tensor` wait for it."""
        self._entries = work_registry.enter(self, self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For CUDA calls the current stream waits, and with a timeout the host too."""
        if self.started and not self._calls:  # torch also waits after a blocking call.
            return True
        self._require_started()
        # torch says "no limit" with 0 or less.
        seconds = timeout.total_seconds() if timeout and timeout > timedelta() else None
        if self.stream is not None and seconds is not None:
            deadline, seconds = time.monotonic() + seconds, None
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise rankwise.TimeoutError(f"the GPU has not finished the call in {timeout}")
                time.sleep(1e-4)
        try:
            for call in self._calls:
                self._wait_for(call, seconds)
        finally:
            if self._completion is not None:
                self._completion.check()
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_event(self._event)
            for stash in self._stashes:
                stash.release()
        entries, self._entries = self._entries, ()
        for entry in entries:
            entry.remove()
        if self._callbacks_task is None:
            self._complete_future()
        elif not _in_a_queue():
            self._wait_for(self._callbacks_task, seconds)
        return True

    def is_completed(self) -> bool:
        """Raises if a CUDA call has failed, since the caller would go on to read the outputs."""
        if (done := self._is_done()) and self._completion is not None:
            self._completion.check()
        if not done or self.stream is None:
            return done
        if (error := self._error()) is not None:
            raise error
        return bool(self._event.query())

    def exception(self) -> Any:
        return self._error() if self._is_done() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def source_rank(self) -> Any:
        return -1 if wrapped_work.answers_search(self) else self._wait_for(self._calls[0], None)

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        self._require_started()
        if HAS_PYTHON_BACKENDS and self._may_serve_builtin_hook(sys._getframe().f_back):
            self.wait()
            finished = torch_internals.finished_work_class()(list(self._outputs))
            return cast(Future[list[Tensor]], finished.get_future())
        if self._future is None:
            self._future = self._cpu_future() if self.stream is None else self._cuda_future()
            if in_backward_pass():
                # A future turns any error into a RuntimeError. This comes before DDP's wait for it,
                # at the end of the backward pass, and raises the error as it is.
                torch_internals.after_backward_pass(self.wait)
        return self._future

    def _may_serve_builtin_hook(self, caller: FrameType | None) -> bool:
        """DDP's FP16 hook in C++ refuses a future that was made in Python. It can only have that
        of a call which has already finished.
        """
        is_half = len(self._outputs) == 1 and self._outputs[0].dtype == torch.float16
        return is_half and in_backward_pass() and torch_internals.is_autograd_engine(caller)

    def get_future_result(self) -> Future[int]:
        """torch's flight recorder asks every Work for this, to learn when its call has ended."""
        result: Future[int] = Future()
        self.when_finished(lambda error: result.set_result(_outcome(error)))
        return result

    def when_finished(self, observer: Observer, promptly: bool = False) -> None:
        """Calls it once the calls have finished. On the CPU that is before a wait returns."""
        if self._completion is None:
            self._completion = Completion()
        self._completion.add(observer)
        if self.started:
            self._completion.watch(self._calls)
        if promptly:
            when_done(self._calls, self._completion.check)

    def _require_started(self) -> None:
        if not self.started:
            raise RuntimeError("a CUDA message cannot be waited for before its batch has ended")

    def _is_done(self) -> bool:
        return self.started and all(call.done() for call in self._calls)

    def _wait_for(self, call: Call, seconds: float | None) -> Any:
        if isinstance(call, rankwise.Work):
            return call.wait(seconds)
        if current_pool() is self._queue and not call.done():
            raise rankwise.Error(
                "a callback of a future from a backward pass cannot wait for a later call of its "
                "group, because that call waits for the callback"
            )
        if not concurrent.futures.wait([call], seconds).done:
            raise rankwise.TimeoutError(
                f"the call has not finished within {seconds:g} s; it is still running"
            )
        return call.result()

    def _error(self) -> Exception | None:
        """Waits for CPU calls. For CUDA calls, none of the caller's streams is made to wait."""
        try:
            if self.stream is not None:
                _check_on_stream(self._calls, self.stream)
            else:
                for call in self._calls:
                    self._wait_for(call, None)
        except Exception as error:
            return error
        return None

    def _cuda_future(self) -> Future[list[Tensor]]:
        """As with NCCL it is complete at once, and whoever uses it waits for the stream."""
        if (error := self._error()) is not None:
            failed: Future[list[Tensor]] = Future()
            failed.set_exception(error)
            return _with_real_errors(failed)
        future = _CheckedFuture(self._calls, self.stream)
        with torch.cuda.stream(self.stream):
            future.set_result(list(self._outputs))
        return future

    def _cpu_future(self) -> Future[list[Tensor]]:
        self._completing = threading.RLock()
        future = _with_real_errors(promise := Future())
        self._promise = promise
        if self._is_done() or (self._queue is not None and _in_a_queue()):
            self._complete_future()
        elif self._queue is not None and in_backward_pass():
            # The callbacks of DDP's hooks make calls themselves. Those must come before the next
            # bucket's on every rank, whichever is ready first.
            self._callbacks_task = self._queue.submit(self._complete_future)
        else:
            when_done(self._calls, self._complete_future)
        return future

    def _complete_future(self) -> None:
        """Returns once the future's callbacks have run, unless it is one of them that asks."""
        if self._promise is None:
            return
        error = self._error()
        if self._completion is not None:
            self._completion.check()
        with self._completing:
            if self._promise.done():
                return
            if error is None:
                self._promise.set_result(list(self._outputs))
            else:
                self._promise.set_exception(error)


class _CheckedFuture(Future[list[Tensor]]):
    """The future of CUDA calls. It raises if they have failed since it was completed."""

    def __init__(self, calls: Sequence[Call], stream: torch.cuda.Stream) -> None:
        super().__init__(devices=[stream.device])
        self._calls, self._stream = calls, stream

    def wait(self) -> list[Tensor]:
        _check_on_stream(self._calls, self._stream)
        return list(super().wait())

    def value(self) -> list[Tensor]:
        _check_on_stream(self._calls, self._stream)
        return list(super().value())


def _check_on_stream(calls: Sequence[Any], stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        for call in calls:
            call.wait()


def _outcome(error: Exception | None) -> int:
    failure = "TIMEOUT" if isinstance(error, rankwise.TimeoutError) else "COMM_ERROR"
    return torch_internals.work_result("SUCCESS" if error is None else failure)


def _in_a_queue() -> bool:
    """Whether some group's later calls are waiting for this thread."""
    return (pool := current_pool()) is not None and pool.serial


def _with_real_errors(future: Future[list[Tensor]]) -> Future[list[Tensor]]:
    """torch's C++ mistakes an exception that Python has set on a future for a value, and DDP then
    crashes. An exception that a callback raises is an error in both languages.
    """
    return future.then(lambda done: done.wait())
