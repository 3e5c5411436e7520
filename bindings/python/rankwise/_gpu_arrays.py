"""Arrays in GPU memory, and what differs between the libraries that make them."""

import math
import sys
from typing import Any

from rankwise import _native

CUDA_MEMORY = (2, 13)
"""DLPack's numbers for device memory and managed memory."""

_LEGACY_STREAM = 1
"""CUDA calls it 0 too, which DLPack forbids."""


class Library:
    """Any producer of DLPack. Its arrays are used on the default stream."""

    has_streams = True
    """Whether the library's later work on a result waits for `stream`."""

    def stream(self, device: int) -> int:
        return 0

    def export(self, x: Any) -> _native.GpuMemory:
        stream = self.stream(x.__dlpack_device__()[1])
        try:
            capsule = x.__dlpack__(stream=stream or _LEGACY_STREAM, max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = x.__dlpack__(stream=stream or _LEGACY_STREAM)
        return _native.GpuMemory(capsule, stream)

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(
                f"cannot make a new {type(like).__name__}; pass contiguous arrays, and `out`"
            )
        return like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source


class _Torch(Library):
    def stream(self, device: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def export(self, x: Any) -> _native.GpuMemory:
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(x)
        return _native.GpuMemory(capsule, self.stream(x.get_device()))

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        return like.new_empty(shape)

    def assign(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())


class _CuPy(Library):
    def stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, like.dtype)

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source


class _Jax(Library):
    has_streams = False

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        # The copy has memory of its own, which no cached constant shares.
        return super().empty(like, shape).copy()


OTHER, TORCH, CUPY, JAX = Library(), _Torch(), _CuPy(), _Jax()


class GpuView:
    """What a plan needs to know of an array, under NumPy's names."""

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
        made = GpuView(self.library.empty(self.array, shape), self.library)
        made.memory.writable = True  # Even JAX's, since nobody else has seen it.
        return made

    def contiguous(self) -> "GpuView":
        if self.memory.contiguous:
            return self
        copy = self.new(self.shape)
        self.library.assign(copy.array, self.array)
        return copy
