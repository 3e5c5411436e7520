"""How the ranks of one of torch's groups form a native group."""

import dataclasses
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import rankwise
from rankwise import _environment as env
from rankwise import _native
from rankwise._core.arguments import seconds
from rankwise._core.group import handle_of, nccl_of_wheel
from rankwise._torch.rendezvous import TorchStore

NAME, GLOO = "rankwise", "gloo"

_DEFAULT_GROUP = "0"
_MOST_RANKS_IN_ID = 8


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
    """Each rank's number in torch's world. There are none if the group is a world of its own."""
    world: rankwise.Group | None = None
    """The native group that has all of `global_ranks`, if there is one."""

    @property
    def id(self) -> str:
        """The group's name in errors, such as "world[2,3]#4". It is the same on all ranks."""
        if self.group_name == _DEFAULT_GROUP and not self.global_ranks:
            return "world"
        if not (ranks := list(self.global_ranks)):
            return self.group_name or "unnamed"
        listed = ranks if len(ranks) <= _MOST_RANKS_IN_ID else [ranks[0], "..", ranks[-1]]
        return f"world[{','.join(map(str, listed))}]#{self.group_name[:8]}"

    def form(self, device: torch.device | None = None) -> _native.Handle:
        """Collective. With a GPU, or in a world that has one, it connects to NCCL at once."""
        gpu = None if device is None else str(device)
        backend = "auto"
        if self.backend_name == GLOO:
            # Gloo takes CUDA tensors through host memory, and programs count on its using no NCCL.
            if env.BACKEND.read().lower() in ("", "auto", "nccl"):
                backend = "shm+tcp"
        elif gpu is None and self.world is not None and self.world.backend == "nccl":
            gpu = self.world.device
        is_default = self.id == "world"
        in_one_launch = is_default or bool(self.global_ranks)
        one_host = in_one_launch and env.LOCAL_WORLD_SIZE.read() == env.WORLD_SIZE.read() != ""
        first = self.global_ranks[0] if self.global_ranks else 0
        store: Any = TorchStore(self.store, first, one_host)
        return _native.form_independent_group(
            self.id.encode(errors="backslashreplace"),
            list(self.global_ranks),
            None if self.world is None else handle_of(self.world),
            not is_default,
            backend,
            self.rank,
            self.size,
            store,
            gpu,
            seconds(self.timeout),
            os.fsencode(nccl_of_wheel()),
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
        return dataclasses.replace(
            self,
            store=dist.PrefixStore(f"{ranks[0]}/", store),  # Disjoint parts may get one store.
            rank=list(ranks).index(self.rank),
            size=len(ranks),
            global_ranks=[in_world[rank] for rank in ranks],
            world=parent if self.world is None or handle_of(self.world).closed() else self.world,
            group_name=name,
            timeout=timeout,
        )
