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
