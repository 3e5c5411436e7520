"""Lets is_success() and exception() report a failure from behind torch's dispatcher.

There torch wraps each Work of ours in one of its own, which passes on neither of these calls and
would report success. It does pass on is_completed(), through which ours can make itself known.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


class _Search(threading.local):
    found: list[Any] | None = None


_search = _Search()


def answers_search(work: Any) -> bool:
    """Our is_completed() calls this first, and has nothing more to do if it returns True."""
    if _search.found is None:
        return False
    _search.found.append(work)
    return True


@functools.cache
def pass_on_status() -> None:
    """The Works of other backends keep their answers."""
    for name in ("is_success", "exception"):
        setattr(dist.Work, name, _asking_ours(name, getattr(dist.Work, name)))


def _asking_ours(name: str, inherited: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def method(self: Any) -> Any:
        found: list[Any] = []
        _search.found = found
        try:
            if type(self) is dist.Work:
                self.is_completed()
        finally:
            _search.found = None
        return getattr(found[0], name)() if found else inherited(self)

    return method
