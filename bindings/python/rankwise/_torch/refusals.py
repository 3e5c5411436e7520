"""Calls that torch.distributed's functions refuse before they reach the group.

A rank that goes on after one would pair its next call with the one that it has skipped. A backend
never sees such errors, but torch logs them, so a handler of that log tells the other ranks.
"""

import inspect
import logging
import sys
import traceback
from typing import Any

import torch.distributed as dist

from rankwise import _native
from rankwise._arrays import torch_internals
from rankwise._core.op import Op
from rankwise._torch.executor import Executor
from rankwise._torch.methods import executors_of
from rankwise._torch.tensors import tensors_in

_PREFIXES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "scatter")
"""The names of torch's collectives begin with these."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exc_info()[1]
        if error is None or error.__traceback__ is None:
            return
        logger, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        call = logger.f_locals
        if not {"func", "args", "kwargs"} <= call.keys():
            return
        for frame in frames:
            # The group, or this handler for an inner call, has dealt with it.
            if frame.f_code is logger.f_code or frame.f_globals.get("__package__") == __package__:
                return
        name = call["func"].__name__
        # The calls for objects can also fail after their collectives, and then nothing was skipped.
        entered = {each.f_code.co_name for each in frames}
        if "object" in name and not entered & torch_internals.BEFORE_SENDING_OBJECTS:
            return
        parameters = inspect.signature(call["func"]).parameters
        arguments = {**dict(zip(parameters, call["args"], strict=False)), **call["kwargs"]}
        group = arguments.get("group") or dist.group.WORLD
        # In a group of several backends, the call may have been meant for another one.
        devices = (x.device.type for x in tensors_in(list(arguments.values())))
        executor = executors_of(group).get(next(devices, "cpu"))
        if executor is not None and executor.is_connected:
            _refuse(executor, name, arguments, error)


def _refuse(executor: Executor, name: str, given: dict[str, Any], error: BaseException) -> None:
    if name.startswith(_PREFIXES):
        executor.refuse(error)
    elif name in ("send", "send_object_list"):
        ranks = executor.meeting.torch_ranks or range(executor.group.size)
        peer = ranks.index(given["dst"]) if given.get("dst") in ranks else given.get("group_dst")
        executor.refuse(error, Op(_native.SEND, peer=peer, tag=given.get("tag", 0)))


def listen() -> None:
    torch_internals.exception_log().addHandler(_Handler())
