"""How the ranks of one of torch's groups form a native group."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import rankwise
from rankwise import _environment as env
from rankwise import _native
from rankwise._core.arguments import seconds
from rankwise._core.group import handle_of, nccl_of_wheel
from rankwise._core.world import in_elastic_call
from rankwise._torch.rendezvous import TorchStore

NAME, GLOO = "rankwise", "gloo"

DEFAULT_GROUP = "0"
_MOST_RANKS_IN_ID = 8

to_take: list[_native.Handle] = []


@contextlib.contextmanager
def taking(handle: _native.Handle) -> Iterator[None]:
    """The group that torch makes in the block takes this native group, and forms none."""
    to_take.append(handle)
    try:
        yield
    finally:
        to_take.clear()


@dataclasses.dataclass(frozen=True)
class Meeting:
    """As in torch, each group meets through a store of its own and outlives any other."""

    store: dist.Store
    rank: int
    size: int
    timeout: timedelta
    backend_name: str
    """The name by which the program asked for the backend: NAME or GLOO."""
    group_name: str = ""
    global_ranks: Sequence[int] = ()
    """The number by which errors name each rank. There are none if the group is a world."""
    torch_ranks: Sequence[int] = ()
    """Each rank's number in torch's world. Those differ once the world has changed its members."""
    world: rankwise.Group | None = None
    """The native group that has all of `global_ranks`, if there is one."""
    world_backend_name: str = ""
    formed: _native.Handle | None = None
    """The group's own native group, if that exists already."""
    follows_default: bool = False
    """Whether this is torch's world, made after a default group of ours with the same ranks."""

    @property
    def id(self) -> str:
        """The group's name in errors, such as "world[2,3]#4". It is the same on all ranks."""
        if self.group_name == DEFAULT_GROUP and not self.global_ranks:
            return "world"
        if not (ranks := list(self.global_ranks)):
            return self.group_name or "unnamed"
        listed = ranks if len(ranks) <= _MOST_RANKS_IN_ID else [ranks[0], "..", ranks[-1]]
        return f"world[{','.join(map(str, listed))}]#{self.group_name[:8]}"

    def form(self, device: torch.device | None = None) -> _native.Handle:
        """Collective. With a GPU, or in a world that has one, it connects to NCCL at once."""
        if self.formed is not None:
            self.formed.timeout = seconds(self.timeout)
            return self.formed
        is_like_world = device is None and self.backend_name == self.world_backend_name
        if self.world is not None and is_like_world and in_elastic_call.get():
            # It will not outlive the world. As a part of that, it also stops forming at a loss.
            ranks = {number: rank for rank, number in enumerate(self.world.global_ranks)}
            members = [ranks[number] for number in self.global_ranks]
            return handle_of(self.world).subgroup(members, seconds(self.timeout))
        is_default = self.id == "world"
        in_one_launch = is_default or bool(self.global_ranks)
        one_host = in_one_launch and env.LOCAL_WORLD_SIZE.read() == env.WORLD_SIZE.read() != ""
        first = self.global_ranks[0] if self.global_ranks else 0
        store = TorchStore(self.store, first, one_host)
        # Newcomers find torch's world by the port of torch's store.
        port = store.master_port() if is_default and not self.follows_default else None
        if port is None:
            return self._form(store, device)
        address = store.local_address().encode() if self.size == 1 else None
        return self._form(store, device, master_addr=address, master_port=port)

    def join(self, hosts: str, port: int, device: torch.device | None) -> _native.Handle:
        """Waits until the running world that began at that port admits this process."""
        return self._form(None, device, master_addr=hosts.encode(), master_port=port, join=True)

    def _form(self, store: Any, device: torch.device | None, **address: Any) -> _native.Handle:
        gpu = None if device is None else str(device)
        backend = "auto"
        if self.backend_name == GLOO:
            # Gloo takes CUDA tensors through host memory, and programs count on its using no NCCL.
            if env.BACKEND.read().lower() in ("", "auto", "nccl"):
                backend = "shm+tcp"
        elif gpu is None and self.world is not None and self.world.backend == "nccl":
            gpu = self.world.device
        return _native.form_independent_group(
            self.id.encode(errors="backslashreplace"),
            list(self.global_ranks),
            None if self.world is None else handle_of(self.world),
            self.id != "world",
            backend,
            self.rank,
            self.size,
            store,
            gpu,
            seconds(self.timeout),
            os.fsencode(nccl_of_wheel()),
            **address,
        )

    def split(
        self,
        parent: rankwise.Group,
        store: dist.Store,
        ranks: Sequence[int],
        name: str,
        timeout: timedelta,
    ) -> "Meeting":
        """The meeting of some `ranks` of this one's group, `parent`."""
        in_world = parent.global_ranks  # Each use of the property copies the list.
        in_torch = self.torch_ranks or range(self.size)
        return dataclasses.replace(
            self,
            store=dist.PrefixStore(f"{ranks[0]}/", store),  # Disjoint parts may get one store.
            rank=list(ranks).index(self.rank),
            size=len(ranks),
            global_ranks=[in_world[rank] for rank in ranks],
            torch_ranks=[in_torch[rank] for rank in ranks],
            world=parent if self.world is None or handle_of(self.world).closed() else self.world,
            group_name=name,
            timeout=timeout,
            formed=None,
            follows_default=False,
        )
