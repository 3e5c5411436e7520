"""`rankwise bench`: starts the benchmark binary that ships in the package.

`rankwise bench` starts the ranks of the C++ program `rankwise-bench`. Without `--ranks`, in a
process that has `RANK` and `WORLD_SIZE` set, it joins that job instead. The short flags and the
columns follow nccl-tests.

A LIST is names with commas between them, or `all`. Combinations that make no sense, such as `bxor`
of floats or a size below one element a rank, are skipped. In `send_recv` every rank sends to the
next and receives from the one before. In `ping_pong` pairs of ranks take turns, and the time is one
way. The exit code is 1 after a wrong result or an error, and 2 for bad flags.

| Column | Meaning |
|---|---|
| size | Bytes in the larger buffer. For all_gather that is the output, of which a rank has a part |
| count | Elements in one rank's part |
| time | Microseconds for one call |
| algbw | size / time, in 10⁹ bytes a second |
| busbw | algbw times 2(n-1)/n for all_reduce, (n-1)/n where a buffer has n parts, and else 1 |
| #wrong | Wrong elements, over all ranks |
"""

import argparse
import os
from pathlib import Path

from rankwise import _environment as env
from rankwise._cli.common import rank_count
from rankwise._core.group import nccl_of_wheel
from rankwise._launch.errors import NOT_FOUND, CommandError
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.launch import launch
from rankwise._launch.processes import exec_command

_DEFAULT_RANKS = 2


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rankwise bench", add_help=False, allow_abbrev=False)
    parser.add_argument("--ranks", metavar="N", type=rank_count)
    parser.add_argument("--gpu", action="store_true")
    options, flags = parser.parse_known_args(arguments)

    binary = Path(__file__).parents[1] / ("rankwise-bench-gpu" if options.gpu else "rankwise-bench")
    if not binary.is_file():
        option = "RANKWISE_NCCL" if options.gpu else "RANKWISE_BENCHMARKS"
        raise CommandError(f"{binary} is missing. Build with -D{option}=ON", NOT_FOUND)
    if options.gpu and (library := nccl_of_wheel()):
        folders = [env.LIBRARY_PATH.read(), os.path.dirname(library)]
        env.LIBRARY_PATH.write(os.pathsep.join(filter(None, folders)))
    command = [str(binary), *flags]

    if "-h" in flags or "--help" in flags:
        print(
            "usage: rankwise bench [--ranks N] [--gpu] [FLAGS]\n\n"
            f"Runs rankwise-bench as N ranks on this host (default: {_DEFAULT_RANKS}).\n"
            "With --gpu the buffers are on GPUs, and plain NCCL calls are measured too.\n",
            flush=True,
        )
        exec_command(command)
    if options.ranks is None and env.RANK.read() and env.WORLD_SIZE.read():
        # A launcher has already made this process one rank of a job.
        exec_command(command)
    return launch(JobSpec(command, options.ranks or _DEFAULT_RANKS))
