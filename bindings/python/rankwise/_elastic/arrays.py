"""Copies of the arrays in a state, for each library's kind of array."""

import dataclasses
import functools
import sys
from typing import Any

import numpy as np


class Kind:
    """Arrays with NumPy's methods: its own, and CuPy's."""

    def copy(self, x: Any) -> Any:
        return x.copy(order="K")

    def fits(self, target: Any, x: Any) -> bool:
        """Whether `assign` can give `target` exactly the contents of `x`."""
        cls: type = type(target)
        if kind_of(cls) is not self or (target.shape, target.dtype) != (x.shape, x.dtype):
            return False
        return bool(getattr(getattr(target, "flags", None), "writeable", True))

    def assign(self, target: Any, x: Any) -> None:
        target[...] = x

    def memory(self, x: Any) -> int:
        """Returns a number that all views of one allocation have in common."""
        while (base := getattr(x, "base", None)) is not None:
            x = base
        return id(x)

    def traits(self, x: Any) -> Any:
        """What a copy does not keep, and `revive` needs."""

    def revive(self, x: Any, traits: Any) -> Any:
        """Returns a new array for the program, from a copy."""
        return self.copy(x)


class _Jax(Kind):
    """These cannot be written to, but a jitted function may take one over and delete it."""

    def copy(self, x: Any) -> Any:
        return x.copy()

    def fits(self, target: Any, x: Any) -> bool:
        return False


class _Torch(Kind):
    def copy(self, x: Any) -> Any:
        return x.detach().clone()

    def fits(self, target: Any, x: Any) -> bool:
        if not super().fits(target, x) or target.layout != x.layout or target.grad_fn is not None:
            return False
        if x.layout != sys.modules["torch"].strided or x.is_quantized or target.is_inference():
            return False
        # torch refuses to write to an expanded tensor, whose elements share memory.
        is_writable = target.is_contiguous() or _has_own_elements(target)
        return bool(is_writable and target.device.type == x.device.type)

    def assign(self, target: Any, x: Any) -> None:
        target.detach().copy_(x)

    def memory(self, x: Any) -> int:
        is_dense = x.layout == sys.modules["torch"].strided
        return (is_dense and x.untyped_storage().data_ptr()) or id(x)

    def traits(self, x: Any) -> Any:
        return type(x) is not sys.modules["torch"].Tensor, x.requires_grad

    def revive(self, x: Any, traits: Any) -> Any:
        is_parameter, requires_grad = traits
        if is_parameter:
            return sys.modules["torch"].nn.Parameter(x.clone(), requires_grad)
        return x.clone().requires_grad_(requires_grad)


def _has_own_elements(x: Any) -> bool:
    return all(stride or size == 1 for stride, size in zip(x.stride(), x.shape, strict=True))


_PLAIN, _JAX, _TORCH = Kind(), _Jax(), _Torch()


@functools.lru_cache(maxsize=256)
def kind_of(cls: type) -> Kind | None:
    """Returns None for what is not an array, and for subclasses, which pickle knows better."""
    torch = sys.modules.get("torch")
    if cls in (np.ndarray, np.memmap, getattr(sys.modules.get("cupy"), "ndarray", None)):
        return _PLAIN
    if torch is not None and cls in (torch.Tensor, torch.nn.Parameter):
        return _TORCH
    if torch is not None and issubclass(cls, torch.Tensor) and hasattr(cls, "full_tensor"):
        raise TypeError(
            f"a {cls.__name__} is sharded, so the part of a lost rank would be gone; the state "
            "must be whole on every rank"
        )
    return _JAX if cls.__name__ == "ArrayImpl" and cls.__module__.startswith("jax") else None


def is_array(x: Any) -> bool:
    cls: type = type(x)
    return kind_of(cls) is not None and not (isinstance(x, np.ndarray) and x.dtype.hasobject)


def memory_of(x: Any) -> int:
    return _kind(x).memory(x)


@dataclasses.dataclass(slots=True)
class SavedArray:
    """The contents of one array at a commit."""

    target: Any
    """The program's array, to which the contents go back."""
    traits: Any
    contents: Any = None

    @classmethod
    def of(cls, x: Any) -> "SavedArray":
        """Copies nothing yet."""
        return cls(x, _kind(x).traits(x))

    def fill(self, spare: Any) -> None:
        """Copies the array, into `spare` if that fits."""
        kind = _kind(self.target)
        if kind.fits(spare, self.target):
            kind.assign(spare, self.target)
            self.contents = spare
        else:
            self.contents = kind.copy(self.target)

    def memory(self) -> int:
        """Returns `memory_of` the program's array, or of the one that will be made."""
        return memory_of(self.contents if self.target is None else self.target)

    def restore(self) -> Any:
        """Returns the program's array with its old contents, or else a new one."""
        kind = _kind(self.contents)
        if kind.fits(self.target, self.contents):
            kind.assign(self.target, self.contents)
        else:
            self.target = kind.revive(self.contents, self.traits)
        return self.target


def _kind(x: Any) -> Kind:
    cls: type = type(x)
    kind = kind_of(cls)
    assert kind is not None
    return kind
