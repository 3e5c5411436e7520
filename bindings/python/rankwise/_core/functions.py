"""The calls of Group as functions, on `group` or else on the default group."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rankwise._core import world
from rankwise._core.communicator import P2POp, collective, fast_path
from rankwise._core.group import Group
from rankwise._core.work import Work
from rankwise._core.world import DEFAULT, chosen

F = TypeVar("F", bound=Callable[..., Any])


def _documented(function: F) -> F:
    """Gives the function the docstring of the method that it calls."""
    function.__doc__ = getattr(Group, function.__name__).__doc__
    return function


def _collective(function: F) -> F:
    return collective(function, lambda *_, group=DEFAULT, **__: chosen(group))


def _with_fast_path(function: F) -> F:
    return fast_path(_documented(function), vars(world))


@_with_fast_path
@_collective
def barrier(*, group: Group | None = DEFAULT, async_op: bool = False) -> Any:
    return chosen(group).barrier(async_op=async_op)


@_with_fast_path
@_collective
def broadcast(
    x: Any, src: int = 0, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).broadcast(x, src, out=out, async_op=async_op)


@_with_fast_path
@_collective
def all_reduce(
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any:
    return chosen(group).all_reduce(x, op, out=out, async_op=async_op)


@_documented
@_collective
def reduce(
    x: Any,
    dst: int = 0,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any:
    return chosen(group).reduce(x, dst, op, out=out, async_op=async_op)


@_with_fast_path
@_collective
def all_gather(
    x: Any, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).all_gather(x, out=out, async_op=async_op)


@_documented
@_collective
def gather(
    x: Any, dst: int = 0, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).gather(x, dst, out=out, async_op=async_op)


@_documented
@_collective
def scatter(
    x: Any = None,
    src: int = 0,
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any:
    return chosen(group).scatter(x, src, out=out, async_op=async_op)


@_with_fast_path
@_collective
def reduce_scatter(
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any:
    return chosen(group).reduce_scatter(x, op, out=out, async_op=async_op)


@_with_fast_path
@_collective
def all_to_all(
    x: Any, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).all_to_all(x, out=out, async_op=async_op)


@_documented
@_collective
def all_gather_v(x: Any, *, group: Group | None = DEFAULT, async_op: bool = False) -> Any:
    return chosen(group).all_gather_v(x, async_op=async_op)


@_documented
@_collective
def all_to_all_v(
    parts: Iterable[Any], *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).all_to_all_v(parts, async_op=async_op)


@_with_fast_path
def send(x: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> None:
    chosen(group).send(x, dst, tag)


@_with_fast_path
def recv(x: Any, src: int | None = None, tag: int = 0, *, group: Group | None = DEFAULT) -> int:
    return chosen(group).recv(x, src, tag)


@_documented
def isend(x: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> Work:
    return chosen(group).isend(x, dst, tag)


@_documented
def irecv(x: Any, src: int | None = None, tag: int = 0, *, group: Group | None = DEFAULT) -> Work:
    return chosen(group).irecv(x, src, tag)


@_documented
def batch_p2p(
    ops: Iterable[P2POp | tuple[Any, ...]], *, group: Group | None = DEFAULT
) -> list[Work]:
    return chosen(group).batch_p2p(ops)


@_documented
@_collective
def broadcast_object(
    obj: Any = None, src: int = 0, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).broadcast_object(obj, src, async_op=async_op)


@_documented
@_collective
def all_gather_object(obj: Any, *, group: Group | None = DEFAULT, async_op: bool = False) -> Any:
    return chosen(group).all_gather_object(obj, async_op=async_op)


@_documented
@_collective
def gather_object(
    obj: Any, dst: int = 0, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any:
    return chosen(group).gather_object(obj, dst, async_op=async_op)


@_documented
@_collective
def scatter_object(
    objects: Iterable[Any] | None = None,
    src: int = 0,
    *,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any:
    return chosen(group).scatter_object(objects, src, async_op=async_op)


@_documented
def send_object(obj: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> None:
    chosen(group).send_object(obj, dst, tag)


@_documented
def recv_object(src: int | None = None, tag: int = 0, *, group: Group | None = DEFAULT) -> Any:
    return chosen(group).recv_object(src, tag)


@_documented
@_collective
def split(
    color: int | None, key: int | None = None, *, group: Group | None = DEFAULT
) -> Group | None:
    return chosen(group).split(color, key)


@_documented
@_collective
def new_group(ranks: Iterable[int], *, group: Group | None = DEFAULT) -> Group | None:
    return chosen(group).new_group(ranks)
