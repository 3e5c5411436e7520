"""torch's reductions as ours, with the operators and dtypes that ours lack."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rankwise import _native
from rankwise._torch.tensors import (
    Action,
    Run,
    fill,
    for_later,
    joined,
    source,
    target,
    to_fill,
    view,
)
from rankwise._torch.uneven import gather_parts

_NAMES = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}
_WIDER = {
    dtype: torch.complex64 if dtype.is_complex else torch.float32
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "complex32"))
}


def reduction(
    kind: int, x: Tensor, out: Tensor | None, op: Any, size: int, root: int = 0
) -> Action:
    """`out` is `x` to work in place, and None on a rank that gets no result."""
    name = _NAMES.get(op.op.value)
    dtype = x.dtype
    whole_average = name == "avg" and not (dtype.is_floating_point or dtype.is_complex)
    if name is not None and not whole_average and dtype not in _WIDER:
        if out is x:
            return kind, (both := target(x)), both, name, root
        return kind, source(x), None if out is None else target(out), name, root
    if dtype == torch.bool or (name is None and not (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"{op.op.name} is not defined for {dtype}")
    x, out = for_later(x), None if out is None else to_fill(out)

    def through_a_copy(run: Run) -> None:
        # The sum of small integers would wrap around before it is divided.
        values = x.to(torch.int64 if whole_average else _WIDER.get(dtype, dtype))
        if name is None:  # PREMUL_SUM
            values = (values * op.__getstate__()[1]).to(values.dtype)
        result = None if out is None else values.new_empty(out.shape)
        summed = "sum" if name is None or whole_average else name
        run((kind, source(values), None if result is None else view(result), summed, root))
        if out is not None and result is not None:
            fill(out, result.div(size, rounding_mode="trunc") if whole_average else result)

    return through_a_copy


def sparse_sum(x: Tensor, op: Any, size: int) -> Action:
    """As DDP needs it for sparse gradients."""
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"a sparse tensor takes SUM or AVG, not {op.op.name}")

    def add_up(run: Run) -> None:
        mine = x.detach().coalesce()
        places = joined(gather_parts(mine.indices().t(), run)).view(-1, mine.sparse_dim())
        values = joined(gather_parts(mine.values(), run)).view(-1, *mine.values().shape[1:])
        total = torch.sparse_coo_tensor(places.t(), values, x.shape, check_invariants=True)
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            x.copy_((total / size if op.op == ReduceOp.AVG else total).coalesce())

    return add_up


def all_reduce(x: Tensor, op: Any, size: int) -> Action:
    return sparse_sum(x, op, size) if x.is_sparse else reduction(_native.ALL_REDUCE, x, x, op, size)
