"""What torch's Python code asks of a group's backend for one device."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

NAME = "rankwise"


def _base() -> Any:
    """Newer versions of torch require their own Backend class. Older ones cannot derive from it."""
    try:
        type("Trial", (c10d.Backend,), {})(0, 1)
    except TypeError:
        return type("Base", (), {"__init__": lambda *_: None})
    return c10d.Backend


class Backend(_base()):  # type: ignore[misc]
    supports_splitting = True
    supports_shrinking = supports_time_estimate = _supports_time_estimate = False
    supports_coalescing = False
    options = None

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        # On a GPU, messages that cross must start together.
        self.supports_coalescing = device.type == "cuda"

    def name(self) -> str:
        return NAME

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.bind(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have nothing to do for it."""

    def _set_sequence_number_for_group(self) -> None:
        """A group numbers its own calls."""

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False
