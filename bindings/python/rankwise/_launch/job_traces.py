"""The signs by which a launcher on the master's host can tell that its job is already running.

That launcher would otherwise start the job. Its command is the same whether it is the first of all
or replaces a node 0 that was lost, so one of three things must tell it: another launcher on its
host, the list of launchers that its predecessor left, or a call from the survivors.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import rankwise
from rankwise import _environment as env
from rankwise._launch import job_id
from rankwise._launch.rendezvous import host_store

_CALL_KEY = "rankwise/running"
_PROBE_SECONDS = 1.0
_CALL_PAUSE_SECONDS = 0.25
_MOST_PROBES_AT_ONCE = 64

Endpoint = tuple[str, int]


def mark_host(master_port: int) -> socket.socket:
    """Returns an abstract socket. While it is open, host_is_marked() is true on this host."""
    marker = socket.socket(socket.AF_UNIX)
    marker.bind(f"\0{_marker_prefix(master_port)}{secrets.token_hex(8)}")
    return marker


def host_is_marked(master_port: int) -> bool:
    with contextlib.suppress(OSError):
        return f"@{_marker_prefix(master_port)}".encode() in Path("/proc/net/unix").read_bytes()
    return False


def _marker_prefix(master_port: int) -> str:
    return f"rankwise-launcher-{os.getuid()}-{master_port}-"


class LauncherList:
    """A file that says where the job's launchers listen. It is removed when the job ends.

    A user without a home gets none, and relies on the survivors' call.
    """

    def __init__(self, ids: dict[str, str], master_port: int) -> None:
        name = json.dumps([socket.gethostname(), master_port, ids], sort_keys=True)
        home = env.CONFIG_HOME.read() or os.path.expanduser("~/.config")
        self.path = Path(home, "rankwise", f"job-{hashlib.sha256(name.encode()).hexdigest()[:16]}")

    def write(self, launchers: Sequence[Endpoint]) -> None:
        draft = self.path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_text(json.dumps(launchers))
            draft.replace(self.path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def possibly_alive(self) -> list[str]:
        """Returns the hosts of those that are not proved dead by a refused connection."""
        try:
            listed = [(str(host), int(port)) for host, port in json.loads(self.path.read_text())]
        except (OSError, ValueError, TypeError):
            return []
        with concurrent.futures.ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as pool:
            refusals = list(pool.map(_refuses, listed))
        return [host for (host, _), refuses in zip(listed, refusals, strict=True) if not refuses]


def _refuses(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection(endpoint, _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class CallListener:
    """Listens on the master port for the survivors of an earlier node 0, until the ranks start."""

    def __init__(self, address: str, port: int, ids: dict[str, str]) -> None:
        self._store: rankwise.TCPStore | None = host_store(address, port, None)
        self._ids = ids

    def hosts_of_running_job(self) -> list[str]:
        if self._store is None or not self._store.check(_CALL_KEY):
            return []
        ids, hosts = json.loads(self._store.get(_CALL_KEY))
        return [] if job_id.difference(self._ids, ids) else list(hosts)

    def close(self) -> None:
        if self._store is not None:
            self._store.close(0)
            self._store = None


class Caller:
    """Tells any new launcher at the master's address where the job is, whenever `hosts` has any."""

    def __init__(
        self, master: Endpoint, ids: dict[str, str], hosts: Callable[[], list[str]]
    ) -> None:
        self._master, self._ids, self._hosts = master, ids, hosts
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * _PROBE_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(_CALL_PAUSE_SECONDS):
            # A store's client keeps trying for its whole timeout, so look first.
            if (hosts := self._hosts()) and not _refuses(self._master):
                with (
                    contextlib.suppress(rankwise.Error),
                    rankwise.TCPStore(*self._master, timeout=_PROBE_SECONDS) as store,
                ):
                    store.set(_CALL_KEY, json.dumps([self._ids, hosts]))
