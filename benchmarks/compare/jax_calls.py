"""Compares rankwise.jax.all_reduce with JAX's psum over Gloo and with mpi4jax, on two ranks.

All run in the same processes, under Open MPI's launcher, and take turns. mpi4jax has no wheel, so
it takes part only if you have installed it for the Open MPI in build/peers.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import comparison
import mpi_install
import rankwise as rw
import rankwise.jax
from processes import Command, run

_RANKS = 2
_SIZES = [8 * 4**power for power in range(12)]
_PORTS = {"rankwise": 29500, "jax": 29501}

Step = Callable[[Any], Any]
Contender = tuple[Step, Callable[[Step], Step], Step]
"""A library's sum, how to compile a function for it, and how to place an array."""


def contenders(rank: int) -> dict[str, Contender]:
    jax.distributed.initialize(f"127.0.0.1:{_PORTS['jax']}", _RANKS, rank)
    rw.init_process_group(master_addr="127.0.0.1", master_port=_PORTS["rankwise"])
    mesh, split = jax.make_mesh((_RANKS,), ("ranks",)), PartitionSpec("ranks")

    def across_ranks(function: Step) -> Step:
        return jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        )

    def shard(x: Any) -> Any:
        return jax.make_array_from_process_local_data(NamedSharding(mesh, split), x)

    found: dict[str, Contender] = {
        "rankwise": (rw.jax.all_reduce, jax.jit, jax.device_put),
        "psum": (lambda x: jax.lax.psum(x, "ranks"), across_ranks, shard),
    }
    if importlib.util.find_spec("mpi4jax"):
        mpi4jax, mpi = map(importlib.import_module, ("mpi4jax", "mpi4py.MPI"))
        found["mpi4jax"] = (lambda x: mpi4jax.allreduce(x, op=mpi.SUM), jax.jit, jax.device_put)
    return found


def measure(rank: int, rounds: int) -> None:
    libraries = contenders(rank)
    for in_loop in (False, True):
        lines, ratios = [], []
        for size in _SIZES:
            count = max(min((32 << 20) // size, 100), 2)
            runs = {}
            for name, (add, compiled, place) in libraries.items():

                def mean(x: Any, add: Step = add) -> Any:
                    return add(x) / _RANKS

                def loop(x: Any, count: int = count, mean: Step = mean) -> Any:
                    return jax.lax.fori_loop(0, count, lambda _, y: mean(y), x)

                x = place(np.full(size // 4, 2 * rank, np.float32))
                runs[name] = compiled(loop if in_loop else mean), x
            times: dict[str, list[float]] = {name: [] for name in runs}
            for name in comparison.take_turns(runs, rounds + 1, announce=False):
                function, x = runs[name]
                rw.barrier()
                start = time.perf_counter()
                for _ in range(1 if in_loop else count):
                    x = function(x)
                x.block_until_ready()
                times[name].append(rw.all_reduce(time.perf_counter() - start, "max") / count * 1e6)
                if not (np.asarray(x.addressable_data(0)) == _RANKS - 1).all():
                    raise RuntimeError(f"{name} gave a wrong sum")
            ours, *others = (statistics.median(each[1:]) for each in times.values())
            ratios.append([each / ours for each in others])
            lines.append(f"{size:>10}" + "".join(f"{each:12.1f}" for each in (ours, *others)))
        if rank == 0:
            print(
                "Microseconds a call,", "in a compiled loop" if in_loop else "dispatched one by one"
            )
            print(f"{'bytes':>10}" + "".join(f"{name:>12}" for name in libraries), *lines, sep="\n")
            for name, each in zip(list(libraries)[1:], zip(*ratios, strict=True), strict=True):
                mean_ratio = statistics.geometric_mean(each)
                print(f"{name}'s time over rankwise's: {mean_ratio:.2f} (worst {min(each):.2f})")


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=comparison.positive, default=5)
    options = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return measure(int(os.environ["OMPI_COMM_WORLD_RANK"]), options.rounds)
    print(comparison.MACHINE.format(**comparison.describe_machine()))
    mpi = mpi_install.set_up("openmpi", comparison.MPI_FOLDER)
    variables = mpi.environment(_RANKS, "sm") | {"JAX_PLATFORMS": "cpu"}
    with comparison.isolated_host():
        print(
            run(Command([*mpi.launcher(_RANKS), sys.executable, *sys.argv], variables), timeout=900)
        )


if __name__ == "__main__":
    main()
