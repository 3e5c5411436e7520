"""Times a whole job whose Python ranks only start, form a group, pass a barrier and exit.

It runs in a network namespace, and so needs root: the other launchers listen on every interface.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import comparison
import mpi_install
from processes import Command, ProcessError, run

_OURS = "rankwise run + rankwise"

# Each program sets `rank` and `size`, which _REPORT then prints.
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


def contenders(ranks: int, folder: Path) -> dict[str, Command]:
    script = {name: str(folder / f"with_{name}.py") for name in _PROGRAMS}
    for name, source in _PROGRAMS.items():
        Path(script[name]).write_text(source + _REPORT)
    python = sys.executable
    commands = {_OURS: Command([*comparison.RANKWISE, "run", "-n", str(ranks), script["rankwise"]])}
    for name, title in mpi_install.TITLES.items():
        mpi = mpi_install.set_up(name, comparison.MPI_FOLDER)
        for library in ("mpi4py", "rankwise"):
            words = [*mpi.launcher(ranks), python, script[library]]
            commands[f"{title} + {library}"] = Command(words, mpi.environment(ranks))
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    for library in ("torch", "rankwise"):
        commands[f"torchrun + {library}"] = Command([*torchrun, script[library]])
    return commands


def measure(command: Command, ranks: int) -> float:
    began = time.perf_counter()
    output = run(command)
    seconds = time.perf_counter() - began
    if not {f"{rank}/{ranks}" for rank in range(ranks)} <= set(output.split()):
        raise ProcessError(f"not every rank of {' '.join(command.words)} reported:\n{output}")
    return seconds


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=comparison.positive, default=2, help="default: 2")
    parser.add_argument("--rounds", type=comparison.positive, default=15, help="default: 15")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        commands = contenders(options.ranks, Path(folder))
        # pip has compiled the other libraries. A build tree gets its bytecode on first use.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        times: dict[str, list[float]] = {name: [] for name in commands}
        with comparison.isolated_host():
            # The extra first round fills the caches.
            for name in comparison.take_turns(commands, 1 + options.rounds):
                times[name].append(measure(commands[name], options.ranks))

    print(f"{options.ranks} ranks, {options.rounds} rounds, in seconds")
    print(f"{'launcher + library':26}{'median':>8}{'least':>8}{'most':>8}{'over ours':>11}")
    ours = statistics.median(times[_OURS][1:])
    for name, (_, *rounds) in times.items():
        median = statistics.median(rounds)
        print(f"{name:26}{median:8.3f}{min(rounds):8.3f}{max(rounds):8.3f}{median / ours:10.2f}x")


if __name__ == "__main__":
    main()
