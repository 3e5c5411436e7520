"""Keys and values that processes share."""

import os
from collections.abc import Iterable
from typing import Any

from rankwise import _native
from rankwise._core.arguments import (
    Time,
    integer,
    listed,
    optional_seconds,
    optional_text,
    seconds,
    text,
)

Text = str | bytes


def _keys(keys: Text | Iterable[Text]) -> list[bytes]:
    several = [keys] if isinstance(keys, str | bytes) else listed(keys, "keys")
    return [text(key, "a key") for key in several]


def _require_order(items: object, name: str) -> None:
    """Keys and values are paired by position, and a set's order differs from run to run."""
    if isinstance(items, set | frozenset):
        raise TypeError(f"{name} must be a list, since a {type(items).__name__} has no order")


class Store:
    """The calls of TCPStore, FileStore and PrefixStore. Each is atomic, and any thread may make it.

    A key has at most 8 KiB and a value at most 64 MiB. Values come back as bytes.

    A call or its reply has at most 256 MiB, counting 8 extra bytes for each key and value. Going
    past a limit raises `ValueError`, as does an `add` that overflows or finds no integer, and
    nothing changes. A call that waits holds up no other. A forked child cannot use its parent's
    store, and opens its own.
    """

    __module__ = "rankwise"

    _store: _native.Store

    def __init__(self) -> None:
        raise TypeError("Store is abstract; make a TCPStore, FileStore or PrefixStore")

    def __reduce__(self) -> Any:
        raise TypeError("a store cannot be pickled; let each process open its own")

    @property
    def timeout(self) -> float:
        """The seconds that a wait lasts, unless it is given a timeout of its own."""
        return self._store.timeout

    def set(self, key: Text, value: Text) -> None:
        """Sets a key."""
        self._store.multi_set([text(key, "key")], [text(value, "value")])

    def get(self, key: Text, timeout: Time | None = None) -> bytes:
        """Waits until the key is set, and returns its value."""
        return self._store.multi_get([text(key, "key")], optional_seconds(timeout))[0]

    def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        """Sets several keys at once."""
        _require_order(keys, "keys")
        _require_order(values, "values")
        encoded = [text(value, "a value") for value in listed(values, "values")]
        self._store.multi_set(_keys(keys), encoded)

    def multi_get(self, keys: Iterable[Text], timeout: Time | None = None) -> list[bytes]:
        """Waits until all the keys are set, and returns their values."""
        _require_order(keys, "keys")
        return self._store.multi_get(_keys(keys), optional_seconds(timeout))

    def wait(self, keys: Text | Iterable[Text], timeout: Time | None = None) -> None:
        """Waits until all the keys are set. TimeoutError names the missing ones."""
        self._store.wait(_keys(keys), optional_seconds(timeout))

    def check(self, keys: Text | Iterable[Text]) -> bool:
        """Returns whether all the keys are set, without waiting."""
        return self._store.check(_keys(keys))

    def add(self, key: Text, amount: int) -> int:
        """Adds to a 64-bit counter, which is 0 when missing, and returns its new value."""
        return self._store.add(text(key, "key"), integer(amount, "amount", 64))

    def compare_set(self, key: Text, expected: Text, desired: Text) -> bytes:
        """Sets `desired` if the value is `expected`, and returns the value afterwards.

        A missing key counts as empty.
        """
        return self._store.compare_set(
            text(key, "key"), text(expected, "expected"), text(desired, "desired")
        )

    def delete(self, key: Text) -> bool:
        """Removes the key, and returns whether it was set."""
        return self._store.delete(text(key, "key"))

    def num_keys(self) -> int:
        """Counts the keys; on a PrefixStore, all those of the underlying store."""
        return self._store.num_keys()


def native_store(store: Store) -> _native.Store:
    if not isinstance(store, Store):
        raise TypeError(f"store must be a rankwise store, not {store!r}")
    return store._store


class TCPStore(Store):
    """A store that one process serves over TCP. As a context manager, it closes at the end.

    A server listens on `host` alone if that is an IP address or "localhost", and otherwise on every
    interface; port 0 picks a free port. A client waits at most `timeout` for the server to appear.
    Both prove that they know `token`, by default RANKWISE_TOKEN or else the user's key file.

    - **Descriptors.** A server needs one for each client. A job too large for `ulimit -n` is
      refused at once. Any other client for which there is none waits 2 s, and then gets a
      `RendezvousError` that names the limit.
    - **Strangers.** A connection that sends something else, or has not finished the handshake in 10
      s, is dropped.
    - **Loss.** Calls raise `PeerLostError` once the server has closed, died, or sent no heartbeat
      for `RANKWISE_HEARTBEAT_TIMEOUT` seconds (default 60). The keys are then lost, and a client
      does not reconnect.
    """

    __module__ = "rankwise"

    _store: _native.TCPStore

    def __init__(
        self,
        host: str,
        port: int,
        is_server: bool = False,
        timeout: Time = 300,
        token: Text | None = None,
    ) -> None:
        if is_server not in (True, False):
            raise TypeError(f"is_server must be True or False, not {is_server!r}")
        self._store = _native.tcp_store(
            text(host, "host"),
            integer(port, "port"),
            bool(is_server),
            seconds(timeout),
            optional_text(token, "token"),
        )

    @property
    def host(self) -> str:
        """The server's host."""
        return self._store.host

    @property
    def port(self) -> int:
        """The server's port, also when it was picked."""
        return self._store.port

    def post(self, log: Text, entry: Text) -> None:
        """Raises the counter `log` and sets the key `log/N` to the entry, as one step.

        So readers of `log/1`, `log/2` and so on see the same entries in the same order.
        """
        self._store.post(text(log, "log"), text(entry, "entry"))

    def post_on_disconnect(self, log: Text, entry: Text) -> None:
        """Has the server post the entry when this connection ends, however it does.

        It replaces the entry of an earlier call.
        """
        self._store.post_on_disconnect(text(log, "log"), text(entry, "entry"))

    def close(self, linger: Time = 30) -> None:
        """Disconnects. A server first waits, at most `linger`, for other processes to do so."""
        self._store.close(seconds(linger, "linger"))

    def __enter__(self) -> "TCPStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FileStore(Store):
    """A store in a file, which is created if needed and never removed.

    The file is readable by its owner only. Its keys outlast the job, so a job that wants an empty
    store needs a new path. It grows with every change. Waits poll, every 50 ms at the slowest.

    Opening a file that is damaged, of a later version or not a FileStore raises `RendezvousError`.
    A store that is already open raises `Error` when it comes to a damaged record, or finds that its
    file was cut short or replaced. The file is left unchanged. Only a torn last record, from a
    writer that died in mid-call, is dropped: it never took effect, and the next change overwrites
    it.

    A file system that refuses `fcntl` locks gives an error. One whose locks hold on one host only,
    such as NFS with `nolock`, cannot share a FileStore between hosts, and rankwise cannot tell that
    it is such a one. A change is synced to disk before its call returns.
    """

    __module__ = "rankwise"

    def __init__(self, path: Text | os.PathLike[Any], timeout: Time = 300) -> None:
        self._store = _native.file_store(os.fsencode(path), seconds(timeout))


class PrefixStore(Store):
    """A view of `store` that puts `prefix` and a slash before every key."""

    __module__ = "rankwise"

    def __init__(self, prefix: Text, store: Store) -> None:
        self._store = _native.prefix_store(text(prefix, "prefix"), native_store(store))


def refusals_of(server: TCPStore) -> str:
    """Returns sentences that name the clients which came with a different token, if any."""
    return server._store.refusals()
