"""The state of an elastic loop, and the decorator that runs one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from rankwise._core.world import in_elastic_call
from rankwise._elastic.loop import Loop
from rankwise._errors import Error

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="State")


class State:
    """The values that a job needs to go on, as attributes. They are the same on every rank.

    A value may be an array, an object with `state_dict` and `load_state_dict`, or anything that
    can be pickled, with the first two kinds anywhere inside it.

    How a value is restored depends on its kind:

    - A NumPy or CuPy array, or a torch tensor, is restored in place, into the array that the state
      held at the commit. A rank that receives the state uses its own array, if that has the same
      shape and dtype.
    - A JAX array, or one that is read-only, comes back as a new array.
    - An object with `state_dict` is restored by its `load_state_dict`. Every process must have put
      its own in the state before the call.
    - A list, dict, set, deque, dataclass, or a random generator of Python, NumPy or torch is
      restored in place if it is an attribute of the state, and as a copy if it lies deeper.
    - Anything else that can be pickled comes back as a copy.

    A rank keeps one copy of the state, on the devices where its arrays are. A commit copies the
    arrays into that memory, pickles the rest, and makes two tiny collectives. A newcomer receives
    the arrays straight into its copy.

    Global random generators are not saved.
    """

    __module__ = "rankwise.elastic"
    __slots__ = ("__dict__", "__weakref__", "_loop")

    _loop: Loop | None

    def __init__(self, /, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("commit", "_loop"):
            raise AttributeError(f'"{name}" is a name of State itself; choose another')
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "_loop":
            return None
        raise AttributeError(f'the state has no value "{name}"')

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        return f"<rankwise.elastic.State of {', '.join(vars(self)) or 'nothing'}>"

    def commit(self) -> None:
        """Collective. Saves the values as the point to go back to, and lets newcomers in.

        If the members change, it does not return, and the elastic function is entered again.
        Outside such a function it does nothing, since entering one is a commit.
        """
        if self._loop is not None:
            self._loop.commit()


def run(function: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """A decorator: the function goes on when ranks are lost or join. It takes a State first.

    All ranks begin with the values of rank 0. After each change of members the state goes back to
    the last commit, and the function is entered again with the same arguments. The call returns
    the function's result once it has returned on every rank.

    - When a rank is lost, even inside `commit()` or a recovery, the default group shrinks, the
      state goes back to the last commit that all survivors have, and the function is entered again.
      A commit that has returned on any rank is never undone. Rank 0 logs a warning.
    - When a newcomer is waiting, the default group grows at the next commit, the newcomer receives
      the state from a member, and the function is entered again.
    - A rank that gets SIGTERM raises `SystemExit(143)` from its next commit, or once the function
      has returned. The others enter the function again from that commit, so no step is lost or
      repeated.
    - When the function returns, the call waits until it has returned on every rank, and then
      returns this rank's result. After a loss before that, the function is entered again from the
      last commit.
    - The call passes on the function's exceptions. If the rank then exits, the others go on as
      after any loss.
    - The call also raises `MismatchError`, `TimeoutError` and `AbortedError`, since a new group
      would not cure them, and any failure that comes back three times with no rank lost.
    - If only newcomers without the state are left, they raise an error. They never begin again from
      their own values.
    - A rank that is cut off from the majority gets a `PeerLostError`.

    A loss is recognised inside other exceptions too: as their cause, or as the text of a
    `RuntimeError` from torch.

    SIGTERM is handled only during the call, only on the main thread, and only if the program has no
    handler of its own.

    In a Session's task the loop uses the workers' group. It admits nobody and leaves SIGTERM alone,
    and the Session still reports a task as failed if one of its workers has died, although the
    survivors finish it.
    """
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if not callable(function) or any(test(function) for test in lazy):
        raise TypeError("@run needs a plain function, whose body runs when it is called")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def call(state: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _run(name, state, lambda: function(state, *args, **kwargs))

    return call


def _run(name: str, state: State, enter: Callable[[], R]) -> R:
    """It stands apart from the decorator's function, which a Session pickles with its globals."""
    if not isinstance(state, State):
        raise TypeError(
            f"the first argument of {name}() must be a rankwise.elastic.State, not "
            f"{type(state).__name__}"
        )
    if in_elastic_call.get():
        raise Error(f"{name}() was called inside an elastic function; only one can run at once")
    loop = Loop(name, vars(state))
    token = in_elastic_call.set(True)
    object.__setattr__(state, "_loop", loop)
    try:
        result: R = loop.run(enter)
    finally:
        in_elastic_call.reset(token)
        object.__setattr__(state, "_loop", None)
    return result
