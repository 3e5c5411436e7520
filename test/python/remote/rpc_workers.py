"""Runs a test's code as the workers of an RPC job."""

import builtins
import threading

from jobs import Job
from rankwise import rpc


def run(size, body, backend="auto", **options):
    """`body(rank)` on workers "w0", "w1" and so on, whose `builtins.here` their handlers share."""

    def as_worker(group):
        builtins.here = {"gate": threading.Event(), "seen": [], "group": group}
        with rpc.init_rpc(f"w{group.rank}", **options):
            return body(group.rank)

    return Job(size, backend).run(as_worker)


def same(value):
    return value
