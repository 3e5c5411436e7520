"""What a state does with the objects in it, other than arrays, to restore them in place."""

import array
import collections
import dataclasses
import random
import sys
import types
from typing import Any

import numpy as np


def is_stateful(x: Any) -> bool:
    """Whether the object saves and loads its own state. Such an object is never copied."""
    return hasattr(type(x), "state_dict") and hasattr(type(x), "load_state_dict")


def load(x: Any, saved: tuple[Any]) -> None:
    """The state dict comes in a tuple, since pickle would not pass on a None."""
    x.load_state_dict(saved[0])


def clear_gradients(x: Any) -> None:
    """An interrupted backward pass leaves gradients behind, to which the next one would add."""
    if (torch := sys.modules.get("torch")) is None:
        return
    if isinstance(x, torch.nn.Module | torch.optim.Optimizer):
        x.zero_grad(set_to_none=True)
    elif isinstance(x, torch.Tensor) and x.is_leaf:
        x.grad = None


def refill(old: Any, new: Any) -> Any:
    """Gives `old` the contents of its copy `new` and returns it, or returns `new` if it cannot."""
    kind = type(old)
    if old is new or kind is not type(new) or is_stateful(old):
        return new
    if isinstance(old, list | bytearray | array.array):
        old[:] = new
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)  # On an empty Counter too, this sets the counts.
    elif isinstance(old, collections.deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, np.random.Generator):
        if type(old.bit_generator) is not type(new.bit_generator):
            return new
        old.bit_generator.state = new.bit_generator.state
    elif isinstance(old, random.Random):
        old.setstate(new.getstate())
    elif kind in (np.random.RandomState, getattr(sys.modules.get("torch"), "Generator", None)):
        old.set_state(new.get_state())
    elif not _is_record(old):
        return new
    if hasattr(old, "__dict__"):
        vars(old).clear()
        vars(old).update(vars(new))
    return old


def _is_record(x: Any) -> bool:
    if hasattr(x, "__slots__"):
        return False
    return dataclasses.is_dataclass(type(x)) or isinstance(x, types.SimpleNamespace)
