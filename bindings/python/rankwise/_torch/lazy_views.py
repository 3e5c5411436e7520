"""Refuses a lazily conjugated or negated view as the output of a call.

torch's dispatcher would hand the backend a copy of it, and the result would be lost unnoticed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._torch.methods import executors_of

OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_"),
    *("_allgather_base_", "allgather_into_tensor_coalesced_", "gather_into_tensor_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "recv_", "recv_any_source_"),
)
"""Those whose first argument is a tensor, or a list of tensors, that they write."""


@functools.cache
def guard() -> torch.library.Library:
    """The kernels run only for calls with such a view, and last as long as the returned object."""
    library = torch.library.Library("c10d", "IMPL")
    for name in OPERATORS:
        for key in ("Conjugate", "Negative"):
            library.impl(name, _kernel(name), key)
    return library


def _kernel(name: str) -> Callable[..., Any]:
    def kernel(*arguments: Any, **named: Any) -> Any:
        outputs = arguments[0] if isinstance(arguments[0], list) else [arguments[0]]
        boxed = next(each for each in arguments if isinstance(each, torch.ScriptObject))
        executor = executors_of(dist.ProcessGroup.unbox(boxed)).get(outputs[0].device.type)
        if executor is not None and any(x.is_conj() or x.is_neg() for x in outputs):
            error = ValueError(
                "the tensor is a lazily conjugated or negated view, which cannot take a result; "
                "call resolve_conj() and resolve_neg() first"
            )
            if not name.startswith("recv"):
                executor.refuse(error)
            raise error
        # This is what torch does without the kernel.
        return getattr(torch.ops.c10d, name)(*map(_resolved, arguments), **named)

    return kernel


def _resolved(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_resolved(each) for each in argument]
    return argument.resolve_conj().resolve_neg() if isinstance(argument, Tensor) else argument
