"""The process of `rankwise worker`. It joins a Session, and supervises one node's workers."""

import json
import os
import socket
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
        self._problem = ""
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
        variables |= {
            "WORLD_SIZE": str(first.size),
            "LOCAL_WORLD_SIZE": str(self._count),
            "MASTER_ADDR": first.host,
            "MASTER_PORT": str(first.master_port),
            env.STORE: f"{first.host} {first.master_port} {first.store_port}",
        }
        command = protocol.python_command("rankwise._session.worker_main")
        with self._catching_signals(), processes.managed():
            for local_id in range(self._count):
                config = first._replace(id=first.id + local_id, local_id=local_id)
                own = {"RANK": config.id, "LOCAL_RANK": local_id}
                processes.start(
                    config.id, command, {**variables, **own, env.WORKER_CONFIG: json.dumps(config)}
                )
            _work.when_done(shutdown, self._wake)
            self._wait(lambda: self._signal or shutdown.wait(0))
            self._wait(lambda: self._signal or not processes.running, protocol.GRACE_SECONDS)
        try:
            if self._signal:
                self._problem = f"got {self._signal.name}; its workers are stopped"
            else:
                shutdown.take()
        except rankwise.Error as error:
            self._problem = str(error)
        if self._problem and not quiet:
            say(self._problem)
        return 128 + self._signal if self._signal else int(bool(self._problem))

    def _on_exit(self, ended: Exit) -> None:
        if not self._shutdown.wait(0):
            what = ended.describe("worker", with_host=True)
            self._client.call(protocol.WORKER_EXITED, (ended.rank, what))
            if ended.status != 0:
                self._problem = self._problem or what


def _connect(host: str, port: int, token: bytes, deadline: float) -> protocol.ControllerClient:
    while True:
        try:
            return protocol.ControllerClient(host, port, token, _native.MAX_MESSAGE_BYTES)
        except (rankwise.PeerLostError, rankwise.TimeoutError):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)
