"""What a task sees of the worker that runs it."""

import functools
from collections.abc import Callable
from typing import Any

from rankwise import _native
from rankwise._core.group import Group
from rankwise._errors import Error
from rankwise._session.protocol import LostValues


class Worker:
    """One of a Session's workers, as `rw.worker()` gives it to a task.

    `rw.all_reduce`, `rw.get_rank` and the other module-level calls use the worker's group. For
    workers that are threads, that holds only on the task's own thread. `rw.shrink()` replaces that
    group until the task ends. `rw.init_process_group()` returns it, and
    `rw.destroy_process_group()` does nothing.

    Workers of `processes` and `listen` also have `RANK`, `WORLD_SIZE`, `LOCAL_RANK`,
    `LOCAL_WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, so a task can start torch.distributed, or a
    new `rw.Group()` of all workers.
    """

    __module__ = "rankwise"

    id: int
    """Its number in the Session, and its rank in `group`."""
    local_id: int
    """Its number on its node."""
    group: Group
    """All the workers. It is the default group of a task's calls, which `rw.shrink()` replaces
    until the task ends."""
    subgroup: Group
    """Its own of the `num_groups` equal runs of consecutive workers."""
    state: dict[Any, Any]
    """Whatever tasks keep for later ones."""

    def __init__(
        self,
        local_id: int,
        group: Group,
        subgroup: Group,
        send: Callable[[Any], None],
        is_thread: bool,
    ) -> None:
        self.id, self.local_id = group.rank, local_id
        self.group, self.subgroup = group, subgroup
        self.state = {}
        self._send, self._is_thread = send, is_thread
        self._values: dict[int, Any] = {}
        self._lost_values: LostValues = []

    @functools.cached_property
    def device(self) -> str:
        """The GPU of its local id, such as "cuda:1", or "cpu" on a node that has none."""
        gpus = _native.count_gpus()
        return f"cuda:{self.local_id % gpus}" if gpus else "cpu"

    def send(self, message: Any) -> None:
        """Sends any object to the controller's `on_message`, which gets them in order.

        It waits while too many are unhandled. A task's future finishes after its messages.
        """
        self._send(message)

    def __reduce__(self) -> Any:
        raise TypeError("a Worker cannot be pickled; let each task call rw.worker()")

    def __repr__(self) -> str:
        return f"<rankwise.Worker {self.id} of {self.group.size}>"


def worker() -> Worker:
    """The worker that runs this task of a Session."""
    if (found := _native.current.worker) is None:
        raise Error("rw.worker() works only in a task of a Session")
    return found
