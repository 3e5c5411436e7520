"""Views any array as a NumPy array or a GpuView, and converts results back to the caller's type."""

import functools
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from rankwise import _native
from rankwise._arrays import dlpack, gpu_arrays, torch_memory
from rankwise._arrays.gpu_arrays import GpuView

Array = np.ndarray[Any, np.dtype[Any]]
View = Array | GpuView

NUMPY, TORCH, JAX, NUMBER, SCALAR = "numpy", "torch", "jax", "number", "scalar"
"""The families of values. A result belongs to the family of the input."""

IMMUTABLE = frozenset({JAX, NUMBER, SCALAR})
"""The families for which a call gives a new value, where it would work in place."""

_NUMBER_TYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def view(x: Any) -> tuple[View, str]:
    """Returns an array over the memory of `x`, and the family of `x`."""
    if type(x) is np.ndarray:
        return x, NUMPY
    cls: type = type(x)
    return _viewer_for(cls)(x)


def view_output(x: Any, name: str) -> View:
    array, family = view(x)
    if family in IMMUTABLE:
        raise TypeError(f"{name} is a {type(x).__name__}, which cannot be written to")
    if family == TORCH:
        torch_memory.mark_written(x)
    return array


def empty(shape: tuple[int, ...], like: View) -> View:
    return like.new(shape) if isinstance(like, GpuView) else np.empty(shape, like.dtype)


def restore(array: View, family: str) -> Any:
    """Converts a new result to that family."""
    if isinstance(array, GpuView):
        return array.array
    if family == TORCH:
        torch = importlib.import_module("torch")
        if array.dtype.names is None:
            return torch.from_numpy(array)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, _native.dtype_name(array.dtype)))
    if family == JAX:
        return importlib.import_module("jax.numpy").asarray(array)
    if array.ndim == 0 and family != NUMPY:
        return array.item() if family == NUMBER else array[()]
    return array


def as_sent(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of the bytes that travel: numbers go in native byte order."""
    return dtype if dtype.isnative or not _native.is_number(dtype) else dtype.newbyteorder("=")


@functools.lru_cache(maxsize=256)
def label(dtype: np.dtype[Any], shape: tuple[int, ...], family: str) -> Array:
    """Describes an array to a rank that has only its bytes."""
    registered = dtype.isbuiltin == 2  # By a package, so that only its name identifies it.
    layout = dtype.name if registered else np.lib.format.dtype_to_descr(dtype)
    return np.frombuffer(json.dumps([registered, layout, shape, family]).encode(), np.uint8)


def read_label(description: Array) -> tuple[np.dtype[Any], list[int], str]:
    registered, layout, shape, family = json.loads(description.tobytes())
    dtype = _registered(layout) if registered else np.lib.format.descr_to_dtype(layout)
    return dtype, shape, family


def unlabel(description: Array, data: Array) -> Any:
    dtype, shape, family = read_label(description)
    return restore(data.view(dtype).reshape(shape), family)


def _registered(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


@functools.lru_cache(maxsize=256)
def _viewer_for(cls: type) -> Callable[[Any], tuple[View, str]]:
    def derives_from(module: str, name: str) -> bool:
        # An instance can exist only once its library is imported.
        return issubclass(cls, getattr(sys.modules.get(module), name, ()))

    if derives_from("numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass x.filled(), or its data and mask")
    if issubclass(cls, np.ndarray):
        return lambda x: (np.asarray(x), NUMPY)
    if issubclass(cls, np.generic):
        return lambda x: (np.asarray(x), SCALAR)
    if issubclass(cls, tuple(_NUMBER_TYPES)):
        return _view_number
    if derives_from("torch", "Tensor"):
        torch_memory.enable_fast_path()
        return view_tensor
    if derives_from("cupy", "ndarray"):
        return lambda x: (GpuView(x, gpu_arrays.CUPY), NUMPY)
    return _view_other


class _TooLarge(OverflowError, ValueError):
    """A bad argument, and also what Python raises for an int that does not fit."""


def _view_number(x: complex) -> tuple[Array, str]:
    dtype = next(dtype for cls, dtype in _NUMBER_TYPES.items() if isinstance(x, cls))
    try:
        return np.array(x, dtype), NUMBER
    except OverflowError:
        raise _TooLarge(f"{x} does not fit in 64 bits; use a float, or an object call") from None


def view_tensor(x: Any) -> tuple[View, str]:
    if type(x) is not sys.modules["torch"].Tensor:
        x = torch_memory.unwrap(x)
    is_cpu = x.is_cpu
    if not is_cpu and not x.is_cuda:
        raise ValueError(f"the tensor is on {x.device}; move it to the CPU or a CUDA GPU first")
    capsule, storage = torch_memory.export(x)
    if x.is_conj() or x.is_neg():
        raise ValueError(
            "the tensor is a lazily conjugated or negated view, whose memory holds other values; "
            "call resolve_conj() and resolve_neg() first"
        )
    if not is_cpu:
        return GpuView(x, gpu_arrays.TORCH), TORCH
    return _native.view_dlpack(capsule, torch_memory.StorageHold(storage)), TORCH


def _view_other(x: Any) -> tuple[View, str]:
    if isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            "the array is being traced by jit, grad, vmap or the like, and has no memory. Call "
            "rankwise.jax.all_reduce and the other functions of rankwise.jax there"
        )
    if isinstance(x, getattr(sys.modules.get("jax"), "Array", ())):
        devices = cast(Any, x).devices()
        if all(device.platform != "gpu" for device in devices):
            return np.asarray(x), JAX
        if len(devices) > 1:
            raise ValueError("the array is spread over several GPUs; pass this rank's shard")
        return GpuView(x, gpu_arrays.JAX), JAX
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in gpu_arrays.CUDA_MEMORY:
        return GpuView(x, gpu_arrays.OTHER), NUMPY
    try:
        return np.asarray(memoryview(x)), NUMPY
    except TypeError:
        if not hasattr(x, "__dlpack__"):
            raise TypeError(
                f"expected an array or a number, not {type(x).__name__}; convert it with "
                "numpy.asarray, or use a call for objects, such as broadcast_object"
            ) from None
    capsule = dlpack.export(x)
    array = _native.view_dlpack(capsule, capsule)
    if dlpack.may_be_immutable(capsule):
        array.setflags(write=False)
    return array, NUMPY
