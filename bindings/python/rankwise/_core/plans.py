"""Turns a user's arguments into a native call, and says how to get the result from its return."""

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

Finish = Callable[[Any], Any]
Plan = tuple[tuple[Any, ...], Finish]
"""The arguments are kind, input, output, op, peer, tag, parts, row and allocator."""

_IN_PLACE = (_native.BROADCAST, _native.ALL_REDUCE, _native.REDUCE)
_ONE_RECEIVER = (_native.REDUCE, _native.GATHER)
_EXACT: dict[str, Callable[[list[int]], int]] = {"sum": sum, "prod": math.prod}


def even(kind: int, x: Any, out: Any, op: str, root: int, rank: int, size: int) -> Plan:
    """A collective in which all ranks give an array of one size."""
    if x is None and out is not None and kind == _native.BROADCAST and root != rank:
        x = out
    source, family = views.view(x)
    exact = None
    if family == views.NUMBER and source.dtype.kind in "bi" and isinstance(op, str):
        name = op.strip().lower()
        if name == "avg":
            source = np.asarray(source, np.float64)
        elif kind in (_native.ALL_REDUCE, _native.REDUCE):
            exact = _EXACT.get(name)

    if kind in _ONE_RECEIVER and integer(root, "dst") != rank:
        return (kind, source, None, op, root), lambda _: None
    if exact is not None:
        return _reduce_integer(kind, source, out, op, root, exact)
    if out is not None:
        in_place = out is x and family not in views.IMMUTABLE
        target = _written(x, source, family, kind, root, rank) if in_place else _output(out)
        if kind == _native.BROADCAST:
            _require_alike(source, target)
        return (kind, source, target, op, root), lambda _: out
    if kind in _IN_PLACE and family not in views.IMMUTABLE:
        return (kind, source, _written(x, source, family, kind, root, rank), op, root), lambda _: x

    shape = source.shape
    if kind in (_native.ALL_GATHER, _native.GATHER):
        shape = (size, *shape)
    elif kind == _native.REDUCE_SCATTER:
        shape = _share_of(shape, size, "reduce_scatter")
    elif kind == _native.ALL_TO_ALL:
        _share_of(shape, size, "all_to_all")
    result = views.empty(shape, source)
    return (kind, source, result, op, root), lambda _: views.restore(result, family)


def scatter(x: Any, out: Any, src: int, rank: int, size: int) -> Plan:
    is_source = integer(src, "src") == rank
    source = result = None
    labels = []
    if is_source or (x is not None and out is None):
        source, family = views.view(x)
        shape = _share_of(source.shape, size, "scatter")
        labels = [views.label(views.as_sent(source.dtype), shape, family)]
    if out is not None:
        result = _output(out)
    elif source is not None:
        result = views.empty(shape, source)

    def finish(received: list[Array]) -> Any:
        if result is None:
            return views.unlabel(*received)
        return views.restore(result, family) if out is None else out

    sent = source if is_source else None
    if isinstance(result, GpuView) or isinstance(sent, GpuView):
        # A label would make the host wait.
        return (_native.PLAIN_SCATTER, sent, result, None, src), finish
    return (_native.SCATTER, sent, result, None, src, 0, labels), finish


def all_gather_v(x: Any) -> Plan:
    rows = _Rows(*views.view(x), "all_gather_v")
    return (_native.ALL_GATHER_V, rows.sent, None, None, 0, 0, (), *rows.details), rows.restore


def all_to_all_v(parts: Iterable[Any], size: int) -> Plan:
    each = [_Rows(*views.view(part), "all_to_all_v") for part in listed(parts, "parts")]
    if len(each) != size:
        raise ValueError(f"all_to_all_v: got {len(each)} parts for {size} ranks")
    first = each[0]
    for rows in each:
        if rows.shape != first.shape:
            raise ValueError(
                "all_to_all_v: parts may differ in their first dimension only, but one has rows "
                f"of shape {first.shape} and another of {rows.shape}"
            )
    sent = [rows.sent for rows in each]
    return (_native.ALL_TO_ALL_V, None, None, None, 0, 0, sent, *first.details), first.restore


