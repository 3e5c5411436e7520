"""Exports any array through DLPack, and finds out whether its memory may be written."""

import functools
import sys
from typing import Any

import numpy as np

from rankwise import _native


def export(x: Any, **options: Any) -> Any:
    try:
        return x.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # A producer from before DLPack 1.0.
        return x.__dlpack__(**options)


def may_be_immutable(capsule: Any) -> bool:
    """Before DLPack 1.0 a capsule had no read-only flag, and JAX and TensorFlow put immutable
    arrays in such capsules. NumPy and torch never do, and a capsule's deleter shows its maker.
    """
    deleter = _native.legacy_deleter(capsule)
    if deleter is None or deleter == _numpy_deleter():
        return False
    return "torch" not in sys.modules or deleter != _torch_deleter()


@functools.cache
def _numpy_deleter() -> int | None:
    return _native.legacy_deleter(np.empty(1).__dlpack__())


@functools.cache
def _torch_deleter() -> int | None:
    torch = sys.modules["torch"]
    return _native.legacy_deleter(torch.utils.dlpack.to_dlpack(torch.empty(1, device="cpu")))
