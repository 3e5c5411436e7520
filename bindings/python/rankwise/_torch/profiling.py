"""A call's event in torch's profiler."""

from collections.abc import Callable, Sequence
from typing import Any

from rankwise._arrays import torch_internals
from rankwise._torch.tensors import tensors_in
from rankwise._torch.thread_pool import callback_pool
from rankwise._torch.work import Work


def profiled(name: str, inputs: Sequence[Any], call: Callable[[], Any]) -> Any:
    """As on Gloo, the event lasts until the call has finished, and counts as asynchronous, so that
    it neither encloses the caller's later events nor adds to its CPU time. To the profiler that
    means that it ends on another thread.
    """
    end_here = torch_internals.start_profiler_event(name, list(tensors_in(inputs)))

    def end(_: object = None) -> None:
        callback_pool.run(end_here)

    try:
        work = call()
    except BaseException:
        end()
        raise
    if isinstance(work, Work) and work.stream is None and work.started:
        work.when_finished(end, promptly=True)
    else:
        end()
    return work
