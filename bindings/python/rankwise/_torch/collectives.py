"""Each collective of torch's ProcessGroup as an action, and the tensors that it fills."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise import _native
from rankwise._arrays.views import Array
from rankwise._core.op import Op
from rankwise._torch import reductions, shapes, uneven
from rankwise._torch.consistency import flag_if_complex
from rankwise._torch.reductions import reduction
from rankwise._torch.tensors import (
    Action,
    Run,
    concatenate,
    fill,
    one_per_rank,
    only,
    sequence,
    source,
    target,
    view,
    writable_alias,
)

Tensors = Sequence[Tensor]
Planned = tuple[Action, Tensors]


class Collectives:
    """The methods have the names and arguments of ProcessGroup's."""

    def __init__(self, rank: int, global_ranks: Sequence[int]) -> None:
        self._rank = rank
        self._ranks = global_ranks
        self._size = len(global_ranks)

    def barrier(self, _: Any) -> Planned:
        return Op(_native.BARRIER), []

    def broadcast(self, tensors: Tensors, options: Any) -> Planned:
        root, x = options.rootRank, only(tensors)
        both = view(x) if root == self._rank else target(x)
        return flag_if_complex(Op(_native.BROADCAST, both, both, "", root), x), tensors

    def allreduce(self, tensors: Tensors, options: Any) -> Planned:
        return reductions.all_reduce(only(tensors), options.reduceOp, self._ranks), tensors

    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Planned:
        each = [reductions.all_reduce(x, options.reduceOp, self._ranks) for x in tensors]
        return sequence(each), tensors

    def reduce(self, tensors: Tensors, options: Any) -> Planned:
        x = only(tensors)
        return self._reduce(x, x, options.reduceOp, options.rootRank), tensors

    def _reduce(self, x: Tensor, out: Tensor, op: Any, root: int) -> Action:
        return reduction(
            _native.REDUCE, x, out if root == self._rank else None, op, self._ranks, root
        )

    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, _: Any) -> Planned:
        x = only(inputs)
        outputs = one_per_rank(only(lists), self._size, x)
        return self._all_gather(outputs, x), outputs

    def allgather_coalesced(self, lists: Sequence[Tensors], inputs: Tensors, _: Any) -> Planned:
        """There is a list for each rank, with a tensor for each input."""
        if any(len(each) != len(inputs) for each in lists):
            raise ValueError(
                f"each output list must have a tensor for each of {len(inputs)} inputs"
            )
        each = [
            self._all_gather(one_per_rank([row[i] for row in lists], self._size, x), x)
            for i, x in enumerate(inputs)
        ]
        return sequence(each), [output for row in lists for output in row]

    def _all_gather(self, outputs: Tensors, x: Tensor) -> Action:
        shapes.require_alike(x.shape, outputs[self._rank].shape)
        return flag_if_complex(uneven.all_gather(outputs, x), x)

    def all_gather_single(self, output: Tensor, x: Tensor, _: Any) -> Planned:
        return flag_if_complex(Op(_native.ALL_GATHER, source(x), target(output)), x), [output]

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, _: Any) -> Planned:
        pairs = zip(outputs, inputs, strict=True)
        return sequence([self.all_gather_single(*pair, None)[0] for pair in pairs]), outputs

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, options: Any) -> Planned:
        x, root = only(inputs), options.rootRank
        if root != self._rank:
            return self.gather_single(x, x, options)
        outputs = self._alike(only(lists), x)
        sent, targets = source(x), list(map(writable_alias, outputs))
        shape = shapes.common(each.shape for each in (x, *outputs))

        def through_a_copy(run: Run) -> None:
            stacked = targets[0].new_empty(self._size * targets[0].numel())
            if shape != shapes.FLAT:
                stacked = stacked.view(self._size, *shape)
            run(Op(_native.GATHER, sent, view(stacked), peer=root))
            parts = stacked.view(self._size, targets[0].numel())
            for output, part in zip(targets, parts, strict=True):
                fill(output, part)

        return through_a_copy, outputs

    def gather_single(self, output: Tensor, x: Tensor, options: Any) -> Planned:
        outputs = [output] * (options.rootRank == self._rank)
        received = target(output) if outputs else None
        return Op(_native.GATHER, source(x), received, peer=options.rootRank), outputs

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], options: Any) -> Planned:
        output, root = only(outputs), options.rootRank
        sent = source(_stacked(self._alike(only(lists), output))) if root == self._rank else None
        action = Op(_native.SCATTER, sent, target(output), peer=root)
        return flag_if_complex(action, output), outputs

    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], options: Any) -> Planned:
        output = only(outputs)
        inputs = one_per_rank(only(lists), self._size, output)
        shapes.require_alike(inputs[self._rank].shape, output.shape)
        if len({x.numel() for x in inputs}) == 1:
            return self.reduce_scatter_single(output, _stacked(inputs), options)
        each = [self._reduce(x, output, options.reduceOp, root) for root, x in enumerate(inputs)]
        return sequence(each), outputs

    def reduce_scatter_single(self, output: Tensor, x: Tensor, options: Any) -> Planned:
        return reduction(_native.REDUCE_SCATTER, x, output, options.reduceOp, self._ranks), [output]

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any
    ) -> Planned:
        pairs = zip(outputs, inputs, strict=True)
        return sequence([self.reduce_scatter_single(*pair, options)[0] for pair in pairs]), outputs

    def alltoall(self, outputs: Tensors, inputs: Tensors, _: Any) -> Planned:
        rows = shapes.rows_of_exchanged(tuple(x.shape for x in (*outputs, *inputs)))
        return flag_if_complex(self._all_to_all(outputs, inputs, rows), inputs[0]), outputs

    def _all_to_all(self, outputs: Tensors, inputs: Tensors, rows: Array) -> Action:
        for tensors in (outputs, inputs):
            one_per_rank(tensors, self._size, inputs[0] if inputs else torch.empty(0))
        shapes.require_alike(inputs[self._rank].shape, outputs[self._rank].shape)
        return uneven.all_to_all(outputs, inputs, rows)

    def all_to_all_single(
        self, output: Tensor, x: Tensor, output_rows: list[int], input_rows: list[int], _: Any
    ) -> Planned:
        # One rank may give splits where another gives none, so all make the uneven call.
        outputs = uneven.split_rows(output, output_rows, self._size)
        inputs = uneven.split_rows(x, input_rows, self._size)
        rows = shapes.rows_of_split(x.shape[1:], output.shape[1:])
        return flag_if_complex(self._all_to_all(outputs, inputs, rows), x), [output]

    def _alike(self, tensors: Tensors, like: Tensor) -> Tensors:
        for tensor in one_per_rank(tensors, self._size, like):
            if tensor.numel() != like.numel():
                raise ValueError(
                    f"a tensor of the list has {tensor.numel()} elements, and the other argument "
                    f"{like.numel()}"
                )
            shapes.require_alike(tensor.shape, like.shape)
        return tensors


def _stacked(tensors: Tensors) -> Tensor:
    """Stacks tensors of one size. The result is flat unless they have a shape in common."""
    shape = shapes.common(x.shape for x in tensors)
    flat = concatenate(tensors)
    return flat if shape == shapes.FLAT else flat.view(len(tensors), *shape)
