"""The collectives of Group. messages.py has its other calls, and group.py its beginning and end."""

from collections.abc import Callable, Iterable
from typing import Any

from rankwise import _native
from rankwise._core import calls, plans, trees
from rankwise._core.methods import collective, fast_path, native_method
from rankwise._core.op import Op


class Collectives(_native.GroupBase):
    _rank: int
    _size: int

    def _call(self, async_op: bool, plan: Callable[..., Op], *given: Any) -> Any:
        """Makes the collective that `plan(*given)` describes."""
        try:
            op = plan(*given)
        except BaseException as error:
            calls.refuse(self._handle, error)
            raise
        return calls.start(self._handle, op) if async_op else calls.run(self._handle, op)

    def _even(self, kind: int, x: Any, out: Any, op: str, root: int, async_op: bool) -> Any:
        return self._call(async_op, plans.even, kind, x, out, op, root, self._rank, self._size)

    def _tree(self, kind: int, x: Any, out: Any, op: str, root: int, async_op: bool) -> Any:
        call = trees.TreeCall(self._handle, kind, op, root, self._rank, self._size, async_op)
        return self._call(async_op, call.plan, x, out)

    @fast_path
    @collective
    def barrier(self, *, async_op: bool = False) -> Any:
        """Waits until every rank has called it, and the GPUs have finished earlier collectives."""
        return self._call(async_op, Op, _native.BARRIER)

    @fast_path
    @collective
    def broadcast(self, x: Any, src: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """Gives every rank the `x` of `src`, in place or in `out`, and returns it.

        `x` may be a tree, as in all_reduce. Every rank then gives one of the same structure.
        """
        if isinstance(x, trees.CONTAINERS):
            return self._tree(_native.BROADCAST, x, out, "", src, async_op)
        return self._even(_native.BROADCAST, x, out, "", src, async_op)

    @fast_path
    @collective
    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Combines the ranks' `x` element by element, in place or in `out`, and returns the result.

        `op` is "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor". Every rank gets the
        same bits. `x` may be a tree: nested dicts, lists and tuples of arrays and numbers.
        """
        if isinstance(x, trees.CONTAINERS):
            return self._tree(_native.ALL_REDUCE, x, out, op, 0, async_op)
        return self._even(_native.ALL_REDUCE, x, out, op, 0, async_op)

    @native_method
    @collective
    def reduce(
        self, x: Any, dst: int = 0, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """As all_reduce, but only `dst` gets the result. The others keep `x`, and get None."""
        return self._even(_native.REDUCE, x, out, op, dst, async_op)

    @fast_path
    @collective
    def all_gather(self, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """Returns the ranks' `x` stacked in rank order, with shape `(size, *x.shape)`."""
        return self._even(_native.ALL_GATHER, x, out, "", 0, async_op)

    @native_method
    @collective
    def gather(self, x: Any, dst: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """As all_gather, but only `dst` gets the result. The others get None."""
        return self._even(_native.GATHER, x, out, "", dst, async_op)

    @native_method
    @collective
    def scatter(
        self, x: Any = None, src: int = 0, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Returns this rank's part of the `x` of `src`. The other ranks may pass None.

        On a GPU they need `x` or `out`. If `x` has one row for each rank, rank r gets `x[r]`. If it
        has a multiple of that, rank r gets the r-th block of rows.
        """
        return self._call(async_op, plans.scatter, x, out, src, self._rank, self._size)

    @fast_path
    @collective
    def reduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Combines the ranks' `x`, and returns this rank's part, divided as in scatter."""
        return self._even(_native.REDUCE_SCATTER, x, out, op, 0, async_op)

    @fast_path
    @collective
    def all_to_all(self, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """Sends part r of `x` to rank r, and returns the parts that arrive, shaped like `x`."""
        return self._even(_native.ALL_TO_ALL, x, out, "", 0, async_op)

    @native_method
    @collective
    def scan(
        self,
        x: Any,
        op: str = "sum",
        exclusive: bool = False,
        *,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives rank r the reduction of the `x` of ranks 0 to r, in place or in `out`.

        With `exclusive` that is of ranks 0 to r - 1, and rank 0 gets the operator's identity, such
        as 0 for a sum.
        """
        kind = _native.EXCLUSIVE_SCAN if exclusive else _native.SCAN
        return self._even(kind, x, out, op, 0, async_op)

    @native_method
    @collective
    def gather_v(self, x: Any, dst: int = 0, *, async_op: bool = False) -> Any:
        """As all_gather_v, but only `dst` gets the list. The others get None."""
        return self._call(async_op, plans.gather_v, x, dst)

    @native_method
    @collective
    def scatter_v(
        self, parts: Iterable[Any] | None = None, src: int = 0, *, async_op: bool = False
    ) -> Any:
        """Returns this rank's entry of the `parts` of `src`. The other ranks may pass None.

        The parts' first dimensions may differ.
        """
        return self._call(async_op, plans.scatter_v, parts, src, self._rank, self._size)

    @native_method
    @collective
    def all_gather_v(self, x: Any, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `x`, whose first dimensions may differ."""
        return self._call(async_op, plans.all_gather_v, x)

    @native_method
    @collective
    def all_to_all_v(self, parts: Iterable[Any], *, async_op: bool = False) -> Any:
        """Sends `parts[r]` to rank r, and returns a list of what each rank sent here.

        The parts' first dimensions may differ.
        """
        return self._call(async_op, plans.all_to_all_v, parts, self._size)

    @native_method
    @collective
    def broadcast_object(self, obj: Any = None, src: int = 0, *, async_op: bool = False) -> Any:
        """Returns the `obj` of `src` on every rank. Objects travel pickled."""
        return self._call(async_op, plans.broadcast_object, obj, src, self._rank)

    @native_method
    @collective
    def all_gather_object(self, obj: Any, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `obj`."""
        return self._call(async_op, plans.all_gather_object, obj)

    @native_method
    @collective
    def gather_object(self, obj: Any, dst: int = 0, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `obj` on `dst`, and None elsewhere."""
        return self._call(async_op, plans.gather_object, obj, dst)

    @native_method
    @collective
    def scatter_object(
        self, objects: Iterable[Any] | None = None, src: int = 0, *, async_op: bool = False
    ) -> Any:
        """Returns this rank's entry of the `objects` of `src`. The other ranks may pass None."""
        return self._call(async_op, plans.scatter_object, objects, src, self._rank)
