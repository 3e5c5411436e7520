"""The calls of Group as functions, on `group` or else on the default group."""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from rankwise import _native
from rankwise._core.group import Group
from rankwise._core.messages import Message, P2POp
from rankwise._core.op import ANY_SOURCE, Source
from rankwise._core.work import Work
from rankwise._core.world import DEFAULT, chosen

F = TypeVar("F", bound=Callable[..., Any])


def _calls_method(declaration: F) -> F:
    """Makes a native function that picks the group and calls its method of the same name.

    The declaration gives the signature, and the method the docstring. See native/fast_path.cpp.
    """
    name = declaration.__name__
    declaration.__doc__ = getattr(Group, name).__doc__
    native = _native.group_function(name, chosen)
    native._is_method = False
    return cast(F, functools.update_wrapper(native, declaration))


@_calls_method
def barrier(*, group: Group | None = DEFAULT, async_op: bool = False) -> Any: ...
@_calls_method
def broadcast(
    x: Any, src: int = 0, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def all_reduce(
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def reduce(
    x: Any,
    dst: int = 0,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def all_gather(
    x: Any, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def gather(
    x: Any, dst: int = 0, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def scatter(
    x: Any = None,
    src: int = 0,
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def reduce_scatter(
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def all_to_all(
    x: Any, *, out: Any = None, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def all_gather_v(x: Any, *, group: Group | None = DEFAULT, async_op: bool = False) -> Any: ...
@_calls_method
def all_to_all_v(
    parts: Iterable[Any], *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def gather_v(
    x: Any, dst: int = 0, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def scatter_v(
    parts: Iterable[Any] | None = None,
    src: int = 0,
    *,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def scan(
    x: Any,
    op: str = "sum",
    exclusive: bool = False,
    *,
    out: Any = None,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def send(x: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> None: ...
@_calls_method
def recv(
    x: Any, src: Source = ANY_SOURCE, tag: int = 0, *, group: Group | None = DEFAULT
) -> int: ...
@_calls_method
def recv_v(
    dtype: Any, src: Source = ANY_SOURCE, tag: int = 0, *, group: Group | None = DEFAULT
) -> Any: ...
@_calls_method
def sendrecv(
    x: Any,
    dst: int | None,
    out: Any,
    src: Source | None,
    tag: int = 0,
    *,
    group: Group | None = DEFAULT,
) -> int | None: ...
@_calls_method
def probe(
    src: Source = ANY_SOURCE, tag: int = 0, *, wait: bool = True, group: Group | None = DEFAULT
) -> Message | None: ...
@_calls_method
def isend(x: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> Work: ...
@_calls_method
def irecv(
    x: Any, src: Source = ANY_SOURCE, tag: int = 0, *, group: Group | None = DEFAULT
) -> Work: ...
@_calls_method
def batch_p2p(
    ops: Iterable[P2POp | tuple[Any, ...]], *, group: Group | None = DEFAULT
) -> list[Work]: ...
@_calls_method
def broadcast_object(
    obj: Any = None, src: int = 0, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def all_gather_object(
    obj: Any, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def gather_object(
    obj: Any, dst: int = 0, *, group: Group | None = DEFAULT, async_op: bool = False
) -> Any: ...
@_calls_method
def scatter_object(
    objects: Iterable[Any] | None = None,
    src: int = 0,
    *,
    group: Group | None = DEFAULT,
    async_op: bool = False,
) -> Any: ...
@_calls_method
def send_object(obj: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> None: ...
@_calls_method
def recv_object(
    src: Source = ANY_SOURCE, tag: int = 0, *, group: Group | None = DEFAULT
) -> Any: ...
@_calls_method
def isend_object(obj: Any, dst: int, tag: int = 0, *, group: Group | None = DEFAULT) -> Work: ...
@_calls_method
def irecv_object(
    src: Source = ANY_SOURCE, tag: int = 0, *, group: Group | None = DEFAULT
) -> Work: ...
@_calls_method
def empty(
    shape: int | Iterable[int], dtype: Any = float, *, group: Group | None = DEFAULT
) -> Any: ...
@_calls_method
def split(
    color: int | None, key: int | None = None, *, group: Group | None = DEFAULT
) -> Group | None: ...
@_calls_method
def new_group(ranks: Iterable[int], *, group: Group | None = DEFAULT) -> Group | None: ...
@_calls_method
def split_by_host(*, group: Group | None = DEFAULT) -> Group: ...
