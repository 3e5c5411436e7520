"""Calls whose tensors may differ in size from rank to rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise import _native
from rankwise._arrays.views import Array
from rankwise._core import plans
from rankwise._core.op import Op
from rankwise._torch import shapes
from rankwise._torch.tensors import Action, Run, alias, fill, source, target, view, writable_alias


def gather_parts(x: Tensor, run: Run) -> list[Tensor]:
    """Returns every rank's elements."""
    parts: list[Tensor] = run(plans.all_gather_v(x.reshape(-1)))
    return parts


def all_gather(outputs: Sequence[Tensor], x: Tensor) -> Action:
    if x.is_cpu or any(output.numel() != x.numel() for output in outputs):
        sent, targets = source(x), list(map(target, outputs))
        rows = shapes.rows_of_gathered(sent.shape, tuple(each.shape for each in targets))
        return Op(_native.ALL_GATHER_V, sent, rows, inbox=targets)
    x, outputs = alias(x), list(map(writable_alias, outputs))

    def through_a_copy(run: Run) -> None:
        """NCCL's own all-gather is much faster than a message from each rank to each."""
        stacked = x.new_empty(len(outputs), *x.shape)
        run(Op(_native.ALL_GATHER, source(x), view(stacked)))
        for output, part in zip(outputs, stacked.unbind(), strict=True):
            fill(output, part)

    return through_a_copy


def all_to_all(outputs: Sequence[Tensor], inputs: Sequence[Tensor], rows: Array) -> Action:
    """`rows` comes from the module `shapes`."""
    sent, targets = list(map(source, inputs)), list(map(target, outputs))
    return Op(_native.ALL_TO_ALL_V, None, rows, parts=sent, inbox=targets)


def split_rows(x: Tensor, rows: Sequence[int], size: int) -> Sequence[Tensor]:
    """Splits along the first dimension, into equal parts if `rows` is empty."""
    rows = list(rows) or [len(x) // size] * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != len(x):
        raise ValueError(f"the splits {rows} do not divide {len(x)} rows among {size} ranks")
    # Each part is checked later, but split() itself needs a plain tensor that has its memory.
    usual = type(x) is Tensor and x.layout == torch.strided and x.untyped_storage().nbytes() > 0
    return list((x.detach() if usual else alias(x)).split(rows))
