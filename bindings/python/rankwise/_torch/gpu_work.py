"""Calls on CUDA tensors, which are in the order of streams and hold no thread up."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

import rankwise
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.work import Call, Work, seconds_in, with_real_errors


@no_dynamo
class GpuWork(Work):
    """Calls that are on `stream`, followed by any copies into their outputs.

    A stream also moves on past a call that has failed, so every way of waiting asks the calls.
    """

    def __init__(
        self,
        calls: Sequence[rankwise.Work],
        outputs: Sequence[Tensor],
        stream: torch.cuda.Stream,
    ) -> None:
        super().__init__(calls, outputs, None)
        self._stream = stream
        self._event = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The current stream waits, and with a timeout the host too."""
        if (seconds := seconds_in(timeout)) is not None:
            deadline = time.monotonic() + seconds
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise rankwise.TimeoutError(f"the GPU has not finished the call in {timeout}")
                time.sleep(1e-4)
        for call in self._calls:
            call.wait(None)
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        self._unregister()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Raises if a call has failed, since the caller would go on to read the outputs."""
        if not all(call.done() for call in self._calls):
            return False
        if (error := self._outcome()) is not None:
            raise error
        return bool(self._event.query())

    def _outcome(self) -> Exception | None:
        """An error that is known by now. No stream of the caller's is made to wait."""
        with torch.cuda.stream(self._stream):
            return super()._outcome()

    def _make_future(self) -> Future[list[Tensor]]:
        """As with NCCL it is complete at once, and whoever uses it waits for the stream."""
        if (error := self._outcome()) is not None:
            failed: Future[list[Tensor]] = Future()
            failed.set_exception(error)
            return with_real_errors(failed)
        future = _CheckedFuture(self._calls, self._stream)
        with torch.cuda.stream(self._stream):
            future.set_result(list(self._outputs))
        return future


class _CheckedFuture(Future[list[Tensor]]):
    """Raises if the calls have failed since it was completed."""

    def __init__(self, calls: Sequence[Call], stream: torch.cuda.Stream) -> None:
        super().__init__(devices=[stream.device])
        self._calls, self._stream = calls, stream

    def wait(self) -> list[Tensor]:
        self._check()
        return list(super().wait())

    def value(self) -> list[Tensor]:
        self._check()
        return list(super().value())

    def _check(self) -> None:
        with torch.cuda.stream(self._stream):
            for call in self._calls:
                call.wait(None)


def on_side_stream(
    stream: torch.cuda.Stream,
    enqueue: Callable[[list[rankwise.Work]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
) -> GpuWork:
    """Has `enqueue` put its calls on `stream`, after what the current stream has now. It adds them
    to the list that it is given, and returns the outputs.
    """
    calls: list[rankwise.Work] = []
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        outputs = enqueue(calls)
    for tensor in tensors:
        if not tensor.is_sparse:
            tensor.record_stream(stream)
    return GpuWork(calls, outputs, stream)


@no_dynamo
class BatchedMessage(Work):
    """A message that starts only with the rest of its batch, whose Work it then stands for."""

    batch: Work | None = None

    def __init__(self, tensor: Tensor) -> None:
        super().__init__((), [tensor], None)

    def _started(self) -> Work:
        if self.batch is None:
            raise RuntimeError("a CUDA message cannot be waited for before its batch has ended")
        return self.batch

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._started().wait(timeout)

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.batch is not None and self.batch.is_completed()

    def exception(self) -> Any:
        return None if self.batch is None else self.batch.exception()

    def get_future(self) -> Future[list[Tensor]]:
        return self._started().get_future()
