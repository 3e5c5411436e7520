"""Calls to functions on other ranks, by the workers' names.

rw.init_process_group()
with rpc.init_rpc(f"worker{rw.get_rank()}"):
    total = rpc.rpc_sync("worker0", np.add, args=(x, y))
"""

from rankwise._rpc.calls import (
    init_rpc,
    join_rpc,
    register_handler,
    rpc_async,
    rpc_sync,
    sync_rpc,
    worker_names,
)
from rankwise._rpc.errors import RemoteError

__all__ = [
    "RemoteError",
    "init_rpc",
    "join_rpc",
    "register_handler",
    "rpc_async",
    "rpc_sync",
    "sync_rpc",
    "worker_names",
]
