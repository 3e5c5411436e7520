"""Keeps the communication buffers of DDP and FSDP2 in arrays from Group.empty."""

import bisect
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from rankwise._arrays import torch_internals
from rankwise._torch.native_group import native_group

_ALIGNMENT = 128


class _Arena:
    """A shared array of one group, from which each rank takes tensors without asking the others.

    Ranks free their tensors at different times, so one may find no room while another does. It
    then gets a private tensor, which any call accepts.
    """

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._taken: list[tuple[int, int, weakref.ref[Any]]] = []

    def reserve(self, group: dist.ProcessGroup, size: int) -> None:
        """Collective, with the same size on all ranks."""
        if size > len(self._memory):
            self._memory, self._taken = native_group(group).empty(size, np.uint8), []

    def holds(self, tensor: torch.Tensor) -> bool:
        return bool(0 <= tensor.data_ptr() - self._memory.ctypes.data < len(self._memory))

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        self._taken = [block for block in self._taken if block[2]() is not None]
        start = 0
        for first, end, _ in self._taken:
            if start + size <= first:
                break
            start = end
        if size == 0 or start + size > len(self._memory):
            return None
        block = self._memory[start : start + size]
        end = start + size + -size % _ALIGNMENT
        bisect.insort(self._taken, (start, end, weakref.ref(block)), key=lambda each: each[0])
        return torch.from_numpy(block).view(dtype).view(*shape)


class _Buckets:
    """The state of DDP's hook. An elastic loop replaces its `process_group`."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.process_group = model.process_group
        self._size = sum(p.nbytes + _ALIGNMENT for p in model.parameters() if p.requires_grad)
        self._arena = _Arena()
        self._arena_group = None

    def move(self, bucket: torch.Tensor) -> None:
        """Gives the bucket's storage other memory, which DDP's views of it then have too."""
        if self._arena_group is not self.process_group:
            self._arena, self._arena_group = _Arena(), self.process_group
            self._arena.reserve(self.process_group, self._size)
        storage = bucket.untyped_storage()
        if self._arena.holds(bucket) or storage.nbytes() != bucket.nbytes:
            return
        if (shared := self._arena.take(bucket.shape, bucket.dtype)) is not None:
            torch_internals.swap_memory(storage, shared.copy_(bucket).untyped_storage())


def _average(state: _Buckets, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    if not bucket.buffer().is_sparse:
        state.move(bucket.buffer())
    return allreduce_hook(state.process_group, bucket)


class _FsdpCall:
    """FSDP2's interface for a collective. The first call shows the group, and is still private."""

    def __init__(self, arenas: dict[dist.ProcessGroup, _Arena]) -> None:
        self._arenas = arenas
        self._next: _Arena | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: Any) -> torch.Tensor:
        # After reduce_scatter's input FSDP asks for its output, which it keeps as the gradients.
        arena, self._next = self._next, None
        shared = arena.take(size, dtype) if arena else None
        return torch.empty(*size, dtype=dtype, device=device) if shared is None else shared

    def _prepare(self, group: dist.ProcessGroup, whole: torch.Tensor) -> None:
        # One buffer is in use while the next is prefetched, or the one before is still held.
        self._next = self._arenas.setdefault(group, _Arena())
        self._next.reserve(group, 2 * (whole.nbytes + _ALIGNMENT))


class _AllGather(_FsdpCall):
    def __call__(
        self, output_tensor: Any, input_tensor: Any, group: Any, async_op: bool = False
    ) -> Any:
        self._prepare(group, output_tensor)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(output_tensor, input_tensor, group=group, async_op=async_op)


class _ReduceScatter(_FsdpCall):
    def __call__(
        self, output_tensor: Any, input_tensor: Any, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        self._prepare(group, input_tensor)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)


def install(model: torch.nn.Module) -> None:
    is_ddp = isinstance(model, DistributedDataParallel)
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    sharded = [module for module in modules if isinstance(module, FSDPModule)]
    if not is_ddp and not sharded:
        raise TypeError(
            "expected a DistributedDataParallel object or a model that fully_shard was applied to, "
            f"not {type(model).__name__}"
        )
    if any(each.device.type not in ("cpu", "meta") for each in model.parameters()):
        raise ValueError("shared arrays are host memory, and the model has parameters on a GPU")
    if isinstance(model, DistributedDataParallel):
        if not torch_internals.can_swap_memory(torch.UntypedStorage):
            raise RuntimeError(f"torch {torch.__version__} cannot move DDP's buckets; 2.16 can")
        native_group(model.process_group)
        model.register_comm_hook(_Buckets(model), _average)
    gathered: dict[dist.ProcessGroup, _Arena] = {}
    scattered: dict[dist.ProcessGroup, _Arena] = {}
    for module in sharded:
        module.set_custom_all_gather(_AllGather(gathered))
        module.set_custom_reduce_scatter(_ReduceScatter(scattered))
