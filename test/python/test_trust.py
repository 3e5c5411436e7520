"""Every job has a secret, and what leaves a host is encrypted."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE, RANKWISE, environment
from hosts import Network
from jobs import Job, Spread, context, raises
from marks import needs_hosts
from processes import running

KEY = "0123456789abcdef" * 4


def key_file(config, text, mode=0o600):
    path = config / "rankwise" / "key"
    path.parent.mkdir(parents=True)
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path


def sum_of_ranks(_):
    with rw.init_process_group() as group:
        return group.all_reduce(1)


def test_ranks_that_start_together_make_one_private_key(tmp_path):
    assert Job(8, XDG_CONFIG_HOME="", HOME=str(tmp_path)).spawn(sum_of_ranks) == [8] * 8
    (path,) = (tmp_path / ".config" / "rankwise").iterdir()
    assert (path.name, path.stat().st_mode & 0o777) == ("key", 0o600)
    assert len(bytes.fromhex(path.read_text())) == 32


def test_one_rank_makes_no_key(tmp_path):
    assert Job(1, XDG_CONFIG_HOME=str(tmp_path)).spawn(sum_of_ranks) == [1]
    assert list(tmp_path.iterdir()) == []


@needs_hosts
@pytest.mark.parametrize("tmp", ["rw", "ro", "taken"])
def test_one_host_needs_no_home(tmp, monkeypatch):
    monkeypatch.chdir("/")  # The checkout may lie in /tmp, which this test hides.

    def body(rank):
        os.environ.update(HOME="/nonexistent/home", XDG_CONFIG_HOME="")
        return sum_of_ranks(rank), Path(f"{root}/rankwise-0/key").exists()

    root = "/tmp" if tmp == "rw" else "/dev/shm"
    with Network(1) as network:
        (host,) = network.hosts
        host.run("mount", "-t", "tmpfs", "-o", "ro" if tmp == "ro" else "rw", "none", "/tmp")
        host.run("mount", "-t", "tmpfs", "none", "/dev/shm")
        if tmp == "taken":
            host.run("install", "-d", "-m", "700", "-o", "nobody", "/tmp/rankwise-0")
        assert Spread(network, "aa").spawn(body) == [(2, True)] * 2


@pytest.mark.parametrize(
    "pasted",
    [KEY, f"  {KEY}\r\n\r\n", f"\ufeff{KEY.upper()}\n", f"{KEY[:40]}\n{KEY[40:]}\n"],
    ids=["bare", "spaces", "bom", "wrapped"],
)
def test_a_pasted_key_is_the_same_key(tmp_path, pasted):
    key_file(tmp_path / "0", KEY + "\n")
    key_file(tmp_path / "1", pasted)

    def body(rank):
        os.environ["XDG_CONFIG_HOME"] = str(tmp_path / str(rank))
        if rank == 2:
            os.environ["RANKWISE_TOKEN"] = pasted.lstrip("\ufeff")
        return sum_of_ranks(rank)

    assert Job(3).spawn(body) == [3] * 3


def test_a_typed_token_is_stretched_with_scrypt():
    stretched = hashlib.scrypt(
        b"open sesame", salt=b"rankwise token", n=1 << 14, r=8, p=1, dklen=32
    )

    def body(rank):
        with rw.init_process_group(token=[" open sesame\r\n", stretched.hex()][rank]) as group:
            return group.all_reduce(1)

    assert Job(2).spawn(body) == [2, 2]


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [(KEY, 0o644, "chmod 600"), (" \n", 0o600, "is empty"), ("x" * 5000, 0o600, "over 4 KiB")],
    ids=["open", "empty", "long"],
)
def test_a_bad_key_file_is_named_and_left_alone(tmp_path, text, mode, words):
    path = key_file(tmp_path, text, mode)

    def body(_):
        with raises(rw.Error, str(path), words):
            rw.init_process_group()

    Job(2, XDG_CONFIG_HOME=str(tmp_path)).spawn(body)
    assert path.read_text() == text


_SRUN = {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "node-a,node-b",
    "SLURM_JOB_ID": "7",
}


@needs_hosts
@pytest.mark.parametrize("meeting", ["variables", "srun", "file"])
def test_another_key_gets_the_cure_at_once_and_the_master_says_whom_it_refused(tmp_path, meeting):
    refused = context.Event()

    def body(rank):
        os.environ["XDG_CONFIG_HOME"] = str(tmp_path / str(rank))
        options = {}
        if meeting == "srun":
            for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
                del os.environ[name]
            os.environ.update(_SRUN)
            os.environ.update(SLURM_PROCID=str(rank), SLURM_NODEID=str(rank), SLURM_LOCALID="0")
        elif meeting == "file":
            options = {"store": rw.FileStore(tmp_path / "store"), "master_addr": "node-a"}
        if rank == 0:
            with raises(rw.RendezvousError, "rank 1", "refused from 10.77.0.2", "node-b, pid"):
                rw.init_process_group(timeout=4, **options)
            assert refused.is_set()
            return
        path = tmp_path / "1" / "rankwise" / "key"
        with raises(rw.RendezvousError, "Set RANKWISE_TOKEN", f"scp -p node-a:{path} {path}"):
            rw.init_process_group(timeout=PATIENCE, **options)
        refused.set()

    with Network(2) as network:
        Spread(network, "ab").spawn(body)
    if meeting == "file":
        key = (tmp_path / "0" / "rankwise" / "key").read_bytes().strip()
        assert key not in (tmp_path / "store").read_bytes()


def launchers(network, stack, program, variables):
    flags = ["--nnodes", 2, "--master-addr", "node-a", "--join-timeout", 6, "-n", 1]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [
        stack.enter_context(
            running(
                [*host.prefix(), *RANKWISE, "run", *flags, "--node-rank", node, *program],
                env=environment(**variables[node]),
                **options,
            )
        )
        for node, host in enumerate(network.hosts)
    ]


@needs_hosts
def test_a_launcher_with_another_key_is_refused(tmp_path):
    with Network(2) as network, contextlib.ExitStack() as stack:
        variables = [{"XDG_CONFIG_HOME": str(tmp_path / name)} for name in "ab"]
        nodes = launchers(network, stack, ["true"], variables)
        first, second = (node.communicate(timeout=PATIENCE)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [1, 1]
    assert "node 1 did not join" in first and "refused from 10.77.0.2" in first
    assert "scp -p node-a:" in second


_TALKER = """
import os, numpy as np, rankwise as rw, rankwise.rpc as rpc

