"""The loop of bench/sweep.h in Python, on rankwise, mpi4py or torch. It runs on every rank.

It repeats the cells of a JSON file from rankwise-bench, so both languages measure the same sizes
with the same numbers of calls, and it writes a file of the same form.
"""

import argparse
import atexit
import importlib
import itertools
import json
import mmap
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Call = Callable[[int], object]  # Takes the root.

COLLECTIVES = (
    *("all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "ping_pong"),
    "barrier",
)
_PERIOD = 4093


class Rankwise:
    def __init__(self) -> None:
        import rankwise

        self._group = rankwise.init_process_group()
        self.rank: int = self._group.rank
        self.size: int = self._group.size
        self.description = f"rankwise {rankwise.__version__} ({self._group.backend})"

    def calls(self, x: Array, out: Array) -> dict[str, Call]:
        group, side, partner = self._group, self.rank % 2, self.rank ^ 1
        return {
            "all_reduce": lambda root: group.all_reduce(x, out=out),
            "all_reduce in place": lambda root: group.all_reduce(out),
            "broadcast": lambda root: group.broadcast(out, root),
            "all_gather": lambda root: group.all_gather(x, out=out),
            "reduce_scatter": lambda root: group.reduce_scatter(x, out=out),
            "all_to_all": lambda root: group.all_to_all(x, out=out),
            "ping_pong": lambda root: (
                group.send(x, partner) if root == side else group.recv(out, partner)
            ),
            "barrier": lambda root: group.barrier(),
        }

    def collect(self, value: float) -> list[float]:
        return list(self._group.all_gather_object(value))


class Mpi4py:
    def __init__(self) -> None:
        import mpi4py

        # Its default, "multiple", would make MPI take locks that this program does not need.
        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self._comm = MPI.COMM_WORLD
        self._in_place = MPI.IN_PLACE
        self.rank = self._comm.rank
        self.size = self._comm.size
        vendor, version = MPI.get_vendor()
        self.description = f"mpi4py {mpi4py.__version__} on {vendor} {'.'.join(map(str, version))}"

    def calls(self, x: Array, out: Array) -> dict[str, Call]:
        comm, in_place, side, partner = self._comm, self._in_place, self.rank % 2, self.rank ^ 1
        return {
            "all_reduce": lambda root: comm.Allreduce(x, out),
            "all_reduce in place": lambda root: comm.Allreduce(in_place, out),
            "broadcast": lambda root: comm.Bcast(out, root),
            "all_gather": lambda root: comm.Allgather(x, out),
            "reduce_scatter": lambda root: comm.Reduce_scatter_block(x, out),
            "all_to_all": lambda root: comm.Alltoall(x, out),
            "ping_pong": lambda root: (
                comm.Send(x, partner) if root == side else comm.Recv(out, partner)
            ),
            "barrier": lambda root: comm.Barrier(),
        }

    def collect(self, value: float) -> list[float]:
        return self._comm.allgather(value)


class Torch:
    backend = "gloo"

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._dist = self._torch.distributed
        self._dist.init_process_group(self.backend)
        self.rank: int = self._dist.get_rank()
        self.size: int = self._dist.get_world_size()
        self.description = f"torch {self._torch.__version__} ({self.backend})"
        atexit.register(self._dist.destroy_process_group)

    def calls(self, x: Array, out: Array) -> dict[str, Call]:
        dist, part, whole = self._dist, *map(self._torch.from_numpy, (x, out.reshape(-1)))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return {
            "all_reduce in place": lambda root: dist.all_reduce(whole),
            "broadcast": lambda root: dist.broadcast(whole, root),
            "all_gather": lambda root: gather(whole, part),
            "barrier": lambda root: dist.barrier(),
        }

    def collect(self, value: float) -> list[float]:
        values = [0.0] * self.size
        self._dist.all_gather_object(values, value)
        return values


class TorchOnRankwise(Torch):
    backend = "rankwise"


Library = Rankwise | Mpi4py | Torch
LIBRARIES: dict[str, type[Library]] = {
    "rankwise": Rankwise,
    "mpi4py": Mpi4py,
    "torch": Torch,
    "torch-rankwise": TorchOnRankwise,
}


class Placement:
    """Checks the latency between ranks 0 and 1 against --hop, as bench/placement.h does."""

    def __init__(self, library: Library, hop: list[int] | None) -> None:
        self._library = library
        self._range = hop
        self._turn = 0
        file = os.memfd_create("hop")
        os.ftruncate(file, mmap.PAGESIZE)
        pid, file = int(library.collect(os.getpid())[0]), int(library.collect(file)[0])
        if hop:
            with open(f"/proc/{pid}/fd/{file}", "r+b") as shared:
                self._flags = memoryview(mmap.mmap(shared.fileno(), 0)).cast("Q")

    def holds(self) -> bool:
        if not self._range:
            return True
        mine = statistics.median(self._latency() for _ in range(5)) if self._library.rank < 2 else 0
        return self._range[0] <= max(self._library.collect(mine)) <= self._range[1]

    def wait(self) -> bool:
        """Waits until the latency is in range, and returns whether it had to wait."""
        for naps in range(6000):
            if self.holds():
                return naps > 0
            time.sleep(0.02)
        raise TimeoutError("in two minutes the cores were never as far apart as --hop asks")

    def _latency(self) -> float:
        flags, turns = self._flags, range(self._turn + 1, self._turn + 101)
        self._turn = turns[-1]
        start = time.perf_counter_ns()
        if self._library.rank == 0:
            for turn in turns:
                flags[0] = turn
                while flags[16] != turn:
                    pass
        else:
            for turn in turns:
                while flags[0] != turn:
                    pass
                flags[16] = turn
        return (time.perf_counter_ns() - start) / (2 * len(turns))


def can_repeat(cell: dict[str, Any]) -> bool:
    return (
        cell["collective"] in COLLECTIVES
        and cell["type"] in ("float32", "none")
        and cell["redop"] in ("sum", "none")
    )


def pattern(rank: int) -> Array:
    """One period of a rank's input: small whole numbers, whose float sum is exact."""
    return np.random.default_rng(rank).integers(0, 1000, _PERIOD).astype(np.float32)


def link_bytes() -> int:
    """What this host has sent and received so far, apart from loopback."""
    rows = (
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().split("\n")
    )
    return sum(int(row[1]) + int(row[9]) for row in list(rows)[2:] if row and row[0] != "lo")


def expected(name: str, count: int, library: Library, root: int) -> list[Array]:
    """One period of each part of this rank's output."""
    parts = [pattern(rank) for rank in range(library.size)]
    if name in ("reduce_scatter", "all_to_all"):
        parts = [np.roll(part, -library.rank * count) for part in parts]
    if name in ("all_reduce", "reduce_scatter"):
        return [np.sum(parts, axis=0)]
    if name == "ping_pong":
        partner = library.rank ^ 1
        return parts[partner : partner + 1] if partner % 2 == root else []
    return parts if name in ("all_gather", "all_to_all") else [parts[root]]


def measure(
    library: Library,
    cell: dict[str, Any],
    model: dict[str, Any],
    memory: Array,
    placement: Placement,
) -> dict[str, Any]:
    name, count = cell["collective"], cell["count"]
    x = memory[0, : count * (library.size if name in ("reduce_scatter", "all_to_all") else 1)]
    out = memory[1, : count * (library.size if name in ("all_gather", "all_to_all") else 1)]
    if name == "all_gather":
        out = out.reshape(library.size, count)
    calls = library.calls(x, out)
    call = calls[f"{name} in place" if cell["in_place"] else name]
    roots = list(range(library.size)) if cell["root"] == "rotate" else [max(cell["root"], 0)]
    if name == "ping_pong":
        roots = [0, 1]
        call = call if library.rank ^ 1 < library.size else lambda root: None
    schedule = list(itertools.islice(itertools.cycle(roots), cell["iterations"]))
    source = out if cell["in_place"] or name == "broadcast" else x
    own_root = {"broadcast": library.rank, "ping_pong": library.rank % 2}.get(name)

    def after_rewriting(root: int) -> None:
        if own_root is None or root == own_root:
            source.fill(0)
        call(root)

    def prepare(root: int) -> None:
        x[...] = np.resize(pattern(library.rank), len(x))
        is_source = cell["in_place"] or (name == "broadcast" and library.rank == root)
        out[...] = x if is_source else np.nan

    def count_wrong(root: int) -> int:
        prepare(root)
        call(root)
        parts = expected(name, count, library, root)
        rows = zip(out.reshape(len(parts), count), parts, strict=True) if parts else ()
        return sum(int(np.count_nonzero(row != np.resize(part, count))) for row, part in rows)

    timed = after_rewriting if model.get("rewrite") else call
    prepare(roots[0])
    if cell["in_place"]:
        out[...] = 0  # Any other sum would overflow as it is repeated.
    times: list[float] = []
    moved = 0
    while len(times) < model["batches"]:
        if placement.wait() or not times:
            for root in itertools.islice(itertools.cycle(roots), cell["warmup"]):
                timed(root)
        calls["barrier"](0)
        moved = -link_bytes()
        calls["barrier"](0)
        start = time.perf_counter()
        for root in schedule:
            timed(root)
        slowest = max(library.collect(time.perf_counter() - start))
        moved += link_bytes()
        if placement.holds():
            times.append(slowest / len(schedule))
    wrong = sum(count_wrong(root) for root in sorted({roots[0], roots[-1]}))
    return {
        **{key: cell[key] for key in ("collective", "size", "type", "redop", "root")},
        "time_us": statistics.median(times) * 1e6,
        "link_bytes": moved / len(schedule),
        "wrong": sum(library.collect(wrong)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("cells", type=Path, help="a JSON file from rankwise-bench")
    parser.add_argument("--json", type=Path, required=True, help="where to write the results")
    options = parser.parse_args()
    model = json.loads(options.cells.read_text())
    cells = [cell for cell in model["results"] if can_repeat(cell)]

    library = LIBRARIES[options.library]()
    if model["pinned"]:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[library.rank % len(cores)]})

    # Two buffers that start on a page, as in C++. NumPy's own alignment varies from run to run.
    page = 1024
    length = (max((cell["size"] for cell in cells), default=0) // 4 // page + 1) * page
    spare = np.empty(2 * length + page, np.float32)
    memory = spare[-spare.ctypes.data // 4 % page :][: 2 * length].reshape(2, length)

    placement = Placement(library, model["hop"])
    results = [measure(library, cell, model, memory, placement) for cell in cells]
    if library.rank == 0:
        options.json.write_text(json.dumps({"library": library.description, "results": results}))
    wrong = sum(result["wrong"] for result in results)
    if wrong:
        print(f"{library.description} gave {wrong} wrong values", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
