"""Keeps torch.compile from tracing these classes, which it expects to be written in C++."""

import types
from typing import TypeVar

from rankwise._arrays import torch_internals

T = TypeVar("T", bound=type)


def no_dynamo(cls: T) -> T:
    for member in vars(cls).values():
        method = member.fget if isinstance(member, property) else member
        if isinstance(method, types.FunctionType):
            torch_internals.hide_from_dynamo(method)
    return cls
