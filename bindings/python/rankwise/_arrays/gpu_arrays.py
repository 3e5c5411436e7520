"""Arrays in GPU memory, and what differs between the libraries that make them."""

import math
import sys
from typing import Any

from rankwise import _native
from rankwise._arrays import dlpack

CUDA_MEMORY = (2, 13)
"""DLPack's numbers for device memory and managed memory."""

_LEGACY_STREAM = 1
"""DLPack's number for the default stream. CUDA also calls it 0, which DLPack forbids."""


class Library:
    """Any producer of DLPack. Its arrays are used on the default stream."""

    has_streams = False
    """Whether the library's later work on a result waits for `stream`. If not, the host waits.

    DLPack orders the consumer after the producer, and has no way to order the producer after us.
    """

    has_immutable_arrays = True

    def stream(self, device: int) -> int:
        return 0

    def export(self, x: Any) -> _native.GpuMemory:
        stream = self.stream(x.__dlpack_device__()[1])
        capsule = dlpack.export(x, stream=stream or _LEGACY_STREAM)
        memory = _native.GpuMemory(capsule, stream)
        if self.has_immutable_arrays and dlpack.may_be_immutable(capsule):
            memory.writable = False
        return memory

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(
                f"cannot make a new {type(like).__name__}; pass contiguous arrays, and `out`"
            )
        return like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source


class _Torch(Library):
    has_streams = True

    def stream(self, device: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def export(self, x: Any) -> _native.GpuMemory:
        # The alias holds the storage, even if `x` is given another one.
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(x.detach())
        return _native.GpuMemory(capsule, self.stream(x.get_device()))

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        return like.new_empty(shape)

    def assign(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())


class _CuPy(Library):
    has_streams = True
    has_immutable_arrays = False

    def stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, like.dtype)

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source


class _Jax(Library):
    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        # JAX would make the array on its default GPU first, and reserve most of that GPU's memory.
        with sys.modules["jax"].default_device(next(iter(like.devices()))):
            # The copy has memory of its own, which no cached constant shares.
            return super().empty(like, shape).copy()


OTHER, TORCH, CUPY, JAX = Library(), _Torch(), _CuPy(), _Jax()


class GpuView:
    """A GPU array with NumPy's attribute names, so that one plan serves both kinds of memory."""

    __slots__ = ("array", "dtype", "library", "memory", "ndim", "shape", "size")

    def __init__(self, array: Any, library: Library) -> None:
        self.array = array
        self.library = library
        self.memory = library.export(array)
        self.shape = self.memory.shape
        self.dtype = self.memory.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def new(self, shape: tuple[int, ...]) -> "GpuView":
        """An uninitialised array of the same kind and dtype, on the same GPU."""
        return self._view_new(self.library.empty(self.array, shape))

    def contiguous(self) -> "GpuView":
        if self.memory.contiguous:
            return self
        copy = self.library.empty(self.array, self.shape)
        self.library.assign(copy, self.array)
        return self._view_new(copy)  # Only an export made now orders the call after the copying.

    def require_writable(self) -> None:
        if not self.memory.writable or self.memory.repeats:
            raise ValueError(
                "the array is read-only or its elements overlap in memory, so it cannot take a "
                "result; pass a copy, or another `out`"
            )

    def stand_in(self, source: object) -> "GpuView":
        """Returns where a result for this array can arrive while `source` is still being read."""
        self.require_writable()
        overlaps = isinstance(source, GpuView) and source.memory.overlaps(self.memory)
        return self if self.memory.contiguous and not overlaps else self.new(self.shape)

    def _view_new(self, array: Any) -> "GpuView":
        made = GpuView(array, self.library)
        made.memory.writable = True  # Even JAX's, since nobody else has seen it.
        return made
