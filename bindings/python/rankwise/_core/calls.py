"""Carries out a plan whose arrays are on a GPU."""

import math
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._arrays.gpu_arrays import GpuView
from rankwise._core.arguments import Time, optional_seconds
from rankwise._core.plans import Plan
from rankwise._core.work import Work

_INPUT, _OUTPUT, _PEER, _PARTS = 1, 2, 4, 6

_KIND_BITS = 0xFF
"""The others are flags."""

_LARGE = 1 << 20
"""Arrays of this many bytes are let go as soon as the GPU has. Others may wait for a later call."""


def is_on_gpu(arguments: tuple[Any, ...]) -> bool:
    if len(arguments) <= _OUTPUT:
        return False
    if type(arguments[_INPUT]) is GpuView or type(arguments[_OUTPUT]) is GpuView:
        return True
    return len(arguments) > _PARTS and GpuView in map(type, arguments[_PARTS])


class GpuWork(Work):
    def __init__(
        self, pending: _native.PendingCall, finish: Callable[[Any], Any], like: GpuView
    ) -> None:
        super().__init__(pending, finish)
        self._result = finish
        self._library = like.library
        self._device = like.memory.device

    def wait(self, timeout: Time | None = None) -> Any:
        limit = optional_seconds(timeout)
        if limit is None and not self._library.has_streams:
            limit = math.inf
        sender = self._pending.wait_on(self._library.stream(self._device), limit)
        return self._result(None if sender < 0 else sender)


class GpuCall:
    """A plan with contiguous arrays, as the native call takes them."""

    def __init__(self, plan: Plan, rank: int, async_op: bool) -> None:
        given, self._finish = plan
        self._views: list[GpuView] = []
        self._copy_back: tuple[GpuView, GpuView] | None = None
        source, target = given[_INPUT], given[_OUTPUT]
        arguments = list(given)
        arguments[_INPUT] = self._memory(source)
        if target is source:
            arguments[_OUTPUT] = arguments[_INPUT]
        else:
            arguments[_OUTPUT] = self._memory(target)
        is_broadcast = given[0] & _KIND_BITS == _native.BROADCAST
        only_read = target is source and is_broadcast and given[_PEER] == rank
        if type(target) is GpuView and not target.memory.contiguous and not only_read:
            _require_writable(target, async_op)
            self._copy_back = target, self._views[-1]
        if len(given) > _PARTS:
            arguments[_PARTS] = [self._memory(part) for part in given[_PARTS]]
        self.arguments = tuple(arguments)

    def _memory(self, array: Any) -> Any:
        if type(array) is not GpuView:
            return array
        self._views.append(array.contiguous())
        return self._views[-1].memory

    def work(self, pending: _native.PendingCall) -> Work:
        work = GpuWork(pending, self._finish, self._views[0])
        if any(view.size * view.dtype.itemsize >= _LARGE for view in self._views):
            work.add_done_callback(_let_go)
        return work

    def run(self, handle: _native.Handle, works: list[Work] | None = None) -> Any:
        """Adds the call to `works`, for a caller that will ask later whether it has failed."""
        work = self.work(handle.enqueue(*self.arguments))
        if works is not None:
            works.append(work)
        result = work.wait()
        if self._copy_back is not None:
            target, copy = self._copy_back
            target.library.assign(target.array, copy.array)
        return result


def _require_writable(target: GpuView, async_op: bool) -> None:
    if not target.memory.writable or target.memory.repeats:
        raise ValueError(
            "the array is read-only or its elements overlap in memory, so it cannot take a result; "
            "pass a copy, or another `out`"
        )
    if async_op:
        raise ValueError(
            "an async call cannot write to a strided GPU array; pass a contiguous one, or `out`"
        )


def _let_go(_: Work) -> None:
    """The callbacks' thread holds a Work, and so its arrays, just until it is done."""
