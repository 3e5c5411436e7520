"""Runs a task in one child after another, each with less or more room, and prints how it went.

It is a program of its own, since libuv, OpenSSL and UCX are most fragile on their first use.
"""

import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import rankwise as rw

_KINDS = {"-n": resource.RLIMIT_NOFILE, "-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}


def leave(flag, amount):
    """Sets the limit with that flag of ulimit's, to leave so many descriptors or MiB."""
    if flag == "-n":
        limit = len(os.listdir("/proc/self/fd")) - 1 + amount
    else:
        field = "VmSize:" if flag == "-v" else "VmData:"
        kib = int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])
        limit = (kib << 10) + (amount << 20)
    resource.setrlimit(_KINDS[flag], (limit, limit))


def store():
    rw.TCPStore("127.0.0.1", 0, is_server=True).set("a", "b")


def rpc():
    server, client = (rw._native.Node(b"token", 1 << 16, False) for _ in range(2))
    client.connect("127.0.0.1", server.listen("127.0.0.1", 0), "the server", 60)


def rank_of_group(backend, rank, port):
    group = rw.Group(backend, rank=rank, world_size=2, master_addr="127.0.0.1", master_port=port)
    assert group.all_reduce(np.ones(1000), async_op=True).wait().sum() == 2000
    received = np.zeros(1000)
    receiving = group.irecv(received, 1 - rank)
    group.send(np.ones(1000), 1 - rank)
    receiving.wait()
    assert received.sum() == 1000
    group.barrier()
    group.close()


def attempt(task, flag, amount, port):
    alone = {"store": store, "rpc": rpc}.get(task)
    peer = None if alone else os.fork()
    if peer == 0:
        try:
            rank_of_group(task, 0, port)
        finally:
            os._exit(0)
    if (child := os.fork()) == 0:
        outcome = "ok"
        try:
            leave(flag, amount)
            alone() if alone else rank_of_group(task, 1, port)
        except rw.Error as error:
            outcome = str(error)
        except BaseException:
            outcome = traceback.format_exc()
        print(json.dumps(outcome), flush=True)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if peer:
        os.kill(peer, signal.SIGKILL)
        os.waitpid(peer, 0)
    if code != 0:
        print(json.dumps(f"exit code {code}"), flush=True)


if __name__ == "__main__":
    task, flag, amounts, port = json.loads(sys.argv[1])
    for amount in amounts:
        attempt(task, flag, amount, port)
