"""Calls of every sort with known results, for the fault benchmark and the soak."""

import numpy as np
from numpy.typing import NDArray

import rankwise as rw
from processes import ProcessError

COLLECTIVES = ("all_reduce", "async", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
CALLS = (*COLLECTIVES, "ring", "split")


def call(group: rw.Group, kind: str, step: int, length: int) -> None:
    """Makes one call, whose inputs depend on `step`, and checks its result."""
    rank, size = group.rank, group.size
    values = np.arange(size, dtype=np.float32) + step % 1000
    x = np.full(length, values[rank])
    expected: NDArray[np.float32] | np.float32 = values.sum()
    match kind:
        case "all_reduce":
            result = group.all_reduce(x)
        case "async":
            result = group.all_reduce(x, async_op=True).wait()
        case "broadcast":
            result, expected = group.broadcast(x, step % size), values[step % size]
        case "all_gather":
            result, expected = group.all_gather(x), values[:, None]
        case "reduce_scatter":
            result = group.reduce_scatter(np.tile(x, (size, 1)))
        case "all_to_all":
            result, expected = group.all_to_all(np.tile(x, (size, 1))), values[:, None]
        case "ring":
            result, expected = np.zeros_like(x), values[rank - 1]
            receive = group.irecv(result, (rank - 1) % size)
            group.send(x, (rank + 1) % size)
            receive.wait()
        case _:
            half = group.split(rank % 2)
            assert half is not None
            with half:
                result, expected = half.all_reduce(x), values[rank % 2 :: 2].sum()
    if not (result == expected).all():
        raise ProcessError(f"wrong result of {kind} of {length} at step {step} on {group.id}")
