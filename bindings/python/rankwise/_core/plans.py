"""Checks the arguments of Group's methods, allocates their results and describes each as an Op."""

import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rankwise import _native
from rankwise._arrays import torch_memory, views
from rankwise._arrays.gpu_arrays import GpuView
from rankwise._arrays.views import Array, View
from rankwise._core.arguments import integer, listed
from rankwise._core.op import Op

_SCANS = (_native.SCAN, _native.EXCLUSIVE_SCAN)
_IN_PLACE = (_native.BROADCAST, _native.ALL_REDUCE, _native.REDUCE, *_SCANS)
_ONE_RECEIVER = (_native.REDUCE, _native.GATHER)
EXACT: dict[str, Callable[[list[int]], int]] = {"sum": sum, "prod": math.prod}
"""The operators whose results for Python's ints and bools are Python's own."""


def even(kind: int, x: Any, out: Any, op: str, root: int, rank: int, size: int) -> Op:
    """A collective in which all ranks give an array of one size."""
    if x is None and out is not None and kind == _native.BROADCAST and root != rank:
        x = out
    source, family = views.view(x)
    exact = None
    if family == views.NUMBER and source.dtype.kind in "bi" and isinstance(op, str):
        name = op.strip().lower()
        if name == "avg":
            source = np.asarray(source, np.float64)
        elif kind in (_native.ALL_REDUCE, _native.REDUCE, *_SCANS):
            exact = EXACT.get(name)

    if kind in _ONE_RECEIVER and integer(root, "dst") != rank:
        return Op(kind, source, None, op, root)
    if exact is not None:
        terms = {_native.SCAN: rank + 1, _native.EXCLUSIVE_SCAN: rank}.get(kind, size)
        return _reduce_integer(kind, source, out, op, root, lambda values: exact(values[:terms]))
    if out is not None:
        if out is x and family not in views.IMMUTABLE:
            _mark_written(x, family, kind, root, rank)
            target = source
        else:
            target = views.view_output(out, "out")
        if kind == _native.BROADCAST and source.size != target.size:
            raise ValueError(f"broadcast: x has {source.size} elements and out has {target.size}")
        return Op(kind, source, target, op, root, lambda _: out)
    if kind in _IN_PLACE and family not in views.IMMUTABLE:
        _mark_written(x, family, kind, root, rank)
        return Op(kind, source, source, op, root, lambda _: x)

    shape = source.shape
    if kind in (_native.ALL_GATHER, _native.GATHER):
        shape = (size, *shape)
    elif kind == _native.REDUCE_SCATTER:
        shape = share_of(shape, size, "reduce_scatter")
    elif kind == _native.ALL_TO_ALL:
        share_of(shape, size, "all_to_all")
    result = views.empty(shape, source)
    return Op(kind, source, result, op, root, lambda _: views.restore(result, family))


def scatter(x: Any, out: Any, src: int, rank: int, size: int) -> Op:
    is_source = integer(src, "src") == rank
    source = result = None
    labels = []
    if is_source or (x is not None and out is None):
        source, family = views.view(x)
        shape = share_of(source.shape, size, "scatter")
        labels = [views.label(views.as_sent(source.dtype), shape, family)]
    if out is not None:
        result = views.view_output(out, "out")
    elif source is not None:
        result = views.empty(shape, source)

    def finish(received: list[Array]) -> Any:
        if result is None:
            return views.unlabel(*received)
        return views.restore(result, family) if out is None else out

    sent = source if is_source else None
    if isinstance(result, GpuView) or isinstance(sent, GpuView):
        # Reading a label would make the host wait for the GPU.
        return Op(_native.SCATTER, sent, result, peer=src, finish=finish)
    return Op(_native.LABELLED_SCATTER, sent, result, peer=src, parts=labels, finish=finish)


def all_gather_v(x: Any) -> Op:
    rows = _Rows(*views.view(x), "all_gather_v")
    return rows.op(_native.ALL_GATHER_V, rows.sent, [])


def gather_v(x: Any, dst: int) -> Op:
    rows = _Rows(*views.view(x), "gather_v")
    op = rows.op(_native.GATHER_V, rows.sent, [])
    op.peer, op.finish = dst, lambda received: rows.restore(received) or None
    return op


def all_to_all_v(parts: Iterable[Any], size: int) -> Op:
    each = _rows_for_each_rank(parts, size, "all_to_all_v")
    return each[0].op(_native.ALL_TO_ALL_V, None, [rows.sent for rows in each])


def scatter_v(parts: Any, src: int, rank: int, size: int) -> Op:
    def finish(received: list[Array]) -> Any:
        dtype, shape, family = views.read_label(received[1])
        return _Rows(np.empty((0, *shape), dtype), family, "scatter_v").restore(received[:1])[0]

    if integer(src, "src") != rank:
        return Op(_native.LABELLED_SCATTER_V, peer=src, finish=finish)
    each = _rows_for_each_rank(parts, size, "scatter_v")
    sent = [rows.sent for rows in each]
    return Op(_native.LABELLED_SCATTER_V, each[0].label(), peer=src, parts=sent, finish=finish)


def add_payload(message: Op, x: Any) -> None:
    """Completes the Op of a send or a receive, which has its peer and its tag already."""
    if message.kind == _native.SEND:
        message.input = views.view(x)[0]
    elif message.kind == _native.RECV:
        message.output = views.view_output(x, "the buffer of a receive")
    elif message.kind == _native.SEND_OBJECT:
        message.input = _dump(x)
    elif message.kind == _native.RECV_V:
        dtype = views.as_sent(np.dtype(x).base)
        message.output = np.empty(0, dtype)
        message.finish = lambda received: received[0].view(dtype)
    else:
        message.finish = _load_one