def array(word, repeats):
    return np.frombuffer(word.encode() * repeats, np.uint8).copy()

group = rw.init_process_group()
store = rw.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store.set("key", "in the store")
for repeats in (1, 100_000):
    group.broadcast(array("a collective", repeats), 0)
    group.broadcast_object("a broadcast object" * repeats, 1)
    if group.rank == 0:
        group.send(array("a message", repeats), 1)
        group.send_object("a sent object" * repeats, 1)
    else:
        group.recv(array("a message", repeats), 0)
        group.recv_object(0)
rpc.init_rpc(f"worker{group.rank}")
assert rpc.rpc_sync(f"worker{1 - group.rank}", len, (array("a remote call", 9),)) == 117
rpc.join_rpc()
print(os.environ["RANKWISE_TOKEN"])
with rw.Session.attach() as session:
    session.submit_sync(len, "a Session's task")
"""
_ARRAYS = [b"a collective", b"a message"]
_REST = [b"in the store", b"a broadcast object", b"a sent object", b"a remote call", b"'s task"]


@needs_hosts
@pytest.mark.parametrize(("encrypt", "readable"), [("", []), ("0", _ARRAYS)])
def test_a_capture_shows_at_most_the_arrays(tmp_path, encrypt, readable):
    (script := tmp_path / "talker.py").write_text(_TALKER)
    key_file(tmp_path, KEY)
    variables = {"XDG_CONFIG_HOME": str(tmp_path), "RANKWISE_ENCRYPT": encrypt}
    with Network(2) as network, contextlib.ExitStack() as stack:
        with network.hosts[0].capture() as frames:
            nodes = launchers(network, stack, [sys.executable, script], [variables] * 2)
            outputs = [node.communicate(timeout=PATIENCE)[0] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], outputs
    token = outputs[0].split()[-1]
    assert token != KEY and token == outputs[1].split()[-1]
    secrets = [each for text in (KEY, token) for each in (text.encode(), bytes.fromhex(text))]
    assert len(frames) > 5_000_000
    assert [
        text for text in (*_ARRAYS, *_REST, *secrets, b"--nnodes") if text in frames
    ] == readable


def test_ranks_must_agree_on_encryption():
    def body(rank):
        os.environ["RANKWISE_ENCRYPT"] = [" On", "0"][rank]
        with raises(rw.RendezvousError, "RANKWISE_ENCRYPT", "has 1", "has 0", ranks=[1]):
            rw.init_process_group()

    Job(2, "tcp").spawn(body)


def test_a_bad_value_for_encryption_is_named():
    def body(_):
        with raises(ValueError, 'RANKWISE_ENCRYPT="never"'):
            rw.init_process_group()

    Job(1, RANKWISE_ENCRYPT="never").spawn(body)


@pytest.mark.parametrize(
    ("backend", "encrypt", "words"),
    [
        ("shm+tcp", "1", "TLS 1.3 for all traffic"),
        ("tcp", "0", "TLS 1.3 for all but arrays"),
        ("gloo", "1", "TLS 1.3 for the store, and none for calls"),
    ],
)
def test_status_says_what_is_encrypted(backend, encrypt, words):
    def body(group):
        command = [*RANKWISE, "status", str(os.getpid())]
        text = group.rank == 0 and subprocess.check_output(command, env=environment(), text=True)
        group.all_reduce(np.ones(1))
        return text

    text, _ = Job(2, backend, RANKWISE_ENCRYPT=encrypt).run(body)
    assert text.splitlines()[0].endswith(f"over {backend}. Encryption: {words}")
