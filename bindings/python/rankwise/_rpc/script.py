"""Finds the functions and classes that are the same in two workers' scripts."""

import inspect
import sys
import types
import zlib
from typing import Any

from rankwise._rpc.pickling import CACHED


def definitions() -> dict[str, Any]:
    """The functions and classes that `__main__` has defined so far."""
    return {
        name: value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if (isinstance(value, type) or _is_function(value))
        and (value.__module__, value.__qualname__) == ("__main__", name)
    }


def fingerprint(definition: Any) -> int:
    return zlib.crc32(_outline(definition))


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or type(value) is CACHED


def _outline(value: Any) -> bytes:
    if isinstance(value, type):
        members = (getattr(each, "__func__", each) for each in vars(value).values())
        methods = (each.fget if isinstance(each, property) else each for each in members)
        return b"".join(_outline(each) for each in methods if inspect.isfunction(each))
    code = getattr(inspect.unwrap(value), "__code__", None)
    return b"" if code is None else _constant_text(code).encode()


def _constant_text(value: Any) -> str:
    """Describes a code object, or a constant in one, by the same text in every process."""
    if isinstance(value, types.CodeType):
        value = value.co_firstlineno, value.co_names, value.co_consts, value.co_code
    if isinstance(value, tuple):
        return f"({','.join(map(_constant_text, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_constant_text, value)))}}}"
    return ascii(value)
