"""Tells whether an address is this host's, and at which address other nodes reach this host."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Any

_ANY_PORT = 9  # Connecting a datagram socket only chooses a route, and sends nothing.


def is_local(host: str) -> bool:
    if host.lower() == socket.gethostname().lower():
        return True
    for family, address in _resolved(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address[0], 0, *address[2:]))
            return True
    return False


def own_address(peers: Sequence[str]) -> str:
    """Returns the first of `peers` that is this host, or else our address on the way to one."""
    for host in peers:
        if is_local(host):
            return host  # A host's own name may resolve to loopback here, but not elsewhere.
        for family, address in _resolved(host):
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return socket.gethostname()


def _resolved(host: str) -> Iterator[tuple[socket.AddressFamily, Any]]:
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        yield from sorted((family, address) for family, _, _, _, address in found)
