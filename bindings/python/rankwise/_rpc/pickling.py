"""Objects as the parts of a message: a pickle, and then the memory of each array in it."""

import functools
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rankwise import _native
from rankwise._arrays import torch_memory
from rankwise._errors import AbortedError

Parts = list[bytes | memoryview]
Shared = Mapping[str, Any]
Reducers = Mapping[type, Callable[[Any], Any]]

CACHED: type = type(functools.cache(print))

_own_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
_received_classes: "weakref.WeakSet[type]" = weakref.WeakSet()


def dumps(value: Any, shared: Shared | None = None, reducers: Reducers | None = None) -> Parts:
    """Definitions in `shared`, which the receiver's `__main__` has too, are sent by name."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.shared, pickler.reducers, pickler.from_script = shared, reducers or {}, {}
    pickler.dump(value)
    return [file.getvalue(), *(buffer.raw() for buffer in buffers)]


def loads(parts: Sequence[bytes | memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def require_intact(request: _native.IncomingCall) -> None:
    """Arrays are sent from their own memory, which is only safe while their sender waits."""
    if request.abandoned:
        raise AbortedError(
            "the call was not run, because its sender timed out or was interrupted while the "
            "arguments were being sent, and may have changed them since"
        )


class ScriptDefinitions:
    """Put this last in a value. It arrives as a dict of the top-level functions and classes of
    `__main__` that the value has brought along.
    """


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the names of source files, which tracebacks need and cloudpickle may drop."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Pickler(CodePickler):
    shared: Shared | None
    reducers: Reducers
    from_script: dict[str, Any]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or isinstance(value, type):
            return self._reduce_definition(value)
        if kind is types.CodeType:
            return super().reducer_override(value)
        if kind is CACHED and value.__module__ == "__main__" and not self._is_shared(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is np.ndarray:
            return _reduce_array(value)
        if kind in self.reducers:
            return self.reducers[kind](value)
        if kind is ScriptDefinitions:
            return dict, (list(self.from_script.items()),)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            return _reduce_tensor(value)
        if kind.__name__ == "AsyncCollectiveTensor":  # Its own pickle does not wait for the values.
            return _reduce_lazy_tensor(value)
        if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax"):
            return _jax_array, (np.asarray(value),)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        if self._is_shared(value):
            return NotImplemented
        if path := _path_in_script(value):
            self.from_script[path[0]] = getattr(sys.modules["__main__"], path[0])
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if value not in _received_classes:
            _own_classes.add(value)
        return (*reduced[:5], functools.partial(_fill_class, reduced[5], value.__qualname__))

    def _is_shared(self, value: Any) -> bool:
        if not self.shared or not (path := _path_in_script(value)):
            return False
        return getattr(sys.modules["__main__"], path[0]) is self.shared.get(path[0])


def _path_in_script(value: Any) -> list[str]:
    """The names by which plain pickle would find a function or class in `__main__`, if it would."""
    if value.__module__ != "__main__":
        return []
    path: list[str] = value.__qualname__.split(".")
    found: Any = sys.modules["__main__"]
    for name in path:
        found = getattr(found, name, None)
    return path if found is value else []


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _fill_class(fill: Callable[[type, Any], None], qualname: str, cls: type, state: Any) -> None:
    """Leaves a class that was defined here alone, since copied methods would lose their globals."""
    if cls not in _own_classes:
        _received_classes.add(cls)
        fill(cls, state)
        cls.__qualname__ = qualname


def _reduce_array(x: np.ndarray[Any, Any]) -> Any:
    """NumPy itself copies strided arrays, and those of dates and ml_dtypes, into the pickle."""
    if x.dtype.hasobject or x.nbytes == 0:
        return NotImplemented
    order: Any = "F" if x.flags.fnc else "C"
    memory: Any = x.ravel(order).view(np.uint8)
    return _array, (pickle.PickleBuffer(memory), x.dtype, x.shape, order)


def _array(memory: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    # The memory behind the view is writable, even if the original was not.
    return np.ndarray(shape, dtype, memory.obj, order=order)


def _reduce_tensor(x: Any) -> Any:
    torch = sys.modules["torch"]
    plain = x.layout == torch.strided and not (x.is_quantized or x.is_nested or x.__dict__)
    if not plain or not (x.is_cpu or x.is_cuda) or x.numel() == 0:
        return NotImplemented
    if x.untyped_storage().nbytes() == 0:
        raise TypeError("the tensor cannot be sent, because its storage has been freed")
    axes = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))  # As they lie in memory.
    dense = x.detach().permute(axes).cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([x.numel()], [1])
    # Through DLPack, since numpy() would make the sender's tensor unresizable for good.
    memory: Any = np.from_dlpack(flat.view(torch.uint8))
    layout = tuple(dense.shape), [axes.index(axis) for axis in range(x.ndim)]
    return _tensor, (pickle.PickleBuffer(memory), x.dtype, layout, x.requires_grad, x.is_cuda)


def _reduce_lazy_tensor(x: Any) -> Any:
    tensor = torch_memory.unwrap(x)
    return NotImplemented if tensor is x else (_same, (tensor,))


def _same(value: Any) -> Any:
    return value


def _tensor(memory: memoryview, dtype: Any, layout: Any, requires_grad: bool, on_gpu: bool) -> Any:
    shape, axes = layout
    x = sys.modules["torch"].frombuffer(memory.obj, dtype=dtype).view(shape).permute(axes).detach()
    if on_gpu:
        worker = _native.current.worker
        x = x.to(worker.device if worker else "cuda")
    return x.requires_grad_(requires_grad)


def _jax_array(x: np.ndarray[Any, Any]) -> Any:
    import jax

    if (made := jax.numpy.asarray(x)).dtype != x.dtype:
        raise TypeError(f"JAX here would turn {x.dtype} into {made.dtype}; set JAX_ENABLE_X64=1")
    return made
