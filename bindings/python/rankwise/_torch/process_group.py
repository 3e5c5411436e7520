"""Before torch 2.16: a ProcessGroup, since no Backend can be written in Python there.

It serves every device, and torch.distributed calls it without passing through the dispatcher. So it
also does what torch's own ProcessGroup does around a backend.
"""

import collections
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rankwise
from rankwise._arrays import torch_internals
from rankwise._torch.executor import Executor, Plan
from rankwise._torch.meeting import NAME, Meeting
from rankwise._torch.methods import Methods
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.work import Work


def _may_count_joiners(x: Tensor) -> bool:
    """Whether it could be the sum with which DDP's join() counts the active ranks. DDP hands that
    Work to C++, which would wait for ever unless something keeps the Python object alive.
    """
    if x.shape != (1,) or x.is_sparse or x.requires_grad:
        return False
    return bool(x.untyped_storage().nbytes() == x.element_size())


def _registered(work: Work) -> Work:
    if torch_internals.registers_eager_calls():
        work.register()
    return work


@no_dynamo
class ProcessGroup(Methods, dist.ProcessGroup):
    def __init__(self, meeting: Meeting) -> None:
        dist.ProcessGroup.__init__(self, meeting.rank, meeting.size)
        self.backend_name = meeting.backend_name
        self.executor = Executor(lambda outputs: Work((), outputs))
        self.executor.connect(meeting)
        self._name = self._description = ""
        self._kept: collections.deque[dist.Work] = collections.deque(maxlen=1024)

    def _collective(self, plan: Plan, arguments: Sequence[Any]) -> Any:
        work, options = self.executor.collective(plan, arguments), arguments[-1]
        if not options.asyncOp:
            return work
        if type(options) is dist.AllreduceOptions and _may_count_joiners(arguments[0][0]):
            self._kept.append(work)
        return _registered(work)

    def _message(self, message: rankwise.P2POp) -> Work:
        return _registered(self.executor.message(message))

    def split_group(
        self, ranks: list[int], timeout: timedelta | None = None, **details: Any
    ) -> Any:
        if self.rank() not in ranks:
            return None
        name, description = details.get("group_name") or "", details.get("group_desc") or ""
        parent = self.executor.meeting
        store = dist.PrefixStore(f"{name}/", parent.store)
        limit = timeout or parent.timeout
        made = ProcessGroup(parent.split(self.executor.group, store, ranks, name, limit))
        made._name, made._description = name, description
        return made

    # torch would get the following from C++ backends, and this group has none.

    def getBackendName(self) -> str:
        return NAME  # Under Gloo's name, DDP's C++ would look for torch's own class.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self.executor.meeting.store

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, torch takes a device for a C++ backend to hook into.
        ready = torch_internals.is_registered(self)
        return [torch.device("cpu"), torch.device("cuda")] if ready else []

    def _get_backend(self, device: torch.device) -> Any:
        return DeviceBackend(self, torch.device(device))

    def __repr__(self) -> str:
        return f"<torch ProcessGroup over {self.executor.group!r}>"


class DeviceBackend:
    """What torch's Python code asks of such a group's backend for one device."""

    supports_splitting = supports_shrinking = True
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = group
        # On a GPU, messages that cross must start together.
        self.supports_coalescing = device.type == "cuda"

    def __getattr__(self, name: str) -> Any:
        """The calls, the name and the timeout are the group's."""
        return getattr(self._group, name)

    @property
    def options(self) -> Any:
        timeout = timedelta(seconds=self._group.executor.group.timeout)
        return torch_internals.backend_options(self._group.backend_name, timeout)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.bound_device_id = device
        self._group.executor.bind(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have nothing to do for it."""

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False
