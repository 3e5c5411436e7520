"""Runs, starts or refuses an Op on a group's Handle. The torch backend makes its calls here too."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rankwise import _native
from rankwise._arrays.gpu_arrays import GpuView
from rankwise._arrays.torch_memory import lock_storages
from rankwise._core.op import Op
from rankwise._core.work import Work

_LARGE = 1 << 20
"""GPU arrays of this many bytes are released as soon as their call has finished. Smaller ones may
be kept until a later call."""


def run(handle: _native.Handle, op: Op, gpu_works: list[Work] | None = None) -> Any:
    """Makes a blocking call. One on a GPU can still fail later, so it joins `gpu_works`."""
    # Most calls are decided without the cost of a function call.
    may_be_on_gpu = type(op.input) is GpuView or type(op.output) is GpuView or op.parts
    if not may_be_on_gpu or not _is_on_gpu(op):
        return op.finish(_native.run(handle, op))
    target = op.output
    with refusing(handle, op):
        views = _prepare_gpu_arrays(op, handle.rank, async_op=False)
    work = _work_of(_native.enqueue(handle, op), op, views)
    if gpu_works is not None:
        gpu_works.append(work)
    result = work.wait()
    if type(target) is GpuView and _needs_copy_back(op, target, handle.rank):
        target.library.assign(target.array, views[-1].array)
    return result


def start(handle: _native.Handle, op: Op) -> Work:
    if _is_on_gpu(op):
        with refusing(handle, op):
            views = _prepare_gpu_arrays(op, handle.rank, async_op=True)
        return _work_of(_native.start(handle, op), op, views)
    pending = _native.start(handle, op)
    lock_storages((op.input, op.output, op.inbox, op.parts), pending)
    return Work(pending, op.finish)


def start_batch(handle: _native.Handle, ops: list[Op]) -> list[Work]:
    with refusing(handle, *ops):
        lock_storages([array for op in ops for array in (op.input, op.output)])
        views = [_prepare_gpu_arrays(op, handle.rank, async_op=True) for op in ops]
    return list(map(_work_of, _native.start_batch(handle, ops), ops, views))


def refuse(handle: _native.Handle, error: BaseException, *ops: Op) -> None:
    """Tells the ranks that expect these calls why this rank will not make them.

    Otherwise they would pair their call with this rank's next one. A collective needs no Op.
    """
    handle.refuse(f"{type(error).__name__}: {error}".encode(errors="backslashreplace"), ops)


@contextlib.contextmanager
def refusing(handle: _native.Handle, *ops: Op) -> Iterator[None]:
    """Refuses the calls if the block, which checks their arguments, raises."""
    try:
        yield
    except BaseException as error:
        refuse(handle, error, *ops)
        raise


def _is_on_gpu(op: Op) -> bool:
    if op.parts and GpuView in map(type, op.parts):
        return True
    return type(op.input) is GpuView or type(op.output) is GpuView


def _prepare_gpu_arrays(op: Op, rank: int, async_op: bool) -> list[GpuView]:
    """Replaces each GpuView in `op` by contiguous memory. Returns its views, the output's last."""
    views = []

    def memory_of(array: Any) -> Any:
        if type(array) is not GpuView:
            return array
        views.append(array.contiguous())
        return views[-1].memory

    source, target = op.input, op.output
    op.parts = [memory_of(part) for part in op.parts]
    op.input = memory_of(source)
    op.output = op.input if target is source else memory_of(target)
    if type(target) is GpuView and _needs_copy_back(op, target, rank):
        if not target.memory.writable or target.memory.repeats:
            raise ValueError(
                "the array is read-only or its elements overlap in memory, so it cannot take a "
                "result; pass a copy, or another `out`"
            )
        if async_op:
            raise ValueError(
                "an async call cannot write to a strided GPU array; pass a contiguous one, or `out`"
            )
    return views


def _needs_copy_back(op: Op, target: GpuView, rank: int) -> bool:
    only_read = op.output is op.input and op.kind == _native.BROADCAST and op.peer == rank
    return not target.memory.contiguous and not only_read


def _work_of(pending: _native.PendingCall, op: Op, views: Sequence[GpuView]) -> Work:
    work = Work(pending, op.finish, views[0] if views else None)
    if any(view.size * view.dtype.itemsize >= _LARGE for view in views):
        # The callback thread holds the Work, and with it the arrays, exactly until it is done.
        work.add_done_callback(lambda _: None)
    return work
