"""Forms a group of ours through a store of torch's."""

import contextlib
import json
import os
import secrets
import socket
import time
from datetime import timedelta

import torch.distributed as dist

import rankwise

_KEY = "rankwise"
_LOOPBACK = "127.0.0.1"


def meet(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: str | None
) -> rankwise.Group:
    """Rank 0 opens a door, a small store of ours, and leaves a note in torch's of where it is."""
    if size == 1:
        return rankwise.Group(rank=0, world_size=1, timeout=timeout, device=device)
    host = _own_address(store) if rank == 0 else None
    door = _open(store, host, timeout) if host else _find(store, timeout)
    try:
        group = rankwise.Group(
            rank=rank, world_size=size, store=door, master_addr=host, timeout=timeout, device=device
        )
    finally:
        door.close(linger=0 if rank else 2)
    # Now the door is shut, so a rank that starts over at once cannot come back through it.
    group.barrier()
    return group


def _token(secret: str) -> bytes:
    """Anyone may read torch's store, so the note alone must not let a stranger in."""
    return os.fsencode(secret + os.environ.get("RANKWISE_TOKEN", "").strip())


def _open(store: dist.Store, host: str, timeout: timedelta) -> rankwise.TCPStore:
    secret = secrets.token_hex(32)
    door = rankwise.TCPStore(host, 0, is_server=True, timeout=timeout, token=_token(secret))
    store.set(_KEY, json.dumps([host, door.port, secret]))
    return door


def _find(store: dist.Store, timeout: timedelta) -> rankwise.TCPStore:
    """torch's store may outlast a job, so the note may be an old one until rank 0 replaces it."""
    deadline = time.monotonic() + timeout.total_seconds()
    patience = 0.02
    while True:
        try:
            store.wait([_KEY], timeout)
        except RuntimeError as error:
            raise rankwise.RendezvousError(f"rank 0 did not appear: {error}", [0]) from error
        host, port, secret = json.loads(store.get(_KEY))
        try:
            return rankwise.TCPStore(host, port, timeout=patience, token=_token(secret))
        except rankwise.RendezvousError as error:
            if time.monotonic() > deadline:
                raise rankwise.RendezvousError(f"rank 0 was not reached: {error}", [0]) from error
        time.sleep(0.01)
        patience = min(2 * patience, 2.0)


def _own_address(store: dist.Store) -> str:
    """Where the other users of that store can reach this host."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        host = store.host
    else:
        host = os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()
    with contextlib.suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # It sends nothing.
                own: str = probe.getsockname()[0]
                # This host's name may mean loopback here, and a real address elsewhere.
                return host if own == "::1" or own.startswith("127.") else own
    return _LOOPBACK
