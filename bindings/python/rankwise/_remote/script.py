"""What workers that run the same script have in common."""

import inspect
import sys
import zlib
from typing import Any


def definitions() -> dict[str, int]:
    """The functions and classes that `__main__` has defined so far, each with a fingerprint."""
    return {
        name: zlib.crc32(_outline(value))
        for name, value in list(vars(sys.modules["__main__"]).items())
        if (inspect.isfunction(value) or isinstance(value, type))
        and (value.__module__, value.__qualname__) == ("__main__", name)
    }


def _outline(value: Any) -> bytes:
    if isinstance(value, type):
        members = (getattr(each, "__func__", each) for each in vars(value).values())
        return b"".join(_outline(each) for each in members if inspect.isfunction(each))
    code = getattr(inspect.unwrap(value), "__code__", value.__code__)
    plain = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return ascii((code.co_firstlineno, code.co_names, plain, code.co_code)).encode()
