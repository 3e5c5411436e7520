"""How each kind of Session gets its workers. Nothing else differs between the kinds."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rankwise import _native
from rankwise._core import world as _world
from rankwise._core.arguments import Time, positive, text
from rankwise._core.group import Group
from rankwise._core.mesh import DRIVE_VARIABLE, Mesh
from rankwise._core.stores import TCPStore
from rankwise._errors import RendezvousError
from rankwise._session import terms
from rankwise._session.controller import Controller
from rankwise._session.executor import Executor

LOOPBACK = "127.0.0.1"
_LEAST_LIMIT = 1 << 16
"""The Session's own messages must fit."""

Start = Iterator[Controller]
"""As a context manager: what it does at the end comes after the controller has closed."""


@dataclasses.dataclass(frozen=True)
class Options:
    num_groups: int = 1
    on_message: Callable[..., object] | None = None
    backend: str = "auto"
    timeout: Time | None = None
    max_message_bytes: int = _native.MAX_MESSAGE_BYTES

    def config(self, size: int, host: str, port: int = 0) -> terms.Seat:
        if size % positive(self.num_groups, "num_groups"):
            raise ValueError(
                f"num_groups is {self.num_groups}, which does not divide {size} workers"
            )
        if self.on_message is not None and not callable(self.on_message):
            raise TypeError(f"on_message must be callable, not {type(self.on_message).__name__}")
        # A group of one checks the backend and the timeout, and knows the default of that.
        with Group(self.backend, world_size=1, timeout=self.timeout) as probe:
            timeout = probe.timeout
        limit = positive(self.max_message_bytes, "max_message_bytes", 64)
        if limit < _LEAST_LIMIT:
            raise ValueError(f"max_message_bytes must be {_LEAST_LIMIT} or more, not {limit}")
        path = terms.search_path()
        listens = self.on_message is not None
        groups = int(self.num_groups)
        return terms.Seat(size, groups, self.backend, timeout, limit, listens, path, host, port)


def new_token() -> bytes:
    return os.urandom(32).hex().encode()


@contextlib.contextmanager
def _hosted(config: terms.Seat, token: bytes, num_nodes: int, options: Options) -> Start:
    """A controller, and the store at which its workers form their group."""
    store = TCPStore(config.host, 0, is_server=True, token=token)
    try:
        yield Controller(config.at(store_port=store.port), token, num_nodes, options.on_message)
    finally:
        store.close(0)


@contextlib.contextmanager
def _on_threads(runs: list[Callable[[], object]]) -> Iterator[None]:
    threads = [threading.Thread(target=run, name="rankwise-worker", daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        deadline = time.monotonic() + terms.GRACE_SECONDS
        for thread in set(threads) - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))


def _gather(controller: Controller, check: Callable[[], object] = lambda: None) -> None:
    registry, timeout = controller.registry, controller.config.timeout
    deadline = time.monotonic() + timeout
    while not registry.complete.wait(0.02):
        if loss := registry.loss():
            raise loss
        check()
        if time.monotonic() > deadline:
            raise RendezvousError(
                f"the Session did not form within {timeout:g} s: {registry.missing()}"
            )


@contextlib.contextmanager
def _closed_on_failure(controller: Controller) -> Iterator[None]:
    try:
        yield
    except BaseException:
        controller.close(0)
        raise


@contextlib.contextmanager
def threads(count: int, options: Options) -> Start:
    token = new_token()
    with contextlib.ExitStack() as stack:
        controller = stack.enter_context(
            _hosted(options.config(count, LOOPBACK), token, 0, options)
        )
        with _closed_on_failure(controller):
            configs = [controller.config.at(id=n, local_id=n) for n in range(count)]
            stack.enter_context(
                _on_threads([Executor(config, token, False).run for config in configs])
            )
            _gather(controller)
        yield controller


@contextlib.contextmanager
def nodes(count: int, per_node: int, host: str, port: int, token: bytes, options: Options) -> Start:
    config = options.config(count * per_node, host, port)
    with contextlib.ExitStack() as stack:
        controller = stack.enter_context(_hosted(config, token, count, options))
        with _closed_on_failure(controller):
            own = stack.enter_context(_own_node(controller.config, token))

            def check() -> None:
                if (code := own.poll()) is not None:
                    raise RendezvousError(f"this node's workers could not start (exit code {code})")

            _gather(controller, check)
        yield controller


@contextlib.contextmanager
def _own_node(config: terms.Seat, token: bytes) -> Iterator["subprocess.Popen[bytes]"]:
    """A `rankwise worker` like the others, so no script is run again and nothing is forked."""
    words = [f"{config.host}:{config.port}", "--node-rank=0", "--join-timeout=0", "--quiet"]
    process = subprocess.Popen(
        [*terms.python_command("rankwise"), "worker", *words],
        env={**os.environ, "RANKWISE_TOKEN": os.fsdecode(token)},
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the controller.
    )
    try:
        yield process
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(terms.GRACE_SECONDS + 2)
        process.kill()  # Its workers die with it.
        process.wait()


@contextlib.contextmanager
def attached(group: Group | None, options: Options) -> Start:
    """On every rank but the first it serves, and then ends the process."""
    driven = _world.is_default(group) and DRIVE_VARIABLE in os.environ
    forms = _world.is_default(group) and not _world.is_initialized()
    if forms:
        _world.init_process_group("auto" if driven else options.backend, timeout=options.timeout)
    has = _world.get_backend(group)
    if (driven or not forms) and options.backend.strip().lower() not in ("auto", has):
        raise ValueError(
            f'backend is "{options.backend}", but these ranks have formed their group on {has}; '
            "choose it for all of them with RANKWISE_BACKEND"
        )
    ranks = Mesh()[os.environ[DRIVE_VARIABLE]] if driven else _world.chosen(group)
    timeout = ranks.timeout if options.timeout is None else options.timeout
    config = dataclasses.replace(options, timeout=timeout).config(
        ranks.size, ranks._handle.address()
    )
    control = ranks.subgroup(range(ranks.size))
    others = [ranks] if driven else []

    def executor(offer: Any) -> Executor:
        config, token = control.broadcast_object(offer)
        config = config.at(id=ranks.rank, local_id=_world.get_local_rank())
        return Executor(config, token, whole_process=ranks.rank != 0)

    if ranks.rank != 0:
        orderly = executor(None).run(control, others)
        sys.exit(0 if orderly else f"rankwise: worker {ranks.rank} has lost its controller")
    token = new_token()
    controller = Controller(config, token, 0, options.on_message)
    with contextlib.ExitStack() as stack:
        with _closed_on_failure(controller):
            first = executor((controller.config, token))
            stack.enter_context(_on_threads([lambda: first.run(control, others)]))
            _gather(controller)
        yield controller


def required_token(token: str | bytes | None) -> bytes:
    given = os.environ.get("RANKWISE_TOKEN", "") if token is None else token
    if secret := text(given, "token").strip():
        return secret
    raise ValueError(
        "a Session on several nodes needs a token, since its workers run whatever they are sent. "
        "Set RANKWISE_TOKEN to the same secret on every node"
    )
