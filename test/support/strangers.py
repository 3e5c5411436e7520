"""A client that lacks the secret, for ports that the test itself has opened on loopback."""

import contextlib
import os
import pickle
import socket
import struct
from pathlib import Path

import rankwise as rw
from jobs import raises

_HELLO, _NOTICE, _PART = 1, 7, 11


def listening_ports():
    """Those of this process, over IPv4."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(os.readlink(descriptor))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    places = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return {(socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)) for host, port in places}


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def _frame(kind, payload):
    return struct.pack("<QII", len(payload), kind, 0) + payload


def send_a_trap(port, path, handler):
    """Sends a well-formed call whose unpickling would create `path`. It must be hung up on."""
    envelope = struct.pack("<BQiQ", 0, 1, 0, len(handler)) + handler.encode()
    call = _frame(_PART, pickle.dumps(_Trap(path))) + _frame(_NOTICE, envelope)
    for greeting in (b"", _frame(_HELLO, bytes(200))):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as stranger:
            stranger.sendall(greeting + call)
            with contextlib.suppress(ConnectionResetError):
                while stranger.recv(4096):
                    pass
    with raises(rw.RendezvousError, "different token"):
        rw._native.Node(b"a guess", 1000, False).connect("127.0.0.1", port, "it", 60)
