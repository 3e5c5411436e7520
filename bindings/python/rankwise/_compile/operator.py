"""The one operator that stands for every call in a graph.

It returns new tensors, since an operator that keeps its order cannot write to its arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch

from rankwise._compile.structure import unflatten
from rankwise._core.group import BY_KEY, Group


def _run(
    group: Group, name: str, x: torch.Tensor, out: torch.Tensor, op: str, numbers: list[int]
) -> None:
    peer, source, tag = numbers
    if name == "sendrecv":
        group.sendrecv(x, None if peer < 0 else peer, out, None if source < 0 else source, tag)
    elif name in ("scan", "exclusive_scan"):
        group.scan(x, op, name != "scan", out=out)
    else:
        options: dict[str, Any] = {"op": op} if "reduce" in name else {}
        if name in ("broadcast", "scatter", "reduce", "gather"):
            options["src" if name in ("broadcast", "scatter") else "dst"] = peer
        getattr(group, name)(x, out=out, **options)


def _new_outputs(tensors: list[torch.Tensor], shape: Sequence[int] | None) -> list[torch.Tensor]:
    if shape is None:
        return [each.clone(memory_format=torch.contiguous_format) for each in tensors]
    return [tensors[-1].new_empty(shape)]


@torch.library.custom_op("rankwise::call", mutates_args=())  # type: ignore[untyped-decorator]
def call(
    key: str,
    name: str,
    tensors: list[torch.Tensor],
    shape: Sequence[int] | None,
    op: str,
    numbers: list[int],
    structure: str,
) -> list[torch.Tensor]:
    """`numbers` are the peer, the source of a sendrecv, and the tag.

    The result has the dtype of the last tensor, and `shape`. Without a shape, the tensors are the
    leaves of a tree, which `structure` describes.
    """
    group = BY_KEY[key]
    results = _new_outputs(tensors, shape)
    if name == "barrier":
        group.barrier()
    elif shape is None:
        tree = unflatten(structure, results)
        group.all_reduce(tree, op) if name == "all_reduce" else group.broadcast(tree, numbers[0])
    else:
        _run(group, name, tensors[0], results[0], op, numbers)
    return results


@call.register_fake  # type: ignore[untyped-decorator]
def _describe_results(
    key: str, name: str, tensors: list[torch.Tensor], shape: Sequence[int] | None, *_: object
) -> list[torch.Tensor]:
    return _new_outputs(tensors, shape)


# The compiler then neither drops the calls nor changes their order.
call.register_effect(torch.library.EffectType.ORDERED)
