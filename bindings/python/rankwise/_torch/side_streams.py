"""The streams on which a group's async CUDA calls run, beside the program's own."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Stash:
    """Keeps the tensors of an async call from being reused until a stream has waited for the call.

    As in torch's "nccl", their memory is then free at once. Only if nobody waits does the allocator
    have to keep it until the GPU has finished.
    """

    def __init__(self, tensors: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self._tensors = [x.detach() for x in tensors if x.is_cuda and not x.is_sparse]

    def release(self) -> None:
        self._tensors = []

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self.stream)


class SideStream:
    def __init__(self) -> None:
        self._on = functools.cache(torch.cuda.Stream)

    @contextlib.contextmanager
    def using(self, tensors: Sequence[Tensor]) -> Iterator[Stash]:
        """Puts the block's calls on this stream, after what the current one has now."""
        stream = self._on(tensors[0].device)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        stash = Stash(tensors, stream)
        with torch.cuda.stream(stream):
            yield stash
