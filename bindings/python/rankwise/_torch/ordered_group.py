"""The native group behind one of torch's, as rankwise.torch.group() hands it out."""

import functools
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._core.group import Group
from rankwise._core.methods import COLLECTIVES
from rankwise._torch.thread_pool import ThreadPool


class OrderedGroup(Group):
    """Some of torch's async calls wait in a queue before they reach the group. Collectives that are
    made directly wait for those, so that all ranks make both kinds in the program's order.
    """

    _queue: ThreadPool

    @classmethod
    def over(cls, handle: _native.Handle, queue: ThreadPool) -> "OrderedGroup":
        self: OrderedGroup = cls.__new__(cls)
        self._attach(handle)
        self._queue = queue
        return self


def _after_the_queue(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: OrderedGroup, *arguments: Any, **named: Any) -> Any:
        if self._queue.unfinished:
            self._queue.drain()
        return method(self, *arguments, **named)

    return call


for _name in COLLECTIVES:
    setattr(OrderedGroup, _name, _after_the_queue(getattr(Group, _name)))
