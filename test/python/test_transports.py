"""What holds for every transport as a guest in the process: loading, signals, descriptors."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import BUILD, REPO, environment, rankwise
from jobs import Job, die, raises

each_transport = pytest.mark.parametrize("transport", ["tcp", "gloo", "ucx"])


@pytest.mark.parametrize(
    ("backend", "hosts", "loaded"),
    [
        ("auto", "aa", []),
        ("shm+ucx", "aa", []),
        ("auto", "ab", []),
        ("gloo", "aa", ["libgloo"]),
        ("ucx", "aa", ["libucp"]),
    ],
)
def test_one_is_loaded_only_when_needed(backend, hosts, loaded):
    def body(rank):
        os.environ["RANKWISE_HOST_ID"] = hosts[rank]
        with rw.init_process_group():
            maps = Path("/proc/self/maps").read_text()
        return [name for name in ("libgloo", "libucp") if name in maps]

    assert Job(2, backend).spawn(body) == [loaded] * 2


def test_a_build_without_them_says_so(tmp_path):
    off = ["-DCMAKE_DISABLE_FIND_PACKAGE_Gloo=ON"]
    absent = "-DCMAKE_DISABLE_FIND_PACKAGE_ucx=ON"
    subprocess.run(["cmake", "-S", REPO, "-B", tmp_path, "-GNinja", *off, absent], check=True)
    rules = (tmp_path / "build.ninja").read_text()
    assert "rankwise-gloo" not in rules and "rankwise-ucx" not in rules

    # The options change nothing else, so the library alone is such a build.
    shutil.copy(BUILD / "librankwise.so", tmp_path)
    env = environment(LD_PRELOAD=str(tmp_path / "librankwise.so"))
    for name in ("shm", "tcp"):
        ran = rankwise("bench", "-e", "8", "-n", "2", env=env | {"RANKWISE_BACKEND": name})
        assert "Wrong values: 0" in ran.stdout
    for name in ("gloo", "ucx"):
        stderr = rankwise("bench", env=env | {"RANKWISE_BACKEND": name}, code=1).stderr
        assert "built without it" in stderr and f"lib{name}-dev" in stderr


@each_transport
@pytest.mark.parametrize("trial", range(10))
def test_sending_to_a_dying_peer_raises_no_sigpipe_and_prints_nothing(transport, trial, capfd):
    def body(group):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As in a C++ program.
        x = np.zeros(1000 if trial % 2 else 1_000_000)
        with raises(rw.PeerLostError, ranks=[1]):
            group.barrier()
            if group.rank == 1:
                threading.Timer(0.01 + trial / 500, die).start()
            while True:
                group.broadcast(x, 0)
                group.send(x, 1) if group.rank == 0 else group.recv(x)
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == set()

    Job(2, transport).run(body, killed=[1])
    assert capfd.readouterr() == ("", "")


@each_transport
def test_running_out_of_descriptors_is_explained(transport):
    def body(world):
        with raises(rw.RendezvousError, "rank 1 (", "ulimit -n"):
            if world.rank == 1:
                # Above all that are open, so that closing one frees it, as in a real shortage.
                limit = max(map(int, os.listdir("/proc/self/fd"))) + 1
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
                with contextlib.suppress(OSError):
                    while True:
                        os.open(os.devnull, os.O_RDONLY)
            world.split(0)

    Job(2, transport).run(body)
