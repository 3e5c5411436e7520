"""The description of a job that a launcher is asked to run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise import _environment as env
from rankwise import _native
from rankwise._launch.errors import CommandError

LOOPBACK = "127.0.0.1"
DEFAULT_GRACE = 5.0
DEFAULT_LEAVE_GRACE = 30.0  # A rank that leaves must first get to its next commit.
DEFAULT_JOIN_TIMEOUT = 600.0


@dataclass(frozen=True)
class JobSpec:
    """The fields after `command` are named after the flags of `rankwise run`."""

    command: Sequence[str]
    ranks: int  # The number on this node.
    nnodes: int = 1  # With `min_nodes`, this is the most.
    min_nodes: int | None = None
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    join_timeout: float = DEFAULT_JOIN_TIMEOUT
    min_ranks: int | None = None
    max_restarts: int = 0
    respawn: int = 0
    grace: float = DEFAULT_GRACE
    leave_grace: float = DEFAULT_LEAVE_GRACE
    bind: bool = False
    mesh: str | None = None
    drive: str | None = None
    stdin_rank: int | None = None
    replace_gloo: bool = False
    words: Sequence[str] = ()  # PROGRAM and its arguments, as the user typed them.

    def __post_init__(self) -> None:
        if self.is_elastic and self.mesh is not None:
            raise CommandError("--mesh needs a fixed number of ranks, so not --nnodes MIN:MAX", 2)
        if self.respawn and self.drive is not None:
            raise CommandError("the ranks that serve under --drive cannot be respawned", 2)

    @property
    def is_elastic(self) -> bool:
        """Whether nodes may leave and arrive."""
        return self.min_nodes is not None

    @property
    def takes_newcomers(self) -> bool:
        return self.is_elastic or self.respawn > 0

    def variables(self, world_size: int) -> dict[str, str]:
        """Checks the flags against the size, and returns the variables that any launcher sets."""
        if (self.min_ranks or 0) > world_size and not self.is_elastic:
            problem = f"--min-ranks is {self.min_ranks}, and there are {world_size} ranks"
            raise CommandError(problem, 2)
        if (self.stdin_rank or 0) >= world_size and not self.is_elastic:
            problem = f"--stdin-rank is {self.stdin_rank}, and the last rank is {world_size - 1}"
            raise CommandError(problem, 2)
        variables: dict[str, str] = {env.REPLACE_GLOO: "1"} if self.replace_gloo else {}
        if self.mesh is None:
            if self.drive is not None:
                raise CommandError("--drive names a dimension of --mesh, which is not given", 2)
            return variables
        flag = "--mesh"
        try:
            shape = _native.MeshShape(os.fsencode(self.mesh), world_size)
            variables[env.MESH] = shape.describe()
            if self.drive is not None:
                flag = "--drive"
                variables[env.DRIVE] = shape.sizes()[shape.index(os.fsencode(self.drive))][0]
        except ValueError as error:
            raise CommandError(f"{flag}: {error}", 2) from error
        return variables

    def driver_of(self, rank: int, world_size: int) -> int:
        """Returns the rank that runs the program which `rank` serves under --drive."""
        if self.mesh is None or self.drive is None:
            return rank
        shape = _native.MeshShape(os.fsencode(self.mesh), world_size)
        coords = shape.coords_of(rank)
        coords[shape.index(os.fsencode(self.drive))] = 0
        return shape.rank_at(coords)
