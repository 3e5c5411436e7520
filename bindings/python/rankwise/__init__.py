"""Collective communication between processes, tied to no framework.

    import rankwise as rw

    rw.init_process_group()  # from the launcher's environment
    grads = rw.all_reduce(grads, op="avg")

Start the program with `rankwise run -n 4 program.py`.
"""

import importlib as _importlib
import typing as _typing

from rankwise import _native
from rankwise._core.functions import (
    all_gather,
    all_gather_object,
    all_gather_v,
    all_reduce,
    all_to_all,
    all_to_all_v,
    barrier,
    batch_p2p,
    broadcast,
    broadcast_object,
    empty,
    gather,
    gather_object,
    gather_v,
    irecv,
    irecv_object,
    isend,
    isend_object,
    new_group,
    probe,
    recv,
    recv_object,
    recv_v,
    reduce,
    reduce_scatter,
    scan,
    scatter,
    scatter_object,
    scatter_v,
    send,
    send_object,
    sendrecv,
    split,
    split_by_host,
)
from rankwise._core.group import Group
from rankwise._core.history import CallRecord
from rankwise._core.mesh import Mesh
from rankwise._core.messages import Message, P2POp
from rankwise._core.op import ANY_SOURCE
from rankwise._core.stores import FileStore, PrefixStore, Store, TCPStore
from rankwise._core.work import Work, wait_any
from rankwise._core.world import (
    destroy_process_group,
    find_free_port,
    get_backend,
    get_free_ports,
    get_local_rank,
    get_master_addr,
    get_master_port,
    get_rank,
    get_world_size,
    grow,
    init_process_group,
    is_distributed,
    is_initialized,
    main_first,
    shrink,
    synchronized,
)
from rankwise._errors import (
    AbortedError,
    Error,
    MismatchError,
    PeerLostError,
    RendezvousError,
    TimeoutError,
)

if _typing.TYPE_CHECKING:
    from rankwise import rpc
    from rankwise._session.session import Ref, Session
    from rankwise._session.worker import Worker, worker
else:

    def __getattr__(name: str) -> object:
        """These are imported on first use, which spares every other job the time."""
        if name in ("elastic", "jax", "rpc", "testing", "torch"):
            return _importlib.import_module(f"rankwise.{name}")
        if name in ("Ref", "Session", "Worker", "worker"):
            module = "worker" if name.lower() == "worker" else "session"
            value = getattr(_importlib.import_module(f"rankwise._session.{module}"), name)
            return globals().setdefault(name, value)
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")

    def __dir__() -> list[str]:
        """With the names that are not imported yet, so that help() and completion find them."""
        return list({*globals(), *__all__})


__version__: str = _native.version()

__all__ = [
    "ANY_SOURCE",
    "AbortedError",
    "CallRecord",
    "Error",
    "FileStore",
    "Group",
    "Mesh",
    "Message",
    "MismatchError",
    "P2POp",
    "PeerLostError",
    "PrefixStore",
    "Ref",
    "RendezvousError",
    "Session",
    "Store",
    "TCPStore",
    "TimeoutError",
    "Work",
    "Worker",
    "all_gather",
    "all_gather_object",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "barrier",
    "batch_p2p",
    "broadcast",
    "broadcast_object",
    "destroy_process_group",
    "empty",
    "find_free_port",
    "gather",
    "gather_object",
    "gather_v",
    "get_backend",
    "get_free_ports",
    "get_local_rank",
    "get_master_addr",
    "get_master_port",
    "get_rank",
    "get_world_size",
    "grow",
    "init_process_group",
    "irecv",
    "irecv_object",
    "is_distributed",
    "is_initialized",
    "isend",
    "isend_object",
    "main_first",
    "new_group",
    "probe",
    "recv",
    "recv_object",
    "recv_v",
    "reduce",
    "reduce_scatter",
    "rpc",
    "scan",
    "scatter",
    "scatter_object",
    "scatter_v",
    "send",
    "send_object",
    "sendrecv",
    "shrink",
    "split",
    "split_by_host",
    "synchronized",
    "wait_any",
    "worker",
]
