"""The default group, and the helpers around it.

The C++ library holds the default group. `_native.default_group()` returns it, or in a Session's
task the group of `_native.current.worker`.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from rankwise import _native
from rankwise._core.arguments import Time, integer, optional_seconds
from rankwise._core.group import Group, form, handle_of, process_scope
from rankwise._core.stores import Store
from rankwise._errors import Error

P = ParamSpec("P")
R = TypeVar("R")

in_elastic_call = contextvars.ContextVar("in_elastic_call", default=False)
"""Whether an elastic loop is running, which may replace the default group at any commit."""


class _DefaultGroup:
    def __repr__(self) -> str:
        return "<the default group>"

    def __reduce__(self) -> str:
        return "DEFAULT"


DEFAULT: Any = _DefaultGroup()
"""Stands for a `group` that is not given. None cannot, since split returns it for no group."""


def init_process_group(
    backend: str = "auto",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    store: Store | None = None,
    device: Any = None,
    timeout: Time | None = None,
    token: str | bytes | None = None,
    join: bool | None = None,
) -> Group:
    """Meets the other ranks, and makes and returns the default group.

    What is not given comes from RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT, RANKWISE_BACKEND,
    RANKWISE_TIMEOUT and RANKWISE_TOKEN, or from what torchrun, srun or an MPI launcher has set.
    With no launcher and none of the first four, the group has one rank.
    `store` is a place to meet instead of an address and a port. `timeout` limits the rendezvous
    and each later wait, by default to 600 seconds. `device` is the GPU for NCCL, such as "cuda:1",
    or "cuda" for that of the local rank. In a Session's task it returns the worker's group.

    With `join`, or RANKWISE_JOIN=1, it takes no rank or size, and returns once a running job has
    admitted this process with grow(). `master_addr` may then be any of that job's hosts.
    """
    if (worker := _native.current.worker) is not None:
        places = (rank, world_size, master_addr, master_port, store)
        if join or any(each is not None for each in places):
            raise Error(
                "in a Session's task the default group is the worker's; make another with rw.Group"
            )
        return worker.group
    options = (backend, rank, world_size, master_addr, master_port, store, device, timeout, token)
    form(True, *options, join)
    process_scope.left_out = False
    return _native.default_group()


def destroy_process_group() -> None:
    """Closes the default group and those split from it. Does nothing if there is none.

    It also does nothing in a Session's task, whose default group belongs to the Session.
    """
    if _native.current.worker is None:
        process_scope.left_out = False
        _native.destroy_process_group()


def shrink(timeout: Time | None = None, *, group: Group | None = DEFAULT) -> Group:
    """As Group.shrink. Without `group`, the result replaces the default group."""
    if not is_default(group):
        return chosen(group).shrink(timeout)
    if (worker := _native.current.worker) is not None:
        _native.set_worker_group(worker, worker.group.shrink(timeout))
        return worker.group
    _native.shrink(optional_seconds(timeout))
    return _native.default_group()


def grow(timeout: Time | None = None, *, group: Group | None = DEFAULT) -> Group:
    """As Group.grow. Without `group`, the result replaces the default group."""
    old = _native.default_group() if group is DEFAULT else chosen(group)
    new = old.grow() if timeout is None else old.grow(timeout)
    if new is old or not is_default(group):
        return new
    if (worker := _native.current.worker) is not None:
        _native.set_worker_group(worker, new)
    else:
        _native.set_default_group(handle_of(new))
    return _native.default_group()


def is_default(group: Group | None) -> bool:
    """Whether the argument asks for the default group. Raises if a None may come from split."""
    worker = _native.current.worker
    if group is None and (worker.group._scope if worker else process_scope).left_out:
        raise ValueError(
            "group is None, which is what split() or new_group() gave this rank for a group that "
            "it is not in. Skip the call where the group is None; for the default group, leave "
            "the argument out"
        )
    return group is None or group is DEFAULT


def chosen(group: Group | None = DEFAULT) -> Group:
    """Returns the group that a `group=` argument means."""
    if is_default(group):
        return _native.current.group or _native.default_group()  # The second raises.
    if not isinstance(group, Group):
        raise TypeError(f"group must be a rankwise.Group, not {type(group).__name__}")
    return group


def is_initialized() -> bool:
    """Whether there is a default group."""
    return _native.current.group is not None


def is_distributed() -> bool:
    """Whether there is a default group with more than one rank."""
    return is_initialized() and chosen().size > 1


def get_rank(group: Group | None = DEFAULT) -> int:
    """This process's rank. Without any group: what the launcher has set, or 0."""
    return _native.get_rank() if is_default(group) and not is_initialized() else chosen(group).rank


def get_world_size(group: Group | None = DEFAULT) -> int:
    """The number of ranks. Without any group: what the launcher has set, or 1."""
    return (
        _native.get_world_size()
        if is_default(group) and not is_initialized()
        else chosen(group).size
    )


def get_local_rank() -> int:
    """This process's number on its host: what the launcher has set, or the default group's."""
    worker = _native.current.worker
    return worker.local_id if worker else _native.get_local_rank()


def get_backend(group: Group | None = DEFAULT) -> str:
    """The backend that was chosen, such as "shm"."""
    return chosen(group).backend


def get_master_addr() -> str | None:
    """The host of the default group's store. Without that group: MASTER_ADDR, or None."""
    return _native.get_master_addr()


def get_master_port() -> int | None:
    """The port of the default group's store. Without that group: MASTER_PORT, or None."""
    return _native.get_master_port()


def get_free_ports(n: int) -> list[int]:
    """Distinct TCP ports that were free a moment ago, at most 512.

    Another process may take one first, so prefer a TCPStore on port 0 where you can.
    """
    return _native.get_free_ports(integer(n, "n"))


def find_free_port() -> int:
    """One port, as get_free_ports."""
    return get_free_ports(1)[0]


@contextlib.contextmanager
def _then_barrier() -> Iterator[None]:
    if not is_distributed():
        yield
        return
    group = chosen()
    try:
        yield
    except BaseException as error:
        group.abort(f"{type(error).__name__}: {error}")
        raise
    group.barrier()


def synchronized(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator: all ranks wait for each other after the call. A plain call when not distributed.

    If the function raises on a rank, the others get an AbortedError that names that rank.
    """
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise TypeError("@synchronized needs a plain function, whose body runs when it is called")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _then_barrier():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Runs the block on rank 0, and only then on the others.

    If it raises on rank 0, the others get an AbortedError instead of running it.
    """
    if is_distributed() and get_rank() != 0:
        chosen().barrier()
        yield
    else:
        with _then_barrier():
            yield
