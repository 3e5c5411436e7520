"""From torch 2.16: a Backend, which serves the devices that it is asked for."""

import dataclasses
import uuid
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import rankwise
from rankwise._arrays import torch_internals
from rankwise._core.group import handle_of
from rankwise._torch import lazy_views, wrapped_work
from rankwise._torch.executor import Executor
from rankwise._torch.meeting import GLOO, Meeting
from rankwise._torch.methods import Methods
from rankwise._torch.no_dynamo import no_dynamo


@no_dynamo
class Backend(Methods, dist.BackendBase):
    supports_splitting = supports_shrinking = supports_reconfigure = True
    _origin: dist.Store | None = None

    def __init__(self, meeting: Meeting, connect: bool = True) -> None:
        """Without `connect`, the group forms only in reconfigure()."""
        dist.BackendBase.__init__(self, meeting.rank, meeting.size)
        lazy_views.guard()
        wrapped_work.pass_on("is_success", "exception")
        self.backend_name = meeting.backend_name
        self.executor = Executor(torch_internals.finished_work_class())
        self._meeting = meeting
        self._reconfigure_handle = uuid.uuid4().hex
        self._derived: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
        self._set_options(meeting.timeout)
        self._collective = self._message = _refuse_unconnected
        if connect:
            self._connect(meeting)

    @classmethod
    def of(cls, meeting: Meeting, connect: bool = True) -> "Backend":
        """Makes an instance of this class, even if its constructor takes Gloo's arguments."""
        made: Backend = cls.__new__(cls)
        Backend.__init__(made, meeting, connect)
        return made

    def _connect(self, meeting: Meeting) -> None:
        self.executor.connect(meeting)
        self._collective, self._message = self.executor.collective, self.executor.message

    def _set_options(self, timeout: timedelta) -> None:
        self._options = torch_internals.backend_options(self.backend_name, timeout)
        self._options.global_ranks_in_group = self._meeting.torch_ranks
        self._options.group_name = self._meeting.group_name

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        """torch's flight recorder files calls under this name, and by default dumps only Gloo's."""
        return GLOO

    def set_timeout(self, timeout: timedelta) -> None:
        if self.executor.is_connected:
            super().set_timeout(timeout)
        self._set_options(timeout)

    _set_default_timeout = set_timeout

    def get_error(self) -> Any:
        failed = self.executor.is_connected and handle_of(self.executor.group).failed()
        return torch_internals.error_type("COMM_ERROR" if failed else "SUCCESS")

    def eager_connect_single_device(self, device: torch.device) -> None:
        if self.executor.is_connected:
            self.executor.bind(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have nothing to do for it."""

    def _derive(self, store: dist.Store, meeting: Meeting) -> "Backend":
        """torch asks once for each device, with the same store, and keeps only the first answer."""
        if (made := self._derived.get(id(store))) is None:
            made = self._derived[id(store)] = self.of(meeting)
            made._origin = store  # While it lives, no other store has that id.
        return made

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        parent, timeout = self.executor, torch_internals.timeout_of(opts)
        return self._derive(
            store, parent.meeting.split(parent.group, store, ranks, opts.group_name, timeout)
        )

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "Backend":
        # The name in the options is that of each side's own group.
        timeout = torch_internals.timeout_of(opts)
        return self._derive(store, Meeting(store, rank, size, timeout, self.backend_name, "merged"))

    def get_reconfigure_handle(self) -> str:
        return self._reconfigure_handle

    def reconfigure(self, opts: Any) -> Any:
        """Forms the group anew, with the processes whose handles are given."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._reconfigure_handle not in handles:
            raise ValueError("the handles to reconfigure with lack this rank's own")
        place = handles.index(self._reconfigure_handle), len(handles)
        if place != (self.rank(), self.size()):
            raise ValueError(
                f"this is rank {self.rank()} of {self.size()}, and would become rank {place[0]} of "
                f"{place[1]}, but torch lets no backend in Python change those. List the handles "
                "in the order of the ranks, or use rankwise.torch.shrink() or an elastic loop"
            )
        if self.executor.is_connected:
            self.executor.group.abort("reconfigured it")
        timeout = torch_internals.timeout_of(self._options)
        meeting = dataclasses.replace(
            self._meeting,
            store=dist.PrefixStore(f"reconfigure {opts.uuid}/", self._meeting.store),
            timeout=opts.timeout or timeout,
            group_name=f"reconfigured {opts.uuid}",
            world=None,
            formed=None,
        )
        self._connect(meeting)
        self.set_timeout(timeout)
        return torch_internals.finished_work_class()([])


def _refuse_unconnected(*_: object) -> Any:
    raise rankwise.Error("the group was made with enable_reconfigure=True; reconfigure it first")
