"""The default group, its helpers, and the package's surface."""

import inspect
import os
import pickle
import socket
import subprocess
import sys
import time

import numpy as np

import rankwise as rw
from jobs import Job, raises


def state():
    return (
        rw.is_initialized(),
        rw.is_distributed(),
        rw.get_rank(),
        rw.get_world_size(),
        rw.get_local_rank(),
        rw.get_master_addr(),
        rw.get_master_port(),
    )


def test_without_a_launcher_there_is_one_rank():
    assert state() == (False, False, 0, 1, 0, None, None)
    with raises(rw.Error, "init_process_group"):
        rw.barrier()
    with rw.init_process_group() as group:
        assert state() == (True, False, 0, 1, 0, None, None)
        assert (group.id, group.global_ranks, rw.get_backend()) == ("world", [0], "shm")
        assert rw.all_gather(np.arange(2)).tolist() == [[0, 1]]
        with raises(rw.Error, "exists already"):
            rw.init_process_group()
    assert not rw.is_initialized()
    rw.destroy_process_group()
    with raises(rw.Error, "init_process_group"):
        rw.barrier()


def test_arguments_replace_the_variables():
    job = Job(2)

    def body(rank):
        assert state() == (False, False, rank, 2, 0, "127.0.0.1", job.port)
        os.environ.update(RANK="7", WORLD_SIZE="9", MASTER_PORT="1")
        rw.init_process_group("shm", rank=1 - rank, world_size=2, master_port=job.port)
        assert state() == (True, True, 1 - rank, 2, 1 - rank, "127.0.0.1", job.port)
        rw.destroy_process_group()

    job.spawn(body)


def test_groups_beside_the_default_one():
    def body(world):
        with rw.Group() as other, rw.Group(world_size=1) as alone:
            work = other.all_reduce(10, async_op=True)
            assert (rw.all_reduce(1), work.wait(), alone.all_reduce(5)) == (2, 20, 5)
        assert world.all_reduce(1) == 2

    Job(2).run(body)


def test_synchronized_and_main_first(tmp_path):
    @rw.synchronized
    def write(name):
        """Its docstring."""
        time.sleep(0.05 * rw.get_rank())
        (tmp_path / name).touch()
        return name

    def body(group):
        assert write(f"rank{group.rank}") == f"rank{group.rank}"
        assert len(list(tmp_path.glob("rank*"))) == 3
        with rw.main_first():
            first = not (tmp_path / "cache").exists()
            time.sleep(0.05)
            (tmp_path / "cache").touch()
        return first

    assert Job(3).run(body) == [True, False, False]
    with rw.main_first():
        assert (write("alone"), write.__doc__) == ("alone", "Its docstring.")


def test_free_ports():
    ports = [*rw.get_free_ports(20)]
    assert len(set(ports)) == 20
    socket.create_server(("127.0.0.1", rw.find_free_port())).close()
    with raises(ValueError):
        rw.get_free_ports(-1)


def test_errors_survive_pickling():
    for name in ("Mismatch", "PeerLost", "Timeout", "Aborted", "Rendezvous"):
        error = pickle.loads(pickle.dumps(getattr(rw, f"{name}Error")("text", [1, 3])))
        assert isinstance(error, rw.Error)
        assert isinstance(error, RuntimeError)
        assert (type(error).__name__, str(error), error.ranks) == (f"{name}Error", "text", [1, 3])


def test_functions_match_the_methods_and_all_is_documented():
    for name in rw.__all__:
        public = getattr(rw, name)
        assert public.__doc__, name
        if hasattr(rw.Group, name):
            function = dict(inspect.signature(public).parameters)
            method = dict(inspect.signature(getattr(rw.Group, name)).parameters)
            del function["group"], method["self"]
            assert function == method


def test_the_public_modules_list_their_api_and_nothing_else():
    program = """
import rankwise as rw

def public(module):
    return {name for name in dir(module) if not name.startswith("_")}

assert public(rw) == set(rw.__all__), public(rw) ^ set(rw.__all__)
assert public(rw.rpc) == set(rw.rpc.__all__), public(rw.rpc) ^ set(rw.rpc.__all__)
"""
    # In a new process, where nothing has asked for the names that are imported on first use.
    subprocess.run([sys.executable, "-c", program], check=True)
