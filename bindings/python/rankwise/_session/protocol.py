"""The protocol between a Session's controller, its nodes and its workers."""

import math
import os
import pickle
import sys
import threading
from typing import Any, NamedTuple

import rankwise
from rankwise import _native
from rankwise._rpc.pickling import dumps

# These are calls to the controller. It answers WORKER and AWAIT_SHUTDOWN when it shuts down.
NODE, WORKER, MESSAGE = "node", "worker", "message"
AWAIT_SHUTDOWN, WORKER_EXITED = "await shutdown", "worker exited"
BROKEN = "broken"  # A task has succeeded, but has left a group that must be repaired.
# These are calls to a worker.
TASK, GET, DROP = "task", "get", "drop"
FORM = "form"  # The workers form their groups. It comes first, and again after each replacement.
# This is a call to a node, which starts a new process for one of its workers.
RESTART = "restart"

WORKER_LOST = "a worker was lost"  # The reason for which the controller abandons its commands.
# Each entry says how a process that had a worker's id was lost, with the values of all lower keys.
LostValues = list[tuple[int, str]]

VERSIONS = {"rankwise": rankwise.__version__, "Python": "{}.{}".format(*sys.version_info)}
GRACE_SECONDS = 3.0  # A worker has this long to end once its controller has gone.

_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv.pop(1).split(':')]; "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str) -> list[str]:
    """Returns a command like `python -m`. It finds the modules that this process finds, but files
    in the current directory or beside a script cannot shadow the standard library.
    """
    return [sys.executable, "-c", _BOOT, ":".join(search_path()), module]


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def header(number: int, settled: bool = False, keep: bool = False, *, dropped: Any = ()) -> bytes:
    """Encodes a command's first part. With `keep`, the worker keeps the result under `number`."""
    return pickle.dumps((number, settled, keep, dropped))


class WorkerConfig(NamedTuple):
    """Everything that a worker needs to start, apart from the token."""

    size: int
    num_groups: int
    backend: str
    timeout: float
    max_message_bytes: int
    takes_messages: bool
    path: list[str]  # The controller's sys.path.
    host: str = ""
    port: int = 0
    store_port: int = 0
    master_port: int = 0  # It is kept free on node 0, for torch.distributed.
    id: int = 0
    local_id: int = 0
    incarnation: int = 0  # It tells apart the processes that have had this id.


class ControllerClient:
    """A node's or a worker's link to its controller."""

    def __init__(self, host: str, port: int, token: bytes, limit: int) -> None:
        self.node = _native.Node(token, limit, False)
        self._link = self.node.connect(host, port, "the controller", 30)
        self._order = threading.Lock()
        self.last_message: _native.RemoteCall | None = None

    def call(self, handler: str, value: Any = None) -> _native.RemoteCall:
        parts = dumps(value)
        self.node.wait_for_room([self._link])
        with self._order:
            (call,) = self.node.call([(self._link, parts)], handler, math.inf)
            if handler == MESSAGE:
                self.last_message = call
        return call
