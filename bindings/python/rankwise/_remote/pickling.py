"""Objects as the parts of a message: a pickle, and then the memory of each array in it."""

import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rankwise import _world

Parts = list[bytes | memoryview]
Reducers = Mapping[type, Callable[[Any], Any]]

_own_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
_received_classes: "weakref.WeakSet[type]" = weakref.WeakSet()


def dumps(value: Any, shared: Collection[str] = (), reducers: Reducers | None = None) -> Parts:
    """`shared` names what the receiver's `__main__` has too. The rest of ours travels by value."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.shared, pickler.reducers = shared, reducers or {}
    pickler.dump(value)
    return [file.getvalue(), *(buffer.raw() for buffer in buffers)]


def loads(parts: Sequence[bytes | memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    shared: Collection[str]
    reducers: Reducers

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or isinstance(value, type):
            return self._reduce_definition(value)
        if kind is np.ndarray:
            return _reduce_array(value)
        if kind in self.reducers:
            return self.reducers[kind](value)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            return _reduce_tensor(value)
        if kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax"):
            return _jax_array, (np.asarray(value),)
        return NotImplemented

    def _reduce_definition(self, value: Any) -> Any:
        if self.shared and value.__module__ == "__main__":
            path = value.__qualname__.split(".")
            found = functools.reduce(lambda at, name: getattr(at, name, None), path, _main())
            if path[0] in self.shared and found is value:
                return NotImplemented
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if value not in _received_classes:
            _own_classes.add(value)
        return (*reduced[:5], functools.partial(_fill_class, reduced[5]))


def _main() -> Any:
    return sys.modules["__main__"]


def _fill_class(fill: Callable[[type, Any], None], cls: type, state: Any) -> None:
    """A class that comes home would get copies of its methods, cut off from their globals."""
    if cls not in _own_classes:
        _received_classes.add(cls)
        fill(cls, state)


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
    flat = x.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided([x.numel()], [1])
    # Through DLPack, since numpy() would make the sender's tensor unresizable for good.
    memory: Any = np.from_dlpack(flat.view(torch.uint8))
    return _tensor, (
        pickle.PickleBuffer(memory),
        x.dtype,
        tuple(x.shape),
        x.requires_grad,
        x.is_cuda,
    )


def _tensor(memory: memoryview, dtype: Any, shape: Any, requires_grad: bool, on_gpu: bool) -> Any:
    x = sys.modules["torch"].frombuffer(memory.obj, dtype=dtype).view(shape).detach()
    if on_gpu:
        x = x.to(_world.here.worker.device if _world.here.worker else "cuda")
    return x.requires_grad_(requires_grad)


def _jax_array(x: np.ndarray[Any, Any]) -> Any:
    import jax

    return jax.numpy.asarray(x)
