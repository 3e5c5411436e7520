"""Calls to functions on other ranks, by the workers' names.

**What travels.** Functions, arguments and results are pickled with cloudpickle, so workers need the
same minor version of Python.

A function or class from a module travels by name, and uses the callee's globals. So does one from
the top level of the script, if both workers defined it alike before `init_rpc`. Any other, such as
a lambda, travels by value, with copies of the caller's globals, so changes to those are lost.

NumPy arrays, tensors and JAX arrays go to the socket from their own memory, and arrive in memory of
their own. A strided one is copied first. A result is read while it is sent, so return a copy of an
array that other handlers change. A tensor keeps its memory format and `requires_grad`, but no
gradient flows back, and it cannot be resized. A CUDA tensor passes through the host to the
receiver's current GPU; that has never run on a GPU.

**Errors.**

- An exception is raised again with its type. The worker's name and the remote traceback are added
  to its message, or become its `__cause__` if the class words its own message, as `KeyError` does.
  One that cannot be rebuilt, and `SystemExit`, become `rpc.RemoteError`.
- A call that takes longer than its timeout, by default the group's, raises `rw.TimeoutError`. It
  may still run, but only with the arguments as they were: one that times out or is interrupted
  while its arrays are being sent is not run. Nothing is ever sent twice.
- A callee that dies, leaves or misses its heartbeats fails its calls with `rw.PeerLostError`. Calls
  among the others go on. `sync_rpc` and `join_rpc` wait for those, and then raise it too; if the
  job's store was lost, at once.
- Once `sync_rpc` has timed out or been interrupted, or the default group is destroyed, it and
  `join_rpc` only raise.
- Futures' callbacks share a thread. One may call another future's `result()`, but not
  `concurrent.futures.wait`.

**Limits.** A request or a reply may have `max_message_bytes`: the least of all workers', by default
16 GiB. At most `threads` handlers run at once, by default 64, and further requests wait. Once a
worker has 4096 calls or 256 MiB unanswered at another, its next call waits until its timeout. Calls
nest up to 256 levels.

Each level of nested calls has its own threads and queue, so handlers that wait for calls cannot
starve those. A call counts as nested when it is made on the handler's own thread.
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
