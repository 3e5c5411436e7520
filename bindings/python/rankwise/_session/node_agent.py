"""The process of `rankwise worker`. It joins a Session, and supervises one node's workers."""

import collections
import json
import os
import signal
import socket
import threading
import time

import rankwise
from rankwise import _environment as env
from rankwise import _native
from rankwise._core import work as _work
from rankwise._launch.errors import CommandError, say
from rankwise._launch.processes import Exit, base_environment
from rankwise._launch.supervisor import Supervisor
from rankwise._rpc.pickling import loads
from rankwise._session import protocol

_RETRY_SECONDS = 0.2


class NodeAgent(Supervisor):
    def __init__(self, host: str, port: int, node: int, workers: int, timeout: float) -> None:
        """Returns once all nodes have joined. If `workers` is 0, the controller chooses."""
        super().__init__(None)
        self._problems: dict[int, str] = {}  # How the workers that have no replacement failed.
        self._incarnations: dict[int, int] = {}
        self._orders: collections.deque[tuple[int, int]] = collections.deque()
        self._stopping = False
        token = os.fsencode(env.TOKEN.read())  # An empty one stands for the key file.
        try:
            self._client = _connect(host, port, token, time.monotonic() + timeout)
            request = node, socket.gethostname(), workers, protocol.VERSIONS
            call = self._client.call(protocol.NODE, request)
            call.wait(None)
            refused, parts = call.take()
        except (rankwise.Error, ValueError) as error:
            raise CommandError(str(error)) from error
        if refused:
            raise CommandError(f"the controller refuses this node: {str(parts[0], 'utf-8')}")
        config, self._count = loads(parts)
        self._first: protocol.WorkerConfig = config._replace(host=host, port=port)

    def run(self, quiet: bool) -> int:
        first, processes = self._first, self._processes
        if not quiet:
            say(f"node {first.id // self._count} of the Session, with ids from {first.id}")
        shutdown = self._shutdown = self._client.call(protocol.AWAIT_SHUTDOWN)
        variables = base_environment(self._count)
        variables.pop(env.MESH, None)
        # The Session is one job, even if a scheduler started each of its nodes as a separate one.
        variables[env.JOB_ID] = f"session {first.store_port}"
        self._variables = variables | {
            "WORLD_SIZE": str(first.size),
            "LOCAL_WORLD_SIZE": str(self._count),
            "MASTER_ADDR": first.host,
            "MASTER_PORT": str(first.master_port),
            env.STORE: f"{first.host} {first.master_port} {first.store_port}",
        }
        with self._catching_signals(), processes.managed():
            for worker in range(first.id, first.id + self._count):
                self._start(worker, first.incarnation)
            threading.Thread(target=self._take_orders, daemon=True).start()
            _work.when_done(shutdown, self._wake)
            self._wait(lambda: self._signal or shutdown.wait(0))
            self._stopping = True
            self._wait(lambda: self._signal or not processes.running, protocol.GRACE_SECONDS)
        problem = next(iter(self._problems.values()), "")
        try:
            if self._signal:
                problem = f"got {self._signal.name}; its workers are stopped"
            else:
                shutdown.take()
        except rankwise.Error as error:
            problem = str(error)
        if problem and not quiet:
            say(problem)
        return 128 + self._signal if self._signal else int(bool(problem))

    def _start(self, worker: int, incarnation: int) -> None:
        local_id = worker - self._first.id
        config = self._first._replace(id=worker, local_id=local_id, incarnation=incarnation)
        own = {"RANK": worker, "LOCAL_RANK": local_id, env.WORKER_CONFIG: json.dumps(config)}
        command = protocol.python_command("rankwise._session.worker_main")
        self._processes.start(worker, command, {**self._variables, **own})
        self._incarnations[worker] = incarnation

    def _take_orders(self) -> None:
        while (request := self._client.node.take()) is not None:
            self._orders.append(loads(request.take()))
            self._client.node.reply(request, [], False)
            self._wake()

    def _poll(self) -> None:
        while self._orders and not self._stopping:
            worker, incarnation = self._orders[0]
            # A lost worker may only be stopped, and its children may hold memory.
            self._processes.send(signal.SIGKILL, [worker])
            if worker in self._processes.running:
                return
            self._orders.popleft()
            self._problems.pop(worker, None)
            self._start(worker, incarnation)

    def _on_exit(self, ended: Exit) -> None:
        if not self._shutdown.wait(0):
            what = ended.describe("worker", with_host=True)
            report = ended.rank, self._incarnations[ended.rank], what
            self._client.call(protocol.WORKER_EXITED, report)
            if ended.status != 0:
                self._problems[ended.rank] = what


def _connect(host: str, port: int, token: bytes, deadline: float) -> protocol.ControllerClient:
    while True:
        try:
            return protocol.ControllerClient(host, port, token, _native.MAX_MESSAGE_BYTES)
        except (rankwise.PeerLostError, rankwise.TimeoutError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)
