"""What a controller, its nodes and its workers tell each other."""

import dataclasses
import json
import math
import pickle
import sys
from typing import Any

import rankwise
from rankwise import _native
from rankwise._remote.pickling import dumps

# Calls to the controller. It answers STAY and WORKER when it shuts down.
NODE, STAY, EXIT, WORKER, MESSAGE = "node", "stay", "exit", "worker", "message"
# Calls to a worker.
TASK, GET, DROP = "task", "get", "drop"

SEAT_VARIABLE = "RANKWISE_SEAT"
VERSIONS = "rankwise {} on Python {}.{}".format(rankwise.__version__, *sys.version_info)

GRACE_SECONDS = 3.0
"""How long a worker has to end once its controller has gone."""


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

    def call(self, handler: str, value: Any = None) -> _native.RemoteCall:
        return self.node.call([(self._link, dumps(value))], handler, math.inf)[0]
