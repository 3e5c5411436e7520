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
from torch.distributed import c10d_logger

from rankwise import _native
from rankwise._core.op import Op
from rankwise._torch.process_group import ProcessGroup

_PREFIXES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "scatter")
"""The names of torch's collectives begin with these."""

_BEFORE_SENDING = {
    "_object_to_tensor",
    "_validate_output_list_for_rank",
    "_canonicalize_group_rank",
}
"""The calls for objects can also fail after their collectives, and then nothing was skipped."""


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
        if "object" in name and not any(each.f_code.co_name in _BEFORE_SENDING for each in frames):
            return
        parameters = inspect.signature(call["func"]).parameters
        arguments = {**dict(zip(parameters, call["args"], strict=False)), **call["kwargs"]}
        group = arguments.get("group") or dist.group.WORLD
        if isinstance(group, ProcessGroup):
            _refuse(group, name, arguments, error)


def _refuse(group: ProcessGroup, name: str, given: dict[str, Any], error: BaseException) -> None:
    if name.startswith(_PREFIXES):
        group.refuse(error)
    elif name in ("send", "send_object_list"):
        ranks = dist.get_process_group_ranks(group)
        peer = ranks.index(given["dst"]) if given.get("dst") in ranks else given.get("group_dst")
        group.refuse(error, Op(_native.SEND, peer=peer, tag=given.get("tag", 0)))


def listen() -> None:
    if (logger := getattr(c10d_logger, "_c10d_logger", None)) is not None:
        logger.addHandler(_Handler())
