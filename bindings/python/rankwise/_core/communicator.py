"""The methods of Group that move data. group.py adds how a group begins and ends."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

from rankwise import _native
from rankwise._core import calls, plans
from rankwise._core.arguments import listed
from rankwise._core.op import Op
from rankwise._core.work import Work

F = TypeVar("F", bound=Callable[..., Any])

COLLECTIVES: list[str] = []
"""The names of the methods of Group that all ranks must call in the same order."""


class P2POp(NamedTuple):
    """One send or receive of `batch_p2p`."""

    op: str | Callable[..., Any]
    """Either "send" or "recv"; or the function `isend` or `irecv`, or its name."""
    x: Any
    peer: int | None
    """For a receive, None means any rank."""
    tag: int = 0


def fast_path(method: F) -> F:
    """Lets a blocking call on plain arrays or tensors skip the method's body, in fast_path.cpp."""
    kind, parameters = (
        getattr(_native, method.__name__.upper()),
        inspect.signature(method).parameters,
    )
    positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
    native = _native.fast_method(kind, method, list(parameters), positional)
    return cast(F, functools.update_wrapper(native, method))


def collective(method: F) -> F:
    """Refuses a call whose arguments do not fit the parameters, like any other bad call."""
    COLLECTIVES.append(method.__name__)

    @functools.wraps(method)
    def checked(*arguments: Any, **named: Any) -> Any:
        try:
            return method(*arguments, **named)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                with contextlib.suppress(Exception):  # Without a group there is nobody to tell.
                    calls.refuse(arguments[0]._handle, error)
            raise

    return cast(F, checked)


class Communicator(_native.GroupBase):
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

    def _message(self, kind: int, x: Any, peer: int | None, tag: int) -> Op:
        op = Op(kind, peer=peer, tag=tag)
        try:
            plans.add_payload(op, x)
        except BaseException as error:
            calls.refuse(self._handle, error, op)
            raise
        return op

    def _even(self, kind: int, x: Any, out: Any, op: str, root: int, async_op: bool) -> Any:
        return self._call(async_op, plans.even, kind, x, out, op, root, self._rank, self._size)

    @fast_path
    @collective
    def barrier(self, *, async_op: bool = False) -> Any:
        """Waits until every rank has called it, and the GPUs have finished earlier collectives."""
        return self._call(async_op, Op, _native.BARRIER)

    @fast_path
    @collective
    def broadcast(self, x: Any, src: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """Gives every rank the `x` of `src`, in place or in `out`, and returns it."""
        return self._even(_native.BROADCAST, x, out, "", src, async_op)

    @fast_path
    @collective
    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Combines the ranks' `x` element by element, in place or in `out`, and returns the result.

        `op` is "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor". Every rank gets the
        same bits.
        """
        return self._even(_native.ALL_REDUCE, x, out, op, 0, async_op)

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

    @collective
    def gather(self, x: Any, dst: int = 0, *, out: Any = None, async_op: bool = False) -> Any:
        """As all_gather, but only `dst` gets the result. The others get None."""
        return self._even(_native.GATHER, x, out, "", dst, async_op)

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

    @collective
    def all_gather_v(self, x: Any, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `x`, whose first dimensions may differ."""
        return self._call(async_op, plans.all_gather_v, x)

    @collective
    def all_to_all_v(self, parts: Iterable[Any], *, async_op: bool = False) -> Any:
        """Sends `parts[r]` to rank r, and returns a list of what each rank sent here.

        The parts' first dimensions may differ.
        """
        return self._call(async_op, plans.all_to_all_v, parts, self._size)

    @fast_path
    def send(self, x: Any, dst: int, tag: int = 0) -> None:
        """Sends `x`. Messages with the same sender, receiver and tag arrive in order.

        Up to 8 KiB it returns at once, until 32 MiB of such messages wait for their receives at one
        rank. A longer send waits for its receive.
        """
        calls.run(self._handle, self._message(_native.SEND, x, dst, tag))

    @fast_path
    def recv(self, x: Any, src: int | None = None, tag: int = 0) -> int:
        """Fills `x` from `src`, or from any rank, and returns the sender.

        The message must have the dtype and the number of elements of `x`, and its shape unless one
        of them is flat.
        """
        return int(calls.run(self._handle, self._message(_native.RECV, x, src, tag)))

    def isend(self, x: Any, dst: int, tag: int = 0) -> Work:
        """Starts a send, which goes on while the caller computes."""
        return calls.start(self._handle, self._message(_native.SEND, x, dst, tag))

    def irecv(self, x: Any, src: int | None = None, tag: int = 0) -> Work:
        """Starts a receive, which goes on while the caller computes. `wait` returns the sender."""
        return calls.start(self._handle, self._message(_native.RECV, x, src, tag))

    def batch_p2p(self, ops: Iterable[P2POp | tuple[Any, ...]]) -> list[Work]:
        """Starts sends and receives together, and returns a Work for each.

        Each is a P2POp, or a tuple such as `("send", x, peer)` or `("recv", x, peer, tag)`. If one
        has a bad argument, none starts.
        """
        entries = [_read_entry(op) for op in listed(ops, "ops")]
        batch = [op for op, _ in entries]
        with calls.refusing(self._handle, *batch):
            for op, x in entries:
                plans.add_payload(op, x)
        return calls.start_batch(self._handle, batch)

    @collective
    def broadcast_object(self, obj: Any = None, src: int = 0, *, async_op: bool = False) -> Any:
        """Returns the `obj` of `src` on every rank. Objects travel pickled."""
        return self._call(async_op, plans.broadcast_object, obj, src, self._rank)

    @collective
    def all_gather_object(self, obj: Any, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `obj`."""
        return self._call(async_op, plans.all_gather_object, obj)

    @collective
    def gather_object(self, obj: Any, dst: int = 0, *, async_op: bool = False) -> Any:
        """Returns a list of the ranks' `obj` on `dst`, and None elsewhere."""
        return self._call(async_op, plans.gather_object, obj, dst)

    @collective
    def scatter_object(
        self, objects: Iterable[Any] | None = None, src: int = 0, *, async_op: bool = False
    ) -> Any:
        """Returns this rank's entry of the `objects` of `src`. The other ranks may pass None."""
        return self._call(async_op, plans.scatter_object, objects, src, self._rank)

    def send_object(self, obj: Any, dst: int, tag: int = 0) -> None:
        """Sends `obj` to a recv_object."""
        calls.run(self._handle, self._message(_native.SEND_OBJECT, obj, dst, tag))

    def recv_object(self, src: int | None = None, tag: int = 0) -> Any:
        """Returns the object that `src`, or any rank, sends."""
        return calls.run(self._handle, self._message(_native.RECV_OBJECT, None, src, tag))


def _read_entry(entry: Any) -> tuple[Op, Any]:
    if not isinstance(entry, tuple | list) or len(entry) not in (3, 4):
        raise TypeError("batch_p2p takes P2POps, or tuples of (op, x, peer) or (op, x, peer, tag)")
    op, x, peer, tag = (*entry, 0)[:4]
    name = str(getattr(op, "__name__", op)).strip().lower()
    if name in ("send", "isend"):
        return Op(_native.SEND, peer=peer, tag=tag), x
    if name in ("recv", "irecv"):
        return Op(_native.RECV, peer=peer, tag=tag), x
    raise ValueError(f'batch_p2p: op is {op!r}; use "send" or "recv"')
