"""Lets torch's store carry the address at which the ranks form a group."""

import contextlib
import ipaddress
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from rankwise import RendezvousError, _native
from rankwise import _environment as env

_CLOCK_SLACK = 0.01  # torch rounds its timeouts down to milliseconds.


class TorchStore(_native.RendezvousStore):
    """Implements the class in include/rankwise/store.h. Only rank 0 writes, so it needs no more
    than `set`, `wait` and `get`, which all of torch's stores have.
    """

    def __init__(self, store: dist.Store, first_rank: int, one_host: bool) -> None:
        """Errors call the group's rank 0 `first_rank`. `one_host` is what the launcher says."""
        super().__init__()
        self._store, self._first_rank, self._one_host = store, first_rank, one_host

    def get(self, key: str, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        try:
            self._store.wait([key], timedelta(seconds=max(timeout, 0.001)))  # 0 means no limit.
        except RuntimeError as error:
            if time.monotonic() >= deadline - _CLOCK_SLACK:  # The caller may ask again.
                return b""
            rank = self._first_rank
            raise RendezvousError(f"rank {rank} did not appear: {error}", [rank]) from error
        return bytes(self._store.get(key))

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        self._store.set(key, desired)
        return desired

    def delete_key(self, key: str) -> bool:
        self._store.set(key, b"")
        return True

    def master_port(self) -> int | None:
        """Returns the port by which the job is known, if it has one."""
        if isinstance(store := self._underlying_store(), dist.TCPStore):
            return int(store.port)
        return int(port) if (port := env.MASTER_PORT.read()).isdigit() else None

    def _underlying_store(self) -> dist.Store:
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store

    def local_address(self) -> str:
        """Returns where the store's other users can reach this host."""
        if isinstance(store := self._underlying_store(), dist.TCPStore):
            host: str = store.host
        else:
            host = env.MASTER_ADDR.read().partition(",")[0] or socket.gethostname()
        own = _address_towards(host)
        if own is not None and not _is_loopback(own):
            return own
        if own is not None and not _means_this_host(host):
            return host  # The name means loopback here, and may mean a real address elsewhere.
        # A master that calls itself localhost may be reached from other hosts all the same, since
        # torch's store listens everywhere. Gloo then uses the address of the host's own name.
        return (not self._one_host and _address_towards(socket.gethostname())) or "127.0.0.1"


def _address_towards(host: str) -> str | None:
    """Returns this host's address on the route to that one."""
    with contextlib.suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # This picks a route, and sends nothing.
                own: str = probe.getsockname()[0]
                return own
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _means_this_host(host: str) -> bool:
    """Whether every host takes that name or address for itself."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified
