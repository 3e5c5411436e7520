"""torch's reductions. Operators and dtypes that the library lacks go through a converted copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rankwise import _native
from rankwise._arrays import torch_memory
from rankwise._core.op import Op
from rankwise._torch.consistency import flag_if_complex, require_same_call
from rankwise._torch.tensors import (
    Action,
    Run,
    concatenate,
    fill,
    source,
    stable_alias,
    target,
    view,
    writable_alias,
)
from rankwise._torch.uneven import gather_parts

_OPERATORS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "band",
    ReduceOp.BOR: "bor",
    ReduceOp.BXOR: "bxor",
}
NAMES = {hash(ReduceOp(op)): name for op, name in _OPERATORS.items()}
"""By hash, which is several times cheaper to get from torch than the operator itself."""
_WIDER = {
    dtype: torch.complex64 if dtype.is_complex else torch.float32
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "complex32"))
}


def reduction(
    kind: int, x: Tensor, out: Tensor | None, op: Any, ranks: Sequence[int], root: int = 0
) -> Action:
    """`out` is `x` to work in place, and None on a rank that gets no result.

    `ranks` are the group's, as torch's world numbers them.
    """
    name = NAMES.get(hash(op))
    dtype = x.dtype
    integer_average = name == "avg" and not (dtype.is_floating_point or dtype.is_complex)
    if name is not None and not integer_average and dtype not in _WIDER:
        if out is x:
            return Op(kind, both := target(x), both, name, root)
        return Op(kind, source(x), None if out is None else target(out), name, root)
    return _converted(kind, x, out, op, ranks, root, integer_average)


def _converted(
    kind: int,
    x: Tensor,
    out: Tensor | None,
    op: Any,
    ranks: Sequence[int],
    root: int,
    integer_average: bool,
) -> Action:
    name, dtype = NAMES.get(hash(op)), x.dtype
    if dtype == torch.bool or (name is None and not (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"{op.op.name} is not defined for {dtype}")
    if out is not None and out.dtype != dtype:
        raise TypeError(f"the input is {dtype} and the output is {out.dtype}")
    x, out = stable_alias(x), None if out is None else writable_alias(out)
    # The sum of small integers would wrap around before it is divided.
    wider = torch.int64 if integer_average else _WIDER.get(dtype, dtype)
    variant = _native.AVERAGED * integer_average
    variant |= _native.PREMULTIPLIED * (name is None)
    variant |= _native.WIDENED * (wider != dtype)

    def through_a_copy(run: Run) -> None:
        values = x.to(wider)
        if name is None:  # PREMUL_SUM. As in NCCL, each rank has a factor of its own.
            values = (values * op.__getstate__()[1]).to(wider)
        result = None if out is None else values.new_empty(out.shape)
        summed = "sum" if name is None or integer_average else name
        output = None if result is None else view(result)
        run(Op(kind, source(values), output, summed, root, variant=variant))
        if wider != dtype:
            require_same_call(f"a reduction of {dtype}", ranks, run)
        if out is not None and result is not None:
            fill(out, result.div(len(ranks), rounding_mode="trunc") if integer_average else result)

    return through_a_copy


def sparse_sum(x: Tensor, op: Any, ranks: Sequence[int]) -> Action:
    """Gathers and adds sparse tensors, as DDP needs for sparse gradients."""
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"a sparse tensor takes SUM or AVG, not {op.op.name}")
    description = (
        f"all_reduce(sparse {x.dtype} of shape {tuple(x.shape)} with {x.sparse_dim()} sparse "
        f"dimensions, {op.op.name})"
    )
    torch_memory.mark_written(x)

    def add_up(run: Run) -> None:
        require_same_call(description, ranks, run)
        mine = x.detach().coalesce()
        places = concatenate(gather_parts(mine.indices().t(), run)).view(-1, mine.sparse_dim())
        values = concatenate(gather_parts(mine.values(), run)).view(-1, *mine.values().shape[1:])
        total = torch.sparse_coo_tensor(places.t(), values, x.shape, check_invariants=True)
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            x.copy_((total / len(ranks) if op.op == ReduceOp.AVG else total).coalesce())

    return add_up


def all_reduce(x: Tensor, op: Any, ranks: Sequence[int]) -> Action:
    if x.is_sparse:
        return sparse_sum(x, op, ranks)
    return flag_if_complex(reduction(_native.ALL_REDUCE, x, x, op, ranks), x)
