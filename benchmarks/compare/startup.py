"""Times a whole job whose Python ranks only start, form a group, pass a barrier and exit.

It runs in a network namespace, and so needs root: the other launchers listen on every interface.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hosts
import peers

_PEERS = Path(__file__).resolve().parents[2] / "build" / "peers"
_OURS = "rankwise run + rankwise"

# Each leaves `rank` and `size`, which the job then reports.
_PROGRAMS = {
    "rankwise": """
import rankwise as rw
rw.init_process_group()
rw.barrier()
rank, size = rw.get_rank(), rw.get_world_size()
""",
    "mpi4py": """
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
""",
    "torch": """
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
rank, size = dist.get_rank(), dist.get_world_size()
dist.destroy_process_group()
""",
}
_REPORT = "import os; os.write(1, b'%d/%d\\n' % (rank, size))\n"

Start = tuple[list[str], dict[str, str]]


def contenders(ranks: int, folder: Path) -> dict[str, Start]:
    script = {name: str(folder / f"with_{name}.py") for name in _PROGRAMS}
    for name, source in _PROGRAMS.items():
        Path(script[name]).write_text(source + _REPORT)
    python = sys.executable
    starts: dict[str, Start] = {
        _OURS: ([python, "-m", "rankwise", "run", "-n", str(ranks), script["rankwise"]], {})
    }
    for name, title in peers.TITLES.items():
        mpi = peers.set_up(name, _PEERS)
        variables = mpi.environment(ranks, next(iter(peers.TRANSPORTS[name])))
        for library in ("mpi4py", "rankwise"):
            starts[f"{title} + {library}"] = (
                [*mpi.launcher(ranks), python, script[library]],
                variables,
            )
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    for library in ("torch", "rankwise"):
        starts[f"torchrun + {library}"] = [*torchrun, script[library]], {}
    return starts


def measure(start: Start, ranks: int) -> float:
    command, variables = start
    began = time.perf_counter()
    job = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    reports = {f"{rank}/{ranks}" for rank in range(ranks)}
    if job.returncode != 0 or not reports <= set(job.stdout.split()):
        raise SystemExit(f"startup.py: {' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    options = parser.parse_args()
    if min(options.ranks, options.rounds) < 1:
        parser.error("--ranks and --rounds must be 1 or more")

    with tempfile.TemporaryDirectory() as folder, hosts.Network(1) as network:
        starts = contenders(options.ranks, Path(folder))
        host = network.hosts[0]
        host.know({host.name: host.address, "localhost": "::ffff:127.0.0.1"})
        host.enter()
        # pip has compiled the other libraries. A build tree gets its bytecode on first use.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        times: dict[str, list[float]] = {name: [] for name in starts}
        for _ in range(1 + options.rounds):  # The first fills the caches.
            for name, start in starts.items():
                times[name].append(measure(start, options.ranks))

    print(f"{options.ranks} ranks, {options.rounds} rounds, in seconds")
    print(f"{'launcher + library':26}{'median':>8}{'least':>8}{'most':>8}{'over ours':>11}")
    ours = statistics.median(times[_OURS][1:])
    for name, (_, *rounds) in times.items():
        median = statistics.median(rounds)
        print(f"{name:26}{median:8.3f}{min(rounds):8.3f}{max(rounds):8.3f}{median / ours:10.2f}x")


if __name__ == "__main__":
    main()
