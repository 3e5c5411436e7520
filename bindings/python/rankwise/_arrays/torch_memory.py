"""Checks and holds the memory of torch's tensors, as torch's dispatcher would for its own calls."""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from rankwise import _native
from rankwise._arrays.torch_internals import can_swap_memory, is_lazy_result, swap_memory


@functools.cache
def enable_fast_path() -> None:
    """Lets native/fast_path.cpp take plain tensors, if this torch has DLPack's interface for C."""
    torch = sys.modules["torch"]
    if (api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is not None:
        bump = torch.autograd.graph.increment_version
        _native.accept_tensors(api, torch.Tensor, torch.nn.Parameter, bump)


def unwrap(x: Any) -> Any:
    """Waits for the lazy result of a functional collective, and returns the tensor inside it."""
    return x.wait() if is_lazy_result(x) else x


def export(x: Any) -> tuple[Any, Any]:
    """Returns a DLPack capsule, and the storage in which all of its elements lie."""
    try:
        # Unlike __dlpack__, this takes parameters as they are, and is several times faster.
        capsule = sys.modules["torch.utils.dlpack"].to_dlpack(x)
        storage = x.untyped_storage()
        if _native.lies_in(capsule, storage.data_ptr(), storage.nbytes()):
            return capsule, storage
        problem = "its storage has been freed, or is too small for its shape"
    except (BufferError, RuntimeError) as error:
        problem = str(error)
    if hasattr(x, "__tensor_flatten__"):
        problem = f"a {type(x).__name__} wraps other tensors; pass one of those"
    raise TypeError(f"only a plain dense tensor with memory of its own can be sent: {problem}")


def mark_written(x: Any) -> None:
    """Bumps the tensor's version, so that autograd raises if it has saved the old values."""
    sys.modules["torch.autograd.graph"].increment_version(x)


class StorageHold:
    """The base of a tensor's NumPy view. The tensor may be given another storage during a call,
    as `model.half()` does, so it is not enough to keep the tensor alive.
    """

    __slots__ = ("_lock", "_storage")

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def lock(self) -> None:
        """Also keeps a resize from freeing the memory, for as long as this object lives."""
        self._lock = _ResizeLock.of(self._storage)


def lock_storages(arrays: Iterable[Any], pending: _native.PendingCall | None = None) -> None:
    """Keeps the program from resizing the tensors behind these views while an async call uses them.

    `pending` is that call, if it has started. A short message has often finished by then.
    """
    if "torch" not in sys.modules or (pending is not None and pending.done()):
        return
    for each in arrays:
        base: object = each.base if type(each) is np.ndarray else None
        if isinstance(base, StorageHold):
            base.lock()
        elif type(each) is list:
            lock_storages(each)


class _ResizeLock:
    """Owns a storage's memory until it is dropped. The storage meanwhile has an alias of the same
    memory, which torch refuses to resize, and a _LockedResize in place of its method `resize_`.
    """

    __slots__ = ("__weakref__", "_owner", "_resize", "_storage")

    @classmethod
    def of(cls, storage: Any) -> "_ResizeLock | None":
        if type(resize := storage.resize_) is _LockedResize:
            return resize.lock()
        # Under an alias, torch would not see that memory is shared with other processes.
        movable = can_swap_memory(storage) and not storage.is_shared()
        return cls(storage) if movable and storage.resizable() and storage.nbytes() else None

    def __init__(self, storage: Any) -> None:
        self._storage, self._owner = storage, storage[:]
        swap_memory(storage, self._owner)
        self._resize = storage.resize_ = _LockedResize(storage, weakref.ref(self))

    def __del__(self) -> None:
        storage = self._storage
        if storage.data_ptr() == self._owner.data_ptr():
            swap_memory(storage, self._owner)
        if storage.resize_ is self._resize:
            del storage.resize_


class _LockedResize:
    __slots__ = ("_storage", "lock")

    def __init__(self, storage: Any, lock: "weakref.ref[_ResizeLock]") -> None:
        self._storage, self.lock = storage, lock

    def __call__(self, size: int) -> Any:
        storage = self._storage
        if size == 0:
            # Sharded models free a storage this way. The call keeps the memory until it ends.
            swap_memory(storage, type(storage)(0, device=storage.device))
            del storage.resize_
        elif size != storage.nbytes():
            raise RuntimeError("an async call is using this storage; wait for it first")
        return storage
