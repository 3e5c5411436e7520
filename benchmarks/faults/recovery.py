"""Times one loss: until the survivors have their error, and until they have summed again."""

import datetime
import importlib
import os
import random
import signal
import socket
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import rankwise as rw
from fault_harness import HANG_SECONDS, forked_job
from hosts import Network
from processes import ProcessError

RANKS = 4
TORCH = "torch"
_LENGTH = 16_384


class Times(NamedTuple):
    """Seconds from the fault, for the slowest survivor."""

    error: float
    recovery: float


class _Rankwise:
    def __init__(self, rank: int, patience: float) -> None:
        self._group = rw.Group()

    def all_reduce(self, x: Any) -> None:
        self._group.all_reduce(x)

    def recover(self, error: Exception, survivors: list[int]) -> None:
        if not isinstance(error, rw.PeerLostError) or set(error.ranks or survivors) & {*survivors}:
            raise ProcessError(f"wrong blame: {error}")
        self._group = self._group.shrink()


class _Torch:
    """torch cannot find out who is left, so recover() is told the survivors."""

    def __init__(self, rank: int, patience: float) -> None:
        self._torch = importlib.import_module("torch")
        self._dist = dist = self._torch.distributed
        self._rank = rank
        self._store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self._join(rank, RANKS)
        dist.barrier()
        dist.set_timeout(datetime.timedelta(seconds=patience))

    @staticmethod
    def serve(address: str) -> Any:
        listener = socket.create_server((address, 0))
        own = {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
        store = importlib.import_module("torch.distributed").TCPStore
        return store(address, is_master=True, wait_for_workers=False, **own)

    def _join(self, rank: int, size: int) -> None:
        store = self._dist.PrefixStore(str(size), self._store)
        timeout = datetime.timedelta(seconds=HANG_SECONDS)
        self._dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timeout
        )

    def all_reduce(self, x: Any) -> None:
        self._dist.all_reduce(self._torch.from_numpy(x))

    def recover(self, error: Exception, survivors: list[int]) -> None:
        error.__traceback__ = None  # It holds the group, whose sockets the others wait on.
        self._dist.destroy_process_group()
        self._join(survivors.index(self._rank), len(survivors))


def measure(backend: str, fault: str, victim: int, patience: float) -> Times:
    """A partition cuts off ranks 2 and 3, whatever `victim` is. `backend` may be TORCH."""
    survivors = [0, 1] if fault == "partition" else [r for r in range(RANKS) if r != victim]

    def run_rank(rank: int, pipe: Connection) -> None:
        def add_up(size: int) -> None:
            x = np.ones(_LENGTH, np.float32)
            library.all_reduce(x)
            if not (x == size).all():
                raise ProcessError("wrong result")

        library = (_Torch if backend == TORCH else _Rankwise)(rank, patience)
        add_up(RANKS)
        pipe.send(None)
        try:
            while True:
                add_up(RANKS)
        except RuntimeError as error:
            noticed = time.monotonic()
            if rank in survivors:
                library.recover(error, survivors)
                add_up(len(survivors))
                pipe.send((noticed, time.monotonic()))
        signal.pause()

    variables = {
        "RANKWISE_BACKEND": backend,
        "RANKWISE_HEARTBEAT_TIMEOUT": str(patience),
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    store = [_Torch.serve] if backend == TORCH else []
    with Network(2) as network:
        near, far = network.hosts
        places = [near] * RANKS if backend == "shm" else [near, near, far, far]
        with forked_job(places, run_rank, variables, *store) as (ranks, _, _):
            for child in ranks:
                child.receive()
            time.sleep(random.uniform(0.05, 0.1))
            start = time.monotonic()
            if fault == "partition":
                far.cut_off()
            else:
                os.kill(ranks[victim].pid, signal.Signals[fault])
            reports = [ranks[rank].receive() for rank in survivors]
    if min(noticed for noticed, _ in reports) < start:
        raise ProcessError("a rank had an error before the fault")
    return Times(*(max(times) - start for times in zip(*reports, strict=True)))
