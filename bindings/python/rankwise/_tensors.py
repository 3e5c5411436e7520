"""The memory of torch's tensors, which calls use without passing through torch's dispatcher."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from rankwise import _native


def unwrap(x: Any) -> Any:
    """Waits for the lazy result of a functional collective, and returns the tensor inside it."""
    lazy = sys.modules.get("torch.distributed._functional_collectives")
    if lazy is not None and isinstance(x, lazy.AsyncCollectiveTensor):
        return x.wait()
    return x


def export(x: Any) -> tuple[Any, Any]:
    """Returns a DLPack capsule, and the storage in which all of its elements lie."""
    try:
        # Unlike __dlpack__, this takes parameters as they are, and is several times faster.
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(x)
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
    sys.modules["torch"].autograd.graph.increment_version(x)


class StorageHold:
    """The base of a tensor's NumPy view. The tensor may be given another storage during a call,
    as `model.half()` does, so it is not enough to keep the tensor alive.
    """

    __slots__ = ("_lock", "_storage")

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def lock(self) -> None:
        """Also keeps a resize from freeing the memory, for as long as this object lives."""
        storage = self._storage
        if (lock := _locks.get(id(storage))) is None and _ResizeLock.applies_to(storage):
            lock = _locks[id(storage)] = _ResizeLock(storage)
        self._lock = lock


def lock_storages(arguments: Iterable[Any]) -> None:
    """For the arguments of an async native call, during which the program goes on."""
    if "torch" not in sys.modules:
        return
    for each in arguments:
        if type(each) is list:
            lock_storages(each)
        elif type(hold := getattr(each, "base", None)) is StorageHold:
            hold.lock()


class _ResizeLock:
    """Owns a storage's memory until it is dropped. The storage meanwhile has an alias of the same
    memory, which torch refuses to resize.
    """

    @staticmethod
    def applies_to(storage: Any) -> bool:
        # Under an alias, torch would not see that memory is shared with other processes.
        movable = hasattr(storage, "_swap_data_ptr_") and not storage.is_shared()
        return bool(movable and storage.resizable() and storage.nbytes())

    def __init__(self, storage: Any) -> None:
        self._storage, self._owner = storage, storage[:]
        storage._swap_data_ptr_(self._owner)
        storage.resize_ = self._make_resize(storage)

    @staticmethod
    def _make_resize(storage: Any) -> Any:
        def resize_(size: int) -> Any:
            if size == storage.nbytes():
                return storage
            if size != 0:
                raise RuntimeError("an async call is using this storage; wait for it first")
            # Sharded models free a storage this way. The call keeps the memory until it ends.
            storage._swap_data_ptr_(type(storage)(0, device=storage.device))
            del storage.resize_
            _locks.pop(id(storage), None)
            return storage

        return resize_

    def __del__(self) -> None:
        storage = self._storage
        if _locks.get(id(storage), self) is self:
            _locks.pop(id(storage), None)
            vars(storage).pop("resize_", None)
        if storage.data_ptr() == self._owner.data_ptr():
            storage._swap_data_ptr_(self._owner)


_locks: "weakref.WeakValueDictionary[int, _ResizeLock]" = weakref.WeakValueDictionary()
