"""Keeps torch.compile from tracing these classes, which it expects to be written in C++."""

import inspect
import types
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T", bound=type)


def no_dynamo(cls: T) -> T:
    """As torch.compiler.disable on each method, without its import and its cost for each call."""
    skip = eval_frame._FrameAction.SKIP
    for member in vars(cls).values():
        method = member.fget if isinstance(member, property) else member
        if isinstance(method, types.FunctionType):
            vars(method)["_torchdynamo_disable"] = True
            strategy = eval_frame._FrameExecStrategy(skip, skip)  # The second is for its callees.
            eval_frame.set_code_exec_strategy(inspect.unwrap(method).__code__, strategy)
    return cls
