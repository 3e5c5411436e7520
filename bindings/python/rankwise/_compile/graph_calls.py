"""The methods of Group as torch.compile traces them, with the same parameters and results.

Each returns NotImplemented for arguments that a graph cannot hold.
"""

from collections.abc import Callable
from typing import Any

import torch

from rankwise._compile.operator import call
from rankwise._compile.structure import flatten
from rankwise._core.group import Group
from rankwise._core.op import ANY_SOURCE
from rankwise._core.plans import share_of


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, torch.Tensor) for value in values)


def _write(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        target.copy_(result)
    return target


def _collective(
    group: Group,
    name: str,
    x: Any,
    out: Any,
    shape_of: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple,
    op: str = "",
    root: int = 0,
) -> Any:
    if not _are_tensors(x, x if out is None else out):
        return NotImplemented
    tensors = [x.detach()] if out is None else [x.detach(), out.detach()]
    shape = shape_of(tuple(x.shape)) if out is None else out.shape
    [result] = call(group._key, name, tensors, shape, op, [root, 0, 0], "")
    if name in ("reduce", "gather") and root != group.rank:
        return None
    if name == "broadcast" and root == group.rank and out is x:
        return x
    return result if out is None else _write(out, result)


def _in_place(group: Group, name: str, x: Any, out: Any, op: str, root: int) -> Any:
    if not isinstance(x, dict | list | tuple) or out is not None:
        return _collective(group, name, x, x if out is None else out, tuple, op, root)
    tensors: list[torch.Tensor] = []
    structure = flatten(x, tensors)
    if structure is None:
        return NotImplemented
    leaves = [each.detach() for each in tensors]
    results = call(group._key, name, leaves, None, op, [root], structure)
    if name != "broadcast" or root != group.rank:
        for target, result in zip(tensors, results, strict=True):
            _write(target, result)
    return x


def barrier(group: Group) -> None:
    call(group._key, "barrier", [], None, "", [], "")


def broadcast(group: Group, x: Any, src: int = 0, *, out: Any = None) -> Any:
    return _in_place(group, "broadcast", x, out, "", src)


def all_reduce(group: Group, x: Any, op: str = "sum", *, out: Any = None) -> Any:
    return _in_place(group, "all_reduce", x, out, op, 0)


def reduce(group: Group, x: Any, dst: int = 0, op: str = "sum", *, out: Any = None) -> Any:
    return _collective(group, "reduce", x, x if out is None else out, tuple, op, dst)


def scan(group: Group, x: Any, op: str = "sum", exclusive: bool = False, *, out: Any = None) -> Any:
    name = "exclusive_scan" if exclusive else "scan"
    return _collective(group, name, x, x if out is None else out, tuple, op)


def all_gather(group: Group, x: Any, *, out: Any = None) -> Any:
    return _collective(group, "all_gather", x, out, lambda shape: (group.size, *shape))


def gather(group: Group, x: Any, dst: int = 0, *, out: Any = None) -> Any:
    return _collective(group, "gather", x, out, lambda shape: (group.size, *shape), root=dst)


def scatter(group: Group, x: Any = None, src: int = 0, *, out: Any = None) -> Any:
    given = out if x is None and src != group.rank else x
    return _collective(
        group, "scatter", given, out, lambda shape: share_of(shape, group.size, "scatter"), root=src
    )


def reduce_scatter(group: Group, x: Any, op: str = "sum", *, out: Any = None) -> Any:
    name = "reduce_scatter"
    return _collective(group, name, x, out, lambda shape: share_of(shape, group.size, name), op)


def all_to_all(group: Group, x: Any, *, out: Any = None) -> Any:
    return _collective(group, "all_to_all", x, out)


def sendrecv(group: Group, x: Any, dst: Any, out: Any, src: Any, tag: int = 0) -> Any:
    sides = [(value, peer) for value, peer in ((x, dst), (out, src)) if peer is not None]
    for value, peer in sides:
        if peer is ANY_SOURCE or peer < 0 or not _are_tensors(value):
            return NotImplemented
    if not sides:
        return None
    numbers = [-1 if dst is None else dst, -1 if src is None else src, tag]
    shape = [0] if src is None else out.shape
    [result] = call(group._key, "sendrecv", [v.detach() for v, _ in sides], shape, "", numbers, "")
    if src is not None:
        _write(out, result)
    return src


def send(group: Group, x: Any, dst: int, tag: int = 0) -> Any:
    return NotImplemented if dst is None else sendrecv(group, x, dst, None, None, tag)


def recv(group: Group, x: Any, src: Any = ANY_SOURCE, tag: int = 0) -> Any:
    return NotImplemented if src is None else sendrecv(group, None, None, x, src, tag)


IN_GRAPH: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        barrier,
        broadcast,
        all_reduce,
        reduce,
        scan,
        all_gather,
        gather,
        scatter,
        reduce_scatter,
        all_to_all,
        sendrecv,
        send,
        recv,
    )
}
