"""The commonest blocking collectives, which need no plan if their tensors are plain.

Each function hands the call to the group's own fast path, which makes the very call that
Collectives would plan. It returns the outputs, or None if the call has not been made.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rankwise import Group
from rankwise._arrays.torch_internals import base_of
from rankwise._native import (
    ALL_GATHER,
    ALL_REDUCE,
    BARRIER,
    BROADCAST,
    REDUCE_SCATTER,
    try_collective,
)
from rankwise._torch.collectives import Collectives
from rankwise._torch.consistency import is_complex_as_real
from rankwise._torch.reductions import NAMES

Outputs = Sequence[Tensor] | None


def _barrier(group: Group, _: Any) -> Outputs:
    return () if try_collective(group, BARRIER, None, None, "sum", 0) else None


def _broadcast(group: Group, tensors: Sequence[Tensor], options: Any) -> Outputs:
    if len(tensors) != 1 or (base_of(x := tensors[0]) is not None and is_complex_as_real(x)):
        return None
    return tensors if try_collective(group, BROADCAST, x, None, "sum", options.rootRank) else None


def _allreduce(group: Group, tensors: Sequence[Tensor], options: Any) -> Outputs:
    if len(tensors) != 1 or (base_of(x := tensors[0]) is not None and is_complex_as_real(x)):
        return None
    op = NAMES.get(hash(options.reduceOp))
    if op is None or (op == "avg" and not x.is_floating_point()):
        return None
    return tensors if try_collective(group, ALL_REDUCE, x, None, op, 0) else None


def _all_gather_single(group: Group, output: Tensor, x: Tensor, _: Any) -> Outputs:
    if base_of(x) is not None and is_complex_as_real(x):
        return None
    return (output,) if try_collective(group, ALL_GATHER, x, output, "sum", 0) else None


def _reduce_scatter_single(group: Group, output: Tensor, x: Tensor, options: Any) -> Outputs:
    op = NAMES.get(hash(options.reduceOp))
    if op is None or (op == "avg" and not x.is_floating_point()):
        return None
    return (output,) if try_collective(group, REDUCE_SCATTER, x, output, op, 0) else None


BY_PLAN: dict[Callable[..., Any], Callable[..., Outputs]] = {
    Collectives.barrier: _barrier,
    Collectives.broadcast: _broadcast,
    Collectives.allreduce: _allreduce,
    Collectives.all_gather_single: _all_gather_single,
    Collectives.reduce_scatter_single: _reduce_scatter_single,
}
