"""The store of a world that was made anew, since torch's own dies with its first rank."""

import atexit
import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

import rankwise
from rankwise._core.group import handle_of

_CONNECT_SECONDS = 10.0
"""The server was listening before any client knew its port, so a long wait means that it died."""


class GroupStore(dist.Store):
    """One of torch's stores, over a TCPStore of ours that the group's rank 0 serves. Unlike torch's
    own, it admits only the job's processes, and a rank connects only once it uses the store.
    """

    def __init__(self, group: rankwise.Group) -> None:
        """Collective."""
        super().__init__()
        handle = handle_of(group)
        self._token, self._timeout = handle.derive_secret("torch store"), group.timeout
        self._lock = threading.Lock()
        self._store: rankwise.TCPStore | None = None
        address = None
        if group.rank == 0:
            self._store = rankwise.TCPStore(handle.address(), 0, True, self._timeout, self._token)
            address = handle.address(), self._store.port
        self._host_rank = group.global_ranks[0]
        atexit.register(self.close)  # This also keeps the object alive for torch's C++.
        try:
            self._address: tuple[str, int] = group.broadcast_object(address)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._store is not None:
            with contextlib.suppress(rankwise.Error):
                self._store.close(0)

    def _connected(self) -> rankwise.TCPStore:
        with self._lock:
            if self._store is None:
                limit = min(self._timeout, _CONNECT_SECONDS)
                try:
                    self._store = rankwise.TCPStore(*self._address, False, limit, self._token)
                except (rankwise.RendezvousError, rankwise.TimeoutError) as error:
                    raise rankwise.PeerLostError(
                        f"rank {self._host_rank}, which serves torch's store, is gone: {error}",
                        [self._host_rank],
                    ) from error
            return self._store

    def set(self, key: str, value: str | bytes) -> None:
        self._connected().set(key, value)

    def get(self, key: str) -> bytes:
        return self._connected().get(key, self._timeout)

    def add(self, key: str, value: int) -> int:
        return self._connected().add(key, value)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        # For a key that is missing and stays so, torch's stores return what was expected.
        found = self._connected().compare_set(key, expected, desired)
        if found or self.check([key]):
            return found
        return expected.encode() if isinstance(expected, str) else expected

    def check(self, keys: Sequence[str]) -> bool:
        return self._connected().check(keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._connected().wait(keys, timeout or self._timeout)

    def delete_key(self, key: str) -> bool:
        return self._connected().delete(key)

    def num_keys(self) -> int:
        return self._connected().num_keys()

    deleteKey, getNumKeys = delete_key, num_keys  # torch's C++ looks for these names.

    def clone(self) -> "GroupStore":
        """A clone is for another thread's use, and any thread may use this one."""
        return self
