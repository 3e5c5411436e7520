"""Async calls on CUDA tensors, which are in the order of streams and hold no thread up."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import rankwise
from rankwise._torch.eager import never_compiled


@never_compiled
class GpuWork(dist.Work):
    """Has `enqueue` put its work on a side stream, after what the current one has now, and return
    the outputs.

    An error comes with a later call, as it does for all of our GPU calls.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream,
        enqueue: Callable[[], Sequence[Tensor]],
        tensors: Sequence[Tensor],
    ) -> None:
        super().__init__()
        self._device = tensors[0].device
        self._stream = stream
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self._outputs = list(enqueue())
        for tensor in tensors:
            if not tensor.is_sparse:
                tensor.record_stream(self._stream)
        self._event = self._stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The current stream waits, and with a timeout the host too."""
        if timeout and timeout > timedelta():
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise rankwise.TimeoutError(f"the GPU has not finished the call in {timeout}")
                time.sleep(1e-4)
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        """It is complete at once, and whoever uses it waits for the side stream."""
        future: Future[list[Tensor]] = Future(devices=[self._device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._outputs)
        return future
