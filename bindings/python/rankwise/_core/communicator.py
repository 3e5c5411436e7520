"""The calls that move data. Group adds how a group begins and ends."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

from rankwise import _native
from rankwise._arrays import torch_memory
from rankwise._core import plans
from rankwise._core.arguments import listed
from rankwise._core.calls import GpuCall, is_on_gpu
from rankwise._core.work import Work

F = TypeVar("F", bound=Callable[..., Any])

Addressing = tuple[int, Any, Any]
"""The kind, the peer and the tag of a send or a receive."""


class P2POp(NamedTuple):
    """One send or receive of `batch_p2p`."""

    op: str | Callable[..., Any]
    """Either "send" or "recv"; or the function `isend` or `irecv`, or its name."""
    x: Any
    peer: int | None
    """For a receive, None means any rank."""
    tag: int = 0


def fast_path(function: F, world: dict[str, Any] | None = None) -> F:
    """A blocking call on plain NumPy arrays needs no plan, and skips the function's body."""
    kind = getattr(_native, function.__name__.upper())
    return cast(F, functools.update_wrapper(_native.fast_path(kind, function, world), function))


def collective(function: F, group_of: Callable[..., Any] = lambda group, *_, **__: group) -> F:
    """A call whose arguments do not fit the function's parameters is refused like any other."""

    @functools.wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                # With no group, or a bad one, there is nobody to tell.
                with contextlib.suppress(Exception):
                    group_of(*arguments, **named)._refuse(error)
            raise

    return cast(F, checked)


class Communicator:
    def _attach(self, handle: _native.Handle) -> None:
        self._handle = handle
        self._run = handle.runner()
        self._rank = handle.rank
        self._size = handle.size

    def _call(
        self,
        async_op: bool,
        make_plan: Callable[..., plans.Plan],
        *given: Any,
        message: Addressing | None = None,
    ) -> Any:
        """Makes the call that `make_plan(*given)` describes."""
        try:
            plan = make_plan(*given)
            on_gpu = GpuCall(plan, self._rank, async_op) if is_on_gpu(plan[0]) else None
        except BaseException as error:
            self._refuse(error, *[message] if message else [])
            raise
        if on_gpu is None:
            arguments, finish = plan
            if async_op:
                pending = self._handle.start(*arguments)
                torch_memory.lock_storages(arguments, pending)
                return Work(pending, finish)
            return finish(self._run(*arguments))
        if async_op:
            return on_gpu.work(self._handle.start(*on_gpu.arguments))
        return on_gpu.run(self._handle)

    def _refuse(self, error: BaseException, *messages: Addressing) -> None:
        """Tells the ranks that expect those messages, or else a collective, why none will come."""
        reason = f"{type(error).__name__}: {error}"
        self._handle.refuse(reason.encode(errors="backslashreplace"), list(messages))

    def _perform(self, plan: plans.Plan) -> Any:
        return self._call(False, lambda: plan)

    def _prepare(
        self, plan: plans.Plan
    ) -> tuple[tuple[Any, ...], Callable[[_native.PendingCall], Work]]:
        arguments, finish = plan
        if not is_on_gpu(arguments):
            torch_memory.lock_storages(arguments)
            return arguments, lambda pending: Work(pending, finish)
        call = GpuCall(plan, self._rank, True)
        return call.arguments, call.work

    def _even(self, kind: int, x: Any, out: Any, op: str, root: int, async_op: bool) -> Any:
        return self._call(async_op, plans.even, kind, x, out, op, root, self._rank, self._size)

    @fast_path
    @collective
    def barrier(self, *, async_op: bool = False) -> Any:
        """Waits until every rank has called it, and the GPUs have finished earlier collectives."""
        return self._call(async_op, plans.barrier)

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
        self._call(False, plans.send, x, dst, tag, message=(_native.SEND, dst, tag))

    @fast_path
    def recv(self, x: Any, src: int | None = None, tag: int = 0) -> int:
        """Fills `x` from `src`, or from any rank, and returns the sender.

        The message must have the dtype and the number of elements of `x`, and its shape unless one
        of them is flat.
        """
        sender: int = self._call(False, plans.recv, x, src, tag, message=(_native.RECV, src, tag))
        return sender

    def isend(self, x: Any, dst: int, tag: int = 0) -> Work:
        """Starts a send, which goes on while the caller computes."""
        work: Work = self._call(True, plans.send, x, dst, tag, message=(_native.SEND, dst, tag))
        return work

    def irecv(self, x: Any, src: int | None = None, tag: int = 0) -> Work:
        """Starts a receive, which goes on while the caller computes. `wait` returns the sender."""
        work: Work = self._call(True, plans.recv, x, src, tag, message=(_native.RECV, src, tag))
        return work

    def batch_p2p(self, ops: Iterable[P2POp | tuple[Any, ...]]) -> list[Work]:
        """Starts sends and receives together, and returns a Work for each.

        Each is a P2POp, or a tuple such as `("send", x, peer)` or `("recv", x, peer, tag)`. If one
        has a bad argument, none starts.
        """
        entries = [_read_entry(op) for op in listed(ops, "ops")]
        try:
            calls = [
                self._prepare((plans.send if kind == _native.SEND else plans.recv)(x, peer, tag))
                for x, (kind, peer, tag) in entries
            ]
        except BaseException as error:
            self._refuse(error, *(addressing for _, addressing in entries))
            raise
        started = self._handle.start_batch([arguments for arguments, _ in calls])
        return [make_work(each) for each, (_, make_work) in zip(started, calls, strict=True)]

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
        self._call(False, plans.send_object, obj, dst, tag, message=(_native.SEND_OBJECT, dst, tag))

    def recv_object(self, src: int | None = None, tag: int = 0) -> Any:
        """Returns the object that `src`, or any rank, sends."""
        return self._call(
            False, plans.recv_object, src, tag, message=(_native.RECV_OBJECT, src, tag)
        )


def _read_entry(entry: Any) -> tuple[Any, Addressing]:
    if not isinstance(entry, tuple | list) or len(entry) not in (3, 4):
        raise TypeError("batch_p2p takes P2POps, or tuples of (op, x, peer) or (op, x, peer, tag)")
    op, x, peer, tag = (*entry, 0)[:4]
    name = str(getattr(op, "__name__", op)).strip().lower()
    if name in ("send", "isend"):
        return x, (_native.SEND, peer, tag)
    if name in ("recv", "irecv"):
        return x, (_native.RECV, peer, tag)
    raise ValueError(f'batch_p2p: op is {op!r}; use "send" or "recv"')
