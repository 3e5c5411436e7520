"""Leaves torch's groups in good order when a process ends without destroying them."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading

from rankwise import _native
from rankwise._core.group import close_all
from rankwise._torch.thread_pool import callback_pool, close_pools


@atexit.register
def _leave() -> None:
    callback_pool.close()
    close_all()
    close_pools()
    with contextlib.suppress(KeyboardInterrupt):  # It only cuts the wait short.
        _native.finish_independent_groups()


def _leave_as_worker() -> None:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    # After an error the rank may count as dead, and a thread that still runs may make calls.
    if isinstance(sys.exc_info()[1], SystemExit | None) and all(each.daemon for each in others):
        _leave()


@functools.cache
def watch_worker() -> None:
    """A worker that multiprocessing has forked ends by os._exit, and runs only its finalizers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave_as_worker, exitpriority=-1000)


os.register_at_fork(after_in_child=watch_worker.cache_clear)
