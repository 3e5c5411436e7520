"""Lets torch's store carry the address at which the ranks form a group."""

import contextlib
import socket
from datetime import timedelta

import torch.distributed as dist

from rankwise import RendezvousError, _native
from rankwise import _environment as env


class TorchStore(_native.RendezvousStore):
    """Implements the class in include/rankwise/store.h. Only rank 0 writes, so it needs no more
    than `set`, `wait` and `get`, which all of torch's stores have.
    """

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store

    def get(self, key: str, timeout: float) -> bytes:
        try:
            self._store.wait([key], timedelta(seconds=max(timeout, 0.001)))  # 0 means no limit.
        except RuntimeError as error:
            raise RendezvousError(f"rank 0 did not appear: {error}", [0]) from error
        return bytes(self._store.get(key))

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        self._store.set(key, desired)
        return desired

    def delete_key(self, key: str) -> bool:
        self._store.set(key, b"")
        return True

    def local_address(self) -> str:
        """Returns where the store's other users can reach this host."""
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            host: str = store.host
        else:
            host = env.MASTER_ADDR.read() or socket.gethostname()
        with contextlib.suppress(socket.gaierror):
            for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(address)  # This picks a route, and sends nothing.
                    own: str = probe.getsockname()[0]
                    # This host's name may mean loopback here, and a real address elsewhere.
                    return host if own == "::1" or own.startswith("127.") else own
        return "127.0.0.1"
