"""Ports for tests that run side by side."""

import socket

import pytest

_holders = []


def reserved_port():
    """A port on which a rank may listen, and which the kernel gives to nobody else in this test.

    A socket stays bound to it, without listening.
    """
    holder = socket.socket()
    _holders.append(holder)
    holder.bind(("", 0))
    # Set before the bind, this would let the kernel pick a port that another test has reserved.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return holder.getsockname()[1]


@pytest.fixture(autouse=True)
def release_ports():
    yield
    while _holders:
        _holders.pop().close()
