"""Plans a call on a tree. native/tree.cpp walks the tree, and asks here about unusual leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rankwise import _native
from rankwise._arrays import views
from rankwise._arrays.gpu_arrays import GpuView
from rankwise._arrays.torch_memory import lock_storages
from rankwise._core import calls, plans
from rankwise._core.op import Op

CONTAINERS = (dict, list, tuple)


class Leaf(NamedTuple):
    input: Any
    """None for a leaf that only counts in the comparison of the trees."""
    output: Any
    finish: Callable[[], Any] | None = None
    """Returns the leaf's new value. All ranks run these in the same order."""
    label: str | None = None
    """What errors call the leaf, if not by the dtype and the shape of `input`."""


class TreeCall:
    """`kind` is that of the same call on one array."""

    __slots__ = ("_assignments", "_async", "_handle", "_kind", "_op", "_rank", "_root", "_size")

    def __init__(
        self,
        handle: _native.Handle,
        kind: int,
        op: str,
        root: int,
        rank: int,
        size: int,
        async_op: bool,
    ) -> None:
        self._handle, self._kind, self._op, self._root = handle, kind, op, root
        self._rank, self._size, self._async = rank, size, async_op
        self._assignments: list[tuple[GpuView, GpuView]] = []

    def plan(self, tree: Any, out: Any) -> Op:
        if out is not None:
            raise TypeError(
                "a call on a tree takes no `out`; copy the arrays that you want to keep"
            )
        reduces = self._kind == _native.ALL_REDUCE
        kind = _native.ALL_REDUCE_TREE if reduces else _native.BROADCAST_TREE
        return Op(kind, tree, None, self._op, self._root, self._finish, inbox=self._plan_leaf)

    def _plan_leaf(self, x: Any) -> Leaf:
        if isinstance(x, int) and (exact := plans.EXACT.get(self._op.strip().lower())):
            return self._plan_integer(x, exact)
        op = plans.even(self._kind, x, None, self._op, self._root, self._rank, self._size)
        if type(op.input) is GpuView:
            return self._plan_on_gpu(op)
        if self._async:
            lock_storages((op.input,))
        return Leaf(op.input, op.output, None if op.output is op.input else lambda: op.finish(None))

    def _plan_integer(self, x: int, exact: Callable[[list[int]], int]) -> Leaf:
        """Each rank has its own element and leaves the others neutral, so all get every term."""
        terms = np.full(self._size, exact([]), np.int64)
        terms[self._rank] = np.asarray(views.view(x)[0])
        return Leaf(terms, terms, lambda: exact(terms.tolist()), "an int")

    def _plan_on_gpu(self, op: Op) -> Leaf:
        """An array on a GPU gets a call of its own, once the trees have been compared."""
        if self._async:
            raise ValueError("an async call cannot take a tree of GPU arrays; make it blocking")
        source: GpuView = op.input
        if op.output is source and (self._kind == _native.ALL_REDUCE or self._root != self._rank):
            source.require_writable()
        if op.output is source and self._kind == _native.ALL_REDUCE:
            # The array may stand at another path too, so it is written only after the last call.
            op.output = source.new(source.shape)
            self._assignments.append((source, op.output))
        lengths = [length for length in source.shape if length != 1] or [1]
        label = f"{_native.dtype_name(source.dtype)}{lengths} on the GPU"
        return Leaf(None, None, lambda: calls.run(self._handle, op), label)

    def _finish(self, tree: Any) -> Any:
        for target, result in self._assignments:
            target.library.assign(target.array, result.array)
        return tree
