"""What a controller, its nodes and its workers tell each other."""

import dataclasses
import json
import math
import os
import pickle
import sys
import threading
from typing import Any

import rankwise
from rankwise import _native
from rankwise._rpc.pickling import dumps

# Calls to the controller. It answers STAY and WORKER when it shuts down.
NODE, STAY, EXIT, WORKER, MESSAGE = "node", "stay", "exit", "worker", "message"
BROKEN = "broken"
"""A task has succeeded, but left a group that must be repaired."""
# Calls to a worker.
TASK, GET, DROP = "task", "get", "drop"

SEAT_VARIABLE = "RANKWISE_SEAT"
VERSIONS = "rankwise {} on Python {}.{}".format(rankwise.__version__, *sys.version_info)

GRACE_SECONDS = 3.0
"""How long a worker has to end once its controller has gone."""


_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv.pop(1).split(':')]; "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str) -> list[str]:
    """As `python -m`, except that it finds what this process does, and that files in the current
    directory or beside a script cannot take the place of the standard library's.
    """
    return [sys.executable, "-c", _BOOT, ":".join(search_path()), module]


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def header(number: int, settled: bool = False, keep: bool = False, *, dropped: Any = ()) -> bytes:
    """The first part of a command. With `keep`, the result stays under the task's number."""
    return pickle.dumps((number, settled, keep, dropped))


@dataclasses.dataclass(frozen=True)
class Seat:
    """All that a worker needs to start, apart from the token."""

    size: int
    num_groups: int
    backend: str
    timeout: float
    max_message_bytes: int
    takes_messages: bool
    path: list[str]
    """The controller's sys.path."""
    host: str = ""
    port: int = 0
    store_port: int = 0
    node: int = 0
    id: int = 0
    local_id: int = 0

    def at(self, **changes: Any) -> "Seat":
        return dataclasses.replace(self, **changes)

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> "Seat":
        return cls(**json.loads(text))


class Line:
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
