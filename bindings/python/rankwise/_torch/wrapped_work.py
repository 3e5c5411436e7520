"""Lets Python reach methods of our Work from behind torch's dispatcher.

There torch wraps each Work of ours in one of its own. That one answers is_success() and exception()
itself, always with success, and strips a future of its class. It does pass on the question for a
sender, through which our Work can make itself known.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankwise._arrays import torch_internals


class _Search(threading.local):
    found: list[Any] | None = None


_search = _Search()


def answers_search(work: Any) -> bool:
    """Our source_rank() calls this first, and has nothing more to do if it returns True."""
    if _search.found is None:
        return False
    _search.found.append(work)
    return True


@functools.cache
def pass_on(*names: str) -> None:
    """Has those methods of torch's wrapper ask our Work. Other backends keep their answers."""
    for name in names:
        setattr(dist.Work, name, _asking_ours(name, getattr(dist.Work, name)))


def _asking_ours(name: str, inherited: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        found: list[Any] = []
        if type(self) is dist.Work:
            _search.found = found
            try:
                with contextlib.suppress(RuntimeError):  # Most other Works have no sender.
                    torch_internals.ask_source_rank(self)
            finally:
                _search.found = None
        return getattr(found[0], name)() if found else inherited(self)

    return method
