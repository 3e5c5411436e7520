"""One contender's turn in remote_calls.py. It prints microseconds for each case, as JSON."""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rankwise as rw

EMPTY, SENT, ECHOED = "empty call", "64 MiB there", "64 MiB there and back"
TASK = "empty task on 2 workers"
_BATCHES = 5

Figures = dict[str, float]


def nothing() -> None:
    pass


def last(x: Any) -> float:
    return float(x[-1])


def same(x: Any) -> Any:
    return x


def measure(call: Callable[[], Any], count: int, correct: Callable[[Any], Any]) -> float:
    """The median batch, after one to warm up."""
    times = []
    for _ in range(1 + _BATCHES):
        began = time.perf_counter()
        for _ in range(count):
            result = call()
        times.append((time.perf_counter() - began) / count * 1e6)
        if not correct(result):
            raise SystemExit("remote_loops.py: a result is wrong")
    return statistics.median(times[1:])


def calls(rpc: Any, convert: Callable[[Any], Any]) -> Figures:
    x = convert(np.arange(16 << 20, dtype=np.float32))
    return {
        EMPTY: measure(lambda: rpc.rpc_sync("1", nothing), 500, lambda got: got is None),
        SENT: measure(lambda: rpc.rpc_sync("1", last, (x,)), 4, lambda got: got == last(x)),
        ECHOED: measure(lambda: rpc.rpc_sync("1", same, (x,)), 4, lambda got: (got == x).all()),
    }


def our_rpc() -> Figures:
    rank = rw.init_process_group().rank
    with rw.rpc.init_rpc(str(rank)):
        return calls(rw.rpc, same) if rank == 0 else {}


def torch_rpc(**only: list[str]) -> Figures:
    """It gets a tensor, since it would copy a NumPy array into its pickle."""
    torch, rpc = (importlib.import_module(name) for name in ("torch", "torch.distributed.rpc"))
    rank = int(os.environ["RANK"])
    options = rpc.TensorPipeRpcBackendOptions(**only)
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    figures = calls(rpc, torch.from_numpy) if rank == 0 else {}
    rpc.shutdown()
    return figures


def tasks(on_both: Callable[[], list[Any]]) -> Figures:
    return {TASK: measure(on_both, 500, lambda got: got == [None, None])}


def session() -> Figures:
    with rw.Session.processes(2) as workers:
        return tasks(lambda: workers.submit_sync(nothing))


def mpi_pool() -> Figures:
    with importlib.import_module("mpi4py.futures").MPIPoolExecutor(2) as pool:
        return tasks(lambda: [each.result() for each in [pool.submit(nothing) for _ in range(2)]])


_LOOPS: dict[str, Callable[[], Figures]] = {
    "rpc": our_rpc,
    "torch-tcp": lambda: torch_rpc(_transports=["uv"], _channels=["basic"]),
    "torch": torch_rpc,
    "session": session,
    "mpi": mpi_pool,
}

if __name__ == "__main__" and (measured := _LOOPS[sys.argv[1]]()):
    print(json.dumps(measured))
