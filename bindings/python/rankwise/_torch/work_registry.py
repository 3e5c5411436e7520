"""torch's registry of calls in flight, in which `wait_tensor` finds those that fill a tensor.

Under allow_inflight_collective_as_graph_input_ctx, torch's own ProcessGroup enters eager calls
there, and its Work takes them out again. The adapter for torch before 2.16 has to do both itself.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from rankwise._arrays import torch_internals, torch_memory
from rankwise._torch.no_dynamo import no_dynamo


class _Removal(threading.local):
    popped: "list[Entry] | None" = None
    """While set, entries are collected here, and do not wait."""


_removal = _Removal()


@no_dynamo
class Entry(dist.Work):
    """A Work's entry in the registry, for one of its tensors."""

    def __init__(self, work: dist.Work, tensor: Tensor) -> None:
        super().__init__()
        self._work, self._tensor = work, tensor
        self.enter()

    def enter(self) -> None:
        torch_internals.register_work(self._tensor, self)
        self._entered = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._entered = False  # torch has popped it.
        if _removal.popped is None:
            return bool(self._work.wait())
        _removal.popped.append(self)
        return True

    def remove(self) -> None:
        """Python can only pop all entries of a storage, so the others are entered again."""
        if not self._entered:
            return
        popped = _removal.popped = []
        try:
            torch_internals.wait_for_registered_works(self._tensor)
        finally:
            _removal.popped = None
            for entry in popped:
                if entry is not self:
                    entry.enter()


def enter(work: dist.Work, tensors: Sequence[Tensor]) -> list[Entry]:
    return [Entry(work, torch_memory.unwrap(x).detach()) for x in tensors if not x.is_sparse]