def send(x: Any, dst: int, tag: int) -> Plan:
    return (_native.SEND, views.view(x)[0], None, None, dst, tag), _unchanged


def recv(x: Any, src: int | None, tag: int) -> Plan:
    target = views.view_output(x, "the buffer of a receive")
    return (_native.RECV, None, target, None, src, tag), _unchanged


def barrier() -> Plan:
    return (_native.BARRIER,), _unchanged


def broadcast_object(obj: Any, src: int, rank: int) -> Plan:
    if integer(src, "src") == rank:
        return (_native.BROADCAST_OBJECT, _dump(obj), None, None, src), lambda _: obj
    return (_native.BROADCAST_OBJECT, None, None, None, src), _load_one


def all_gather_object(obj: Any) -> Plan:
    return (_native.ALL_GATHER_OBJECT, _dump(obj), None), _load_all


def gather_object(obj: Any, dst: int) -> Plan:
    return (_native.GATHER_OBJECT, _dump(obj), None, None, dst), lambda got: _load_all(got) or None


def scatter_object(objects: Any, src: int, rank: int) -> Plan:
    is_source = integer(src, "src") == rank
    parts = [_dump(obj) for obj in listed(objects, "objects")] if is_source else []
    return (_native.SCATTER_OBJECT, None, None, None, src, 0, parts), _load_one


def send_object(obj: Any, dst: int, tag: int) -> Plan:
    return (_native.SEND_OBJECT, _dump(obj), None, None, dst, tag), lambda _: None


def recv_object(src: int | None, tag: int) -> Plan:
    return (_native.RECV_OBJECT, None, None, None, src, tag), _load_one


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
        if self._has_empty_rows:  # A byte stands for each row, so that their number arrives.
            name = f"empty rows of {_native.dtype_name(self._dtype)}"
            self.sent = np.zeros(len(array), _native.placeholder_dtype(name, 1))

    @property
    def details(self) -> tuple[Any, ...]:
        """The call's row and allocator."""
        return (self._length, self._allocate) if isinstance(self.sent, GpuView) else (self._length,)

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


def _written(x: Any, array: View, family: str, kind: int, root: int, rank: int) -> View:
    """The view of an `x` that takes the result in place. A broadcast only reads its source."""
    if family == views.TORCH and (kind != _native.BROADCAST or root != rank):
        torch_memory.mark_written(x)
    return array


def _output(out: Any) -> View:
    return views.view_output(out, "out")


def _require_alike(source: View, target: View) -> None:
    if source.size != target.size:
        raise ValueError(f"broadcast: x has {source.size} elements and out has {target.size}")


def _reduce_integer(
    kind: int, source: View, out: Any, op: str, root: int, exact: Callable[[list[int]], int]
) -> Plan:
    """The sum or product of a Python int or bool, which Python computes from the ranks' values."""
    target = views.empty((), source) if out is None else _output(out)

    def finish(received: list[Array]) -> Any:
        result = exact(received[0].view(source.dtype).tolist())
        if out is None:
            return result
        if source.dtype.kind == "i" and not -(1 << 63) <= result < 1 << 63:
            raise OverflowError(f"the result {result} does not fit in `out`, which is int64")
        return out

    return (kind | _native.WITH_TERMS, source, target, op, root), finish


def _share_of(shape: tuple[int, ...], size: int, call: str) -> tuple[int, ...]:
    """The shape of one rank's part: a row if there is one for each rank, else a block of rows."""
    if not shape or shape[0] % size:
        raise ValueError(
            f"{call}: the first dimension of shape {shape} does not divide among {size} ranks"
        )
    return shape[1:] if shape[0] == size else (shape[0] // size, *shape[1:])


def _unchanged(returned: Any) -> Any:
    return returned


def _dump(obj: Any) -> Array:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)


def _load_all(received: list[Array]) -> list[Any]:
    return [pickle.loads(part.data) for part in received]


def _load_one(received: list[Array]) -> Any:
    return pickle.loads(received[0].data)
