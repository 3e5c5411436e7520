"""Times small calls of torch.distributed on rankwise and on a backend that does nothing.

It runs on every rank, and needs torch 2.16 or later. The difference is all that rankwise adds to
torch's own cost, the exchange between the ranks included. It is the median over pairs of rounds.
"""

import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import comparison
import rankwise.torch
from rankwise._arrays import torch_internals

_CALLS, _ROUNDS = 2000, 31
_Finished = torch_internals.finished_work_class()


class DoesNothing(dist.BackendBase):  # type: ignore[misc]
    """As a backend must, it returns a finished Work that has the call's outputs."""

    def allreduce(self, tensors: Any, _: Any) -> Any:
        return _Finished(tensors)

    broadcast = allreduce

    def all_gather_single(self, output: Any, x: Any, _: Any) -> Any:
        return _Finished([output])

    def barrier(self, _: Any) -> Any:
        return _Finished([])

    def getBackendName(self) -> str:
        return "nothing"


def calls_on(group: Any, x: Any, out: Any) -> dict[str, Callable[[], object]]:
    return {
        "all_reduce": lambda: dist.all_reduce(x, group=group),
        "broadcast": lambda: dist.broadcast(x, 0, group),
        "all_gather": lambda: dist.all_gather_single(out, x, group),
        "barrier": lambda: dist.barrier(group),
        "all_reduce, async": lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
    }


def microseconds(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6


def main() -> None:
    def create(options: Any, _: object) -> DoesNothing:
        return DoesNothing(options.group_rank, options.group_size)

    dist.Backend.register_backend("nothing", create, True, ["cpu"])
    dist.init_process_group("rankwise")
    native = rankwise.torch.group()
    x, out = torch.zeros(2), torch.zeros(2 * native.size)
    columns = {
        "nothing": calls_on(dist.new_group(backend="nothing"), x, out),
        "rankwise": calls_on(dist.new_group(), x, out),
        "native": {
            "all_reduce": lambda: native.all_reduce(x),
            "broadcast": lambda: native.broadcast(x, 0),
            "all_gather": lambda: native.all_gather(x, out=out),
            "barrier": native.barrier,
            "all_reduce, async": lambda: native.all_reduce(x, async_op=True).wait(),
        },
    }
    lines = [f"{'Microseconds for 8 B':20}{'nothing':>10}{'rankwise':>10}{'more':>8}{'native':>10}"]
    for name in columns["nothing"]:
        times: dict[str, list[float]] = {column: [] for column in columns}
        for column in comparison.take_turns(columns, _ROUNDS, announce=False):
            times[column].append(microseconds(columns[column][name]))
        nothing, ours, direct = map(statistics.median, times.values())
        more = statistics.median(map(operator.sub, times["rankwise"], times["nothing"]))
        lines.append(f"{name:20}{nothing:10.1f}{ours:10.1f}{more:8.1f}{direct:10.1f}")
    x.fill_(1)
    columns["rankwise"]["all_reduce"]()
    if x.tolist() != [native.size] * 2:
        raise SystemExit(f"the sum is wrong: {x}")
    if native.rank == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
