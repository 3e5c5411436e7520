"""Other programs' bytes on the sockets of a job that this test has started."""

import contextlib
import itertools
import os
import random
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, Launched, eventually, freeze
from strangers import listening_ports

NOISE = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 4,
    "random": random.Random(1).randbytes(4000),
    "huge": (1 << 60).to_bytes(8, "little") * 8,
    "zeros": bytes(200),
    "silent": b"",
}


def test_a_running_job_has_few_ports_and_shrugs_them_off(backend, capfd):
    job = Job(3, backend)

    def body(group):
        group.barrier()
        ports = listening_ports()
        store = {("127.0.0.1", job.port)} if group.rank == 0 else set()
        assert store <= ports
        if "gloo" in backend:  # Its newer versions keep a port, which is theirs to guard.
            ports = store
        else:  # Each rank has a standby, and the first has the beacon.
            assert len(ports - store) == backend.endswith(("tcp", "ucx")) + 1 + (group.rank == 0)
        with contextlib.ExitStack() as stack:
            for port, noise in itertools.product(ports, NOISE.values()):
                stack.enter_context(socket.create_connection(port)).send(noise)
            with group.split(0) as other:
                assert (other.all_reduce(np.ones(100_000)) == 3).all()
        assert (group.all_reduce(np.ones(100_000)) == 3).all()

    job.run(body)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("noise", ["http", "random"])
def test_one_that_takes_gloos_port_gives_no_crash_and_no_wrong_result(noise):
    """Gloo takes the first caller, so this may fail the job. It depends on which end listens."""

    def body(group):
        pid = group.broadcast(os.getpid(), 1)
        x = np.arange(100_000.0)
        with contextlib.suppress(rw.Error):
            if group.rank == 1:
                freeze()
                y = np.zeros_like(x)
                group.recv(y, 0)
                assert (y == x).all()
                return
            eventually(lambda: Path(f"/proc/{pid}/stat").read_text().split()[2] == "T")
            work = group.isend(x, 1)
            eventually(listening_ports)
            with socket.create_connection(listening_ports().pop()) as stranger:
                stranger.send(NOISE[noise])
            os.kill(pid, signal.SIGCONT)
            work.wait()

    Launched(2, "gloo").run(body, timeout=3)
