"""How each kind of Session gets its workers. Nothing else differs between the kinds."""

import contextlib
import dataclasses
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from rankwise import _environment as env
from rankwise import _native
from rankwise._core import world as _world
from rankwise._core.arguments import Time, positive, text
from rankwise._core.group import Group, handle_of
from rankwise._core.mesh import Mesh
from rankwise._errors import RendezvousError
from rankwise._launch.job_spec import LOOPBACK
from rankwise._launch.rendezvous import reserve_port
from rankwise._session import protocol
from rankwise._session.controller import Controller
from rankwise._session.executor import Executor

_LEAST_LIMIT = 1 << 16  # The Session's own messages must fit.


@dataclasses.dataclass(frozen=True)
class Options:
    num_groups: int = 1
    on_message: Callable[..., object] | None = None
    backend: str = "auto"
    timeout: Time | None = None
    max_message_bytes: int = _native.MAX_MESSAGE_BYTES

    def config(self, size: int, host: str, port: int = 0) -> protocol.WorkerConfig:
        if size % (groups := positive(self.num_groups, "num_groups")):
            raise ValueError(f"num_groups is {groups}, which does not divide {size} workers")
        if self.on_message is not None and not callable(self.on_message):
            raise TypeError(f"on_message must be callable, not {type(self.on_message).__name__}")
        # A group of one rank validates the backend and the timeout, and fills in the default.
        with Group(self.backend, world_size=1, timeout=self.timeout) as probe:
            timeout = probe.timeout
        limit = positive(self.max_message_bytes, "max_message_bytes", 64)
        if limit < _LEAST_LIMIT:
            raise ValueError(f"max_message_bytes must be {_LEAST_LIMIT} or more, not {limit}")
        listens, path = self.on_message is not None, protocol.search_path()
        return protocol.WorkerConfig(
            size, groups, self.backend, timeout, limit, listens, path, host, port
        )


def threads(count: int, options: Options) -> Controller:
    token = secrets.token_hex(32).encode()
    controller = Controller(options.config(count, LOOPBACK), token, options.on_message)
    with controller.closed_on_failure():
        configs = [controller.config._replace(id=n, local_id=n) for n in range(count)]
        _start_threads(controller, [Executor(config, token, False).run for config in configs])
        return _wait_for_workers(controller)


def nodes(
    count: int, per_node: int, host: str, port: int, given: str | bytes | None, options: Options
) -> Controller:
    # An empty token stands for the key file.
    token = text("" if given is None else given, "token").strip() or os.fsencode(env.TOKEN.read())
    config = options.config(count * per_node, host, port)
    with contextlib.ExitStack() as stack:
        config = config._replace(master_port=reserve_port(stack.enter_context(socket.socket()), 0))
        controller = Controller(config, token, options.on_message, count)
        controller.cleanup.push(stack.pop_all())
    agents: list[subprocess.Popen[bytes]] = []

    def start_agent() -> None:
        # This node runs `rankwise worker` too, so no script is run again and nothing is forked.
        flags = [f"{host}:{controller.config.port}", "--node-rank=0", "--join-timeout=0", "--quiet"]
        _stop_agents(agents, 0)
        agents.append(
            subprocess.Popen(
                [*protocol.python_command("rankwise"), "worker", *flags],
                env={**env.inherited(), env.TOKEN: os.fsdecode(token)},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the controller.
            )
        )

    with controller.closed_on_failure():
        controller.cleanup.callback(_stop_agents, agents, protocol.GRACE_SECONDS + 2)
        controller.replacer.start_own_node = start_agent
        start_agent()
        return _wait_for_workers(controller, agents[0].poll)


def attached(group: Group | None, options: Options) -> Controller:
    """Only the first rank returns. The others serve as workers, and then exit."""
    dimension = env.DRIVE.read() if _world.is_default(group) else ""
    forms = _world.is_default(group) and not _world.is_initialized()
    if forms:
        _world.init_process_group("auto" if dimension else options.backend, timeout=options.timeout)
    has = _world.get_backend(group)
    if (dimension or not forms) and options.backend.strip().lower() not in ("auto", has):
        raise ValueError(
            f'backend is "{options.backend}", but these ranks have formed their group on {has}; '
            "choose it for all of them with RANKWISE_BACKEND"
        )
    ranks = Mesh()[dimension] if dimension else _world.chosen(group)
    if options.timeout is None:
        options = dataclasses.replace(options, timeout=ranks.timeout)
    config = options.config(ranks.size, handle_of(ranks).address())
    control = ranks.subgroup(range(ranks.size))
    others = [ranks] if dimension else []

    def token_of(nonce: str) -> bytes:
        return handle_of(ranks).derive_secret(nonce).encode()

    def executor(from_controller: tuple[protocol.WorkerConfig, str] | None) -> Executor:
        config, nonce = control.broadcast_object(from_controller)
        config = config._replace(id=ranks.rank, local_id=_world.get_local_rank())
        return Executor(config, token_of(nonce), whole_process=ranks.rank != 0)

    if ranks.rank != 0:
        orderly = executor(None).run(control, others)
        sys.exit(0 if orderly else f"rankwise: worker {ranks.rank} has lost its controller")
    nonce = secrets.token_hex(16)
    controller = Controller(config, token_of(nonce), options.on_message, hosts_store=False)
    with controller.closed_on_failure():
        first = executor((controller.config, nonce))
        _start_threads(controller, [lambda: first.run(control, others)])
        return _wait_for_workers(controller)


def _start_threads(controller: Controller, runs: list[Callable[[], object]]) -> None:
    started = [threading.Thread(target=run, name="rankwise-worker", daemon=True) for run in runs]
    for thread in started:
        thread.start()

    @controller.cleanup.callback
    def join() -> None:
        deadline = time.monotonic() + protocol.GRACE_SECONDS
        for thread in set(started) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))


def _stop_agents(agents: "list[subprocess.Popen[bytes]]", grace: float) -> None:
    while agents:
        agent = agents.pop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            agent.wait(grace)
        agent.kill()  # Its workers die with it.
        agent.wait()


def _wait_for_workers(
    controller: Controller, agent_exit_code: Callable[[], int | None] = lambda: None
) -> Controller:
    registry, timeout = controller.registry, controller.config.timeout
    deadline = time.monotonic() + timeout
    while not registry.complete.wait(0.02):
        if loss := registry.loss():
            raise loss
        if (code := agent_exit_code()) is not None:
            raise RendezvousError(f"this node's workers could not start (exit code {code})")
        if time.monotonic() > deadline:
            missing = f"{registry.missing()}.{controller.refusals()}"
            raise RendezvousError(f"the Session did not form within {timeout:g} s: {missing}")
    return controller