def add_exchange(send: Op, x: Any, receive: Op, out: Any) -> None:
    """Completes the two Ops of a sendrecv."""
    add_payload(send, x)
    add_payload(receive, out)
    # The library cannot see that a strided output overlaps the input.
    on_host = isinstance(send.input, np.ndarray) and isinstance(receive.output, np.ndarray)
    if on_host and np.may_share_memory(send.input, receive.output):
        send.input = send.input.copy()


def broadcast_object(obj: Any, src: int, rank: int) -> Op:
    if integer(src, "src") == rank:
        return Op(_native.BROADCAST_OBJECT, _dump(obj), peer=src, finish=lambda _: obj)
    return Op(_native.BROADCAST_OBJECT, peer=src, finish=_load_one)


def all_gather_object(obj: Any) -> Op:
    return Op(_native.ALL_GATHER_OBJECT, _dump(obj), finish=_load_all)


def gather_object(obj: Any, dst: int) -> Op:
    return Op(
        _native.GATHER_OBJECT, _dump(obj), peer=dst, finish=lambda got: _load_all(got) or None
    )


def scatter_object(objects: Any, src: int, rank: int) -> Op:
    is_source = integer(src, "src") == rank
    parts = [_dump(obj) for obj in listed(objects, "objects")] if is_source else []
    return Op(_native.SCATTER_OBJECT, peer=src, parts=parts, finish=_load_one)


class _Rows:
    """An array whose first dimension may differ between ranks."""

    def __init__(self, array: View, family: str, call: str) -> None:
        if array.ndim == 0:
            raise ValueError(f"{call}: an array needs at least one dimension")
        self.shape = array.shape[1:]
        self._length = math.prod(self.shape) or 1
        self._like = array
        self._family = family
        self._dtype = views.as_sent(array.dtype)
        self._has_empty_rows = 0 in self.shape
        self._on_gpu: list[View] = []
        self.sent = array
        if self._has_empty_rows:  # Send a byte for each row, so that peers can count the rows.
            name = f"empty rows of {_native.dtype_name(self._dtype)}"
            self.sent = np.zeros(len(array), _native.placeholder_dtype(name, 1))

    def op(self, kind: int, source: View | None, parts: list[View]) -> Op:
        inbox = self._allocate if isinstance(self.sent, GpuView) else None
        return Op(kind, source, parts=parts, row=self._length, inbox=inbox, finish=self.restore)

    def label(self) -> Array:
        return views.label(self._dtype, self.shape, self._family)

    def restore(self, received: list[Array]) -> list[Any]:
        parts = self._on_gpu or [self._shaped(data) for data in received]
        return [views.restore(part, self._family) for part in parts]

    def _allocate(self, size: int) -> _native.GpuMemory:
        assert isinstance(self._like, GpuView)
        part = self._like.new((size // self._dtype.itemsize // self._length, *self.shape))
        self._on_gpu.append(part)
        return part.memory

    def _shaped(self, data: Array) -> View:
        if not self._has_empty_rows:
            return data.view(self._dtype).reshape(-1, *self.shape)
        shape = (len(data), *self.shape)
        like = self._like
        return like.new(shape) if isinstance(like, GpuView) else np.empty(shape, self._dtype)


def _rows_for_each_rank(parts: Iterable[Any], size: int, call: str) -> list[_Rows]:
    each = [_Rows(*views.view(part), call) for part in listed(parts, "parts")]
    if len(each) != size:
        raise ValueError(f"{call}: got {len(each)} parts for {size} ranks")
    for rows in each:
        if rows.shape != each[0].shape:
            raise ValueError(
                f"{call}: parts may differ in their first dimension only, but one has rows "
                f"of shape {each[0].shape} and another of {rows.shape}"
            )
    return each


def _mark_written(x: Any, family: str, kind: int, root: int, rank: int) -> None:
    """Tells autograd that `x` takes the result in place. A broadcast only reads its source."""
    if family == views.TORCH and (kind != _native.BROADCAST or root != rank):
        torch_memory.mark_written(x)


def _reduce_integer(
    kind: int, source: View, out: Any, op: str, root: int, exact: Callable[[list[int]], int]
) -> Op:
    """The sum or product of a Python int or bool, which Python computes from the ranks' values."""
    target = views.empty((), source) if out is None else views.view_output(out, "out")

    def finish(received: list[Array]) -> Any:
        result = exact(received[0].view(source.dtype).tolist())
        if out is None:
            return result
        if source.dtype.kind == "i" and not -(1 << 63) <= result < 1 << 63:
            raise OverflowError(f"the result {result} does not fit in `out`, which is int64")
        return out

    return Op(kind, source, target, op, root, inbox=True, finish=finish)


def share_of(shape: tuple[int, ...], size: int, call: str) -> tuple[int, ...]:
    """The shape of one rank's part: a row if there is one for each rank, else a block of rows."""
    if not shape or shape[0] % size:
        raise ValueError(
            f"{call}: the first dimension of shape {shape} does not divide among {size} ranks"
        )
    return shape[1:] if shape[0] == size else (shape[0] // size, *shape[1:])


def _dump(obj: Any) -> Array:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)


def _load_all(received: list[Array]) -> list[Any]:
    return [pickle.loads(part.data) for part in received]


def _load_one(received: list[Array]) -> Any:
    return pickle.loads(received[0].data)
