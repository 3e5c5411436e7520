"""What a launcher is asked to run, and the variables by which it tells the ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise import _native
from rankwise._cli.common import CommandError
from rankwise._core.mesh import DRIVE_VARIABLE

LOOPBACK = "127.0.0.1"
DEFAULT_GRACE = 5.0
DEFAULT_JOIN_TIMEOUT = 600.0

# What a launcher around this one has set would mislead our ranks.
_STALE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class JobSpec:
    command: Sequence[str]
    ranks: int
    """On this node."""
    nodes: int = 1
    node: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    join_timeout: float = DEFAULT_JOIN_TIMEOUT
    min_ranks: int | None = None
    max_restarts: int = 0
    grace: float = DEFAULT_GRACE
    bind: bool = False
    mesh: str | None = None
    drive: str | None = None
    words: Sequence[str] = ()
    """PROGRAM and its arguments, as they were typed."""

    def variables(self, world_size: int) -> dict[str, str]:
        """What the ranks get whoever starts them. It also checks that the job fits that size."""
        if (self.min_ranks or 0) > world_size:
            problem = f"--min-ranks is {self.min_ranks}, and there are {world_size} ranks"
            raise CommandError(problem, 2)
        if self.mesh is None:
            if self.drive is not None:
                raise CommandError("--drive names a dimension of --mesh, which is not given", 2)
            return {}
        flag = "--mesh"
        try:
            shape = _native.MeshShape(os.fsencode(self.mesh), world_size)
            variables = {"RANKWISE_MESH": shape.describe()}
            if self.drive is not None:
                flag = "--drive"
                variables[DRIVE_VARIABLE] = shape.sizes()[shape.index(os.fsencode(self.drive))][0]
        except ValueError as error:
            raise CommandError(f"{flag}: {error}", 2) from error
        return variables

    def driver_of(self, rank: int, world_size: int) -> int:
        """The rank that runs the program for this one."""
        if self.mesh is None or self.drive is None:
            return rank
        shape = _native.MeshShape(os.fsencode(self.mesh), world_size)
        coords = shape.coords_of(rank)
        coords[shape.index(os.fsencode(self.drive))] = 0
        return shape.rank_at(coords)


def inherited_variables() -> dict[str, str]:
    """This process's variables, without those that describe another job."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _STALE
        and not name.startswith(("RANKWISE_STORE", "TORCHELASTIC_", DRIVE_VARIABLE))
    }
