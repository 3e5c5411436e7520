"""Decorators for the methods of Group. Each becomes a callable of native/fast_path.cpp."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rankwise import _native
from rankwise._core import calls

F = TypeVar("F", bound=Callable[..., Any])

COLLECTIVES: list[str] = []
"""The names of the methods of Group that all ranks must call in the same order."""

METHODS: list[Any] = []
"""All the native callables that stand for methods."""


def standing_for(body: F, native: Any) -> F:
    """Gives a native callable the name, the signature and the docstring of a method's body."""
    METHODS.append(native)
    native._is_method = True
    return cast(F, functools.update_wrapper(native, body))


def fast_path(method: F) -> F:
    """Lets a blocking call on plain arrays or tensors skip the method's body."""
    kind = getattr(_native, method.__name__.upper(), None)
    parameters = inspect.signature(method).parameters
    positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
    return standing_for(method, _native.fast_method(kind, method, list(parameters), positional))


def native_method(method: F) -> F:
    """For a call without a fast path, so that torch.compile meets all calls in one place."""
    return standing_for(method, _native.plain_method(method))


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


# torch.compile cannot look into a native callable, and traces these two in place of its slots.


def _call(self: Any, /, *arguments: Any, **named: Any) -> Any:
    if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling():
        return self(*arguments, **named)
    from rankwise._compile import trace

    return trace(self, arguments, named)


def _get(self: Any, instance: object, owner: type | None = None) -> Any:
    return self if instance is None else functools.partial(self, instance)


_native.show_to_tracers("__call__", _call)
_native.show_to_tracers("__get__", _get)
