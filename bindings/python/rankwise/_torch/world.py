"""Makes torch's world anew, over a native group with other members.

No group of torch's can change its rank or size. So the native group shrinks or grows, torch's
groups are destroyed, and init_process_group makes a world that takes the new native group as it is.
"""

import contextlib
import dataclasses
import itertools
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import rankwise
from rankwise import _native
from rankwise._arrays import torch_internals
from rankwise._core import losses
from rankwise._core.group import handle_of, wrap
from rankwise._torch import ddp, meeting
from rankwise._torch.executor import Executor
from rankwise._torch.group_store import GroupStore
from rankwise._torch.methods import Methods, executors_of

_MOST_FUTILE_SHRINKS = 3


def executor_of_world() -> Executor:
    if not dist.is_initialized():
        raise ValueError("torch has no default group; call dist.init_process_group() first")
    executors = set(executors_of(dist.group.WORLD).values())
    if len(executors) != 1:
        raise ValueError(
            f'torch\'s world has the backend "{dist.get_backend()}", so it cannot change its '
            'members. Make it with "rankwise", or set RANKWISE_REPLACE_GLOO=1 if it asks for "gloo"'
        )
    executor = executors.pop()
    if not executor.is_connected:
        raise ValueError("the group was made with enable_reconfigure=True; reconfigure it first")
    return executor


def handles_in_torch() -> list[_native.Handle]:
    """Returns the native groups behind all the groups that torch knows of."""
    executors = {
        each for group in torch_internals.groups() for each in executors_of(group).values()
    }
    return [handle_of(each.group) for each in executors if each.is_open()]


@dataclasses.dataclass
class World:
    """The settings of torch's world, which pass from one to the next."""

    backend: str | None
    timeout: timedelta
    device: Any
    follows_default: bool
    """Whether rankwise's default group is the one that changes, and torch's is made from it."""

    @classmethod
    def current(cls) -> "World":
        executor, backend = executor_of_world(), dist.get_backend()
        return cls(
            None if backend == dist.Backend.UNDEFINED else backend,
            timedelta(seconds=executor.group.timeout),
            dist.group.WORLD.bound_device_id,
            executor.meeting.follows_default and _native.current.group is not None,
        )

    @property
    def leader(self) -> rankwise.Group:
        """The native group that shrinks and grows."""
        return _native.default_group() if self.follows_default else executor_of_world().group

    def shrink(self, timeout: float | None = None) -> None:
        handles = [handle_of(self.leader), *handles_in_torch()]
        # Ranks may be waiting for this one in groups that have lost nobody.
        if any(each.failed() for each in handles):
            losses.interrupt(handles, "it shrinks torch's world")
        self.replace(handles[0].shrink(timeout), timeout)

    def replace(self, leader: _native.Handle, timeout: float | None = None) -> None:
        """Collective on `leader`. Ranks that are lost meanwhile are left out."""
        futile = itertools.count(1)
        default = handle_of(self.leader) if self.follows_default else None
        while True:
            try:
                own = leader.split(0, None) if self.follows_default else leader
                assert own is not None
                store = GroupStore(wrap(own))
                break
            except rankwise.Error as error:
                losses.interrupt([leader], str(error).partition("\n")[0])
                old, leader = leader, leader.shrink(timeout)
                old.close(False)
                if leader.size == old.size and next(futile) == _MOST_FUTILE_SHRINKS:
                    raise
        if default is not None and default.id != leader.id:
            _native.set_default_group(leader)
            default.close(False)
        self._install(own, store)

    def _install(self, handle: _native.Handle, store: GroupStore) -> None:
        is_first, hook = not dist.is_initialized(), sys.excepthook
        if not is_first:
            _destroy()
        _stores.append(store)
        with meeting.taking(handle):
            dist.init_process_group(
                self.backend,
                timeout=self.timeout,
                world_size=handle.size,
                rank=handle.rank,
                store=store,
                device_id=self.device,
            )
        if not is_first:
            sys.excepthook = hook  # torch would put one more rank before each line of a traceback.


_stores: list[GroupStore] = []


def _destroy() -> None:
    models = ddp.in_use()
    for handle in handles_in_torch():
        handle.close(False)
    # Shutting down another library's backend could wait for a rank that is gone.
    for group in torch_internals.groups():
        for backend in () if isinstance(group, Methods) else _other_backends(group):
            with contextlib.suppress(RuntimeError):
                backend.abort()
    dist.destroy_process_group()
    for model in models:
        ddp.retire(model)
    while _stores:
        _stores.pop().close()


def _other_backends(group: Any) -> list[Any]:
    backends = torch_internals.backends_of(group).values()
    return [each for each in backends if not isinstance(each, Methods)]
