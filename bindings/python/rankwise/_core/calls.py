"""Runs, starts or refuses an Op on a group's Handle. The torch backend makes its calls here too."""

import contextlib
from collections.abc import Iterator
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
    """Makes a blocking call. One on a GPU can still fail later, so it joins `gpu_works`.

    A caller that gives that list also sees to it that the arrays outlive the stream's use of them.
    """
    # Most calls are decided without the cost of a function call.
    may_be_on_gpu = type(op.input) is GpuView or type(op.output) is GpuView or op.parts
    if not may_be_on_gpu or not _is_on_gpu(op):
        return op.finish(_native.run(handle, op))
    with refusing(handle, op):
        arrays = _GpuArrays(op, handle.rank, async_op=False)
    pending = _native.enqueue(handle, op)
    work = arrays.work(pending, hold=gpu_works is None)
    result = work.wait()
    for target, copy in arrays.copies_back:
        target.library.assign(target.array, copy.array)
    if gpu_works is not None:
        gpu_works.append(work)
    return result


def start(handle: _native.Handle, op: Op) -> Work:
    if _is_on_gpu(op):
        with refusing(handle, op):
            arrays = _GpuArrays(op, handle.rank, async_op=True)
        return arrays.work(_native.start(handle, op))
    pending = _native.start(handle, op)
    lock_storages((op.input, op.output, op.inbox, op.parts), pending)
    return Work(pending, op.finish)


def start_batch(handle: _native.Handle, ops: list[Op]) -> list[Work]:
    with refusing(handle, *ops):
        lock_storages([array for op in ops for array in (op.input, op.output)])
        arrays = [_GpuArrays(op, handle.rank, async_op=True) for op in ops]
    return list(map(_GpuArrays.work, arrays, _native.start_batch(handle, ops)))


def run_pair(handle: _native.Handle, send: Op, receive: Op) -> int:
    """Makes a send and a receive together, and returns the sender."""
    if not _is_on_gpu(send) and not _is_on_gpu(receive):
        return _native.sendrecv(handle, [send, receive])
    # A result that is strided, or would overwrite the input, first arrives in another array.
    target = receive.output
    if type(target) is GpuView:
        with refusing(handle, send, receive):
            receive.output = target.stand_in(send.input)
    arrived = receive.output
    receiving, sending = start_batch(handle, [receive, send])
    sending.wait()
    sender: int = receiving.wait()
    if arrived is not target:
        target.library.assign(target.array, arrived.array)
    return sender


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


class _GpuArrays:
    """Replaces each GpuView in an Op by contiguous memory."""

    def __init__(self, op: Op, rank: int, async_op: bool) -> None:
        self._finish = op.finish
        self._views: list[GpuView] = []
        self.copies_back: list[tuple[GpuView, GpuView]] = []
        """Each strided output, with the contiguous array that stands in for it."""

        if op.output is op.input:
            only_read = op.kind == _native.BROADCAST and op.peer == rank
            op.input = op.output = self._memory_of(op.input, written=not only_read)
        else:
            op.input = self._memory_of(op.input)
            op.output = self._memory_of(op.output, written=True)
        op.parts = [self._memory_of(part) for part in op.parts]
        if type(op.inbox) is list:
            op.inbox = [self._memory_of(part, written=True) for part in op.inbox]
        if async_op and self.copies_back:
            raise ValueError(
                "an async call cannot write to a strided GPU array; pass a contiguous one, or `out`"
            )

    def _memory_of(self, array: Any, written: bool = False) -> Any:
        if type(array) is not GpuView:
            return array
        self._views.append(contiguous := array.contiguous())
        if written and contiguous is not array:
            array.require_writable()
            self.copies_back.append((array, contiguous))
        return contiguous.memory

    def work(self, pending: _native.PendingCall, hold: bool = True) -> Work:
        """With `hold`, the arrays stay alive until the GPU has finished with them."""
        work = Work(pending, self._finish, self._views[0] if self._views else None)
        if not hold:
            pending.release_arrays()
        elif any(view.size * view.dtype.itemsize >= _LARGE for view in self._views):
            # The callback thread holds the Work, and with it the arrays, exactly until it is done.
            work.add_done_callback(lambda _: None)
        return work
