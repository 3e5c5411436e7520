"""The functions of rankwise.rpc, and the one Agent that they act on."""

import atexit
import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankwise import _native
from rankwise._core.arguments import Time, optional_seconds, positive
from rankwise._core.calls import refusing
from rankwise._core.group import Group, handle_of
from rankwise._core.world import DEFAULT, chosen
from rankwise._errors import Error
from rankwise._rpc import futures
from rankwise._rpc.agent import Agent, Handler

_agent: Agent | None = None
_handlers: dict[str, Handler] = {}


def init_rpc(
    name: str,
    *,
    group: Group | None = DEFAULT,
    timeout: Time | None = None,
    threads: int = _native.RPC_THREADS,
    max_message_bytes: int = _native.MAX_MESSAGE_BYTES,
) -> contextlib.AbstractContextManager[None]:
    """Collective. Starts serving calls as `name`. An empty or repeated name fails on every rank.

    `timeout` is for calls that give none, by default the group's. `threads` handlers run at once,
    and as many again for each level of nested calls. The least `max_message_bytes` of all workers
    limits each request and reply.

    As a context manager it calls join_rpc() at the end, or after an exception just stops.
    """
    global _agent
    ranks = chosen(group)
    with refusing(handle_of(ranks)):
        if _agent is not None:
            raise Error("RPC is running already; call join_rpc() first")
        limits = positive(threads, "threads"), positive(max_message_bytes, "max_message_bytes", 64)
        name, seconds = _name(name, "name"), optional_seconds(timeout)
    _agent = Agent(name, ranks, seconds, *limits)
    _agent.serve(_handlers)
    return _Serving()


class _Serving(contextlib.AbstractContextManager[None]):
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and _agent is not None:
            join_rpc()
        _stop()


def worker_names() -> list[str]:
    """The workers' names, by rank in the group."""
    return list(_running().names)


def register_handler(name: str, handler: Handler) -> None:
    """Adds a function from bytes to bytes that any worker, in C++ too, can call by that name.

    Do it before init_rpc, or an early call may not find it.
    """
    if not _name(name, "name") or not callable(handler):
        raise ValueError("a handler needs a name and a function")
    _handlers[name] = handler


def rpc_sync(
    to: str,
    fn: Callable[..., Any] | str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: Time | None = None,
) -> Any:
    """Runs `fn(*args, **kwargs)` on worker `to`, and returns its result or raises its exception.

    `fn` may also be the name of a registered handler. A call is never repeated, and one that has
    timed out may still run, with the arguments as they were.
    """
    call, decode = _running().start(*_checked(to, fn, args, kwargs, timeout))
    call.wait(None)
    return decode(call)


def rpc_async(
    to: str,
    fn: Callable[..., Any] | str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeout: Time | None = None,
) -> concurrent.futures.Future[Any]:
    """As rpc_sync, but returns a future once the arguments are sent, so they may then be changed.

    It waits while that worker has too many of this one's calls unanswered.
    """
    agent = _running()
    hold = agent.node.hold()  # sync_rpc must wait for the future's callbacks, which may make calls.
    try:
        return futures.Future(*agent.start(*_checked(to, fn, args, kwargs, timeout)), hold)
    except BaseException as error:
        hold.release()
        if isinstance(error, Error) and error.ranks:  # It is the callee's fault.
            return futures.failed(error)
        raise


def sync_rpc(timeout: Time | None = None) -> None:
    """Collective. Returns when every call in the job has finished, those of handlers included.

    If a worker is lost, it waits for the calls of the others, and then raises PeerLostError. By
    default it has no time limit, so that a server can wait in it.
    """
    _running().native.sync(optional_seconds(timeout))


def join_rpc(timeout: Time | None = None) -> None:
    """As sync_rpc, and then stops serving, also if that raises."""
    agent, limit = _running(), optional_seconds(timeout)
    try:
        agent.native.sync(limit)
    finally:
        if not agent.node.serves_here():
            _stop()


def _running() -> Agent:
    if (agent := _agent) is None:
        raise Error("RPC is not running; call init_rpc() first")
    return agent


def _name(value: str, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a name, not {value!r}")
    return value


def _checked(
    to: str, fn: Any, args: Any, kwargs: Any, timeout: Time | None
) -> tuple[str, Any, tuple[Any, ...], dict[str, Any], float | None]:
    if not callable(fn) and not isinstance(fn, str):
        raise TypeError(f"fn must be callable or a handler's name, not {type(fn).__name__}")
    # An array or a string would be taken apart, where (x,) was meant.
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), not {type(args).__name__}")
    return _name(to, "to"), fn, tuple(args), dict(kwargs or {}), optional_seconds(timeout)


@atexit.register
def _stop() -> None:
    global _agent
    agent, _agent = _agent, None
    if agent is not None:
        agent.native.close()


def _forget() -> None:
    global _agent
    _agent = None


os.register_at_fork(after_in_child=_forget)
