"""What workers that run the same script have in common."""

import inspect
import sys
import zlib
from typing import Any

from rankwise._remote.pickling import CACHED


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
        return b"".join(_outline(each) for each in members if inspect.isfunction(each))
    code = getattr(inspect.unwrap(value), "__code__", None)
    if code is None:
        return b""
    plain = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return ascii((code.co_firstlineno, code.co_names, plain, code.co_code)).encode()
