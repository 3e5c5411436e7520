"""`rankwise run --launcher`: has torchrun, srun or mpirun start a job."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankwise._cli.common import NOT_EXECUTABLE, NOT_FOUND, CommandError, become
from rankwise._launch import cpus
from rankwise._launch.job_spec import LOOPBACK, JobSpec, inherited_variables

_FOR_ALL = {"-n", "-m", "--launcher", "--dry-run", "--mesh", "--drive", "--standalone", "--nnodes"}
_MASTER = {"--master-addr": "MASTER_ADDR", "--master-port": "MASTER_PORT"}


class _Request(NamedTuple):
    program: str
    job: JobSpec
    flags: Mapping[str, object]
    variables: list[str]
    """The names of those that the ranks must get."""


def _torchrun(request: _Request) -> list[str]:
    job = request.job
    words = [f"--nnodes={job.nodes}", f"--nproc-per-node={job.ranks}"]
    if job.master_port:
        words += [f"--node-rank={job.node}", f"--master-addr={job.master_addr or LOOPBACK}"]
        words += [f"--master-port={job.master_port}"]
    else:
        words += ["--standalone", f"--local-addr={job.master_addr or LOOPBACK}"]
    if job.max_restarts:
        words += [f"--max-restarts={job.max_restarts}"]
    if "--log-dir" in request.flags:
        words += [f"--log-dir={request.flags['--log-dir']}", "--tee=3"]
    return [*words, "--no-python"]


def _srun(request: _Request) -> list[str]:
    job = request.job
    words = [f"--nodes={job.nodes}", f"--ntasks={job.nodes * job.ranks}"]
    words += [f"--ntasks-per-node={job.ranks}", "--kill-on-bad-exit=1", "--export=ALL"]
    return words + ["--cpu-bind=cores"] * job.bind + ["--label"] * _prefixed(request)


def _mpirun(request: _Request) -> list[str]:
    job = request.job
    if job.nodes > 1 and not set(_MASTER.values()) <= {*request.variables}:
        raise CommandError("on several nodes, mpirun needs --master-addr and --master-port", 2)
    if ":" in job.command:
        raise CommandError('mpirun would take the argument ":" for the start of another program', 2)
    words = ["-n", str(job.nodes * job.ranks)]
    if _is_mpich(request.program):
        words += ["-ppn", str(job.ranks), "-bind-to", "core" if job.bind else "none"]
        return words + ["-prepend-rank"] * _prefixed(request)
    if job.nodes > 1:
        words += ["--map-by", f"ppr:{job.ranks}:node"]
    words += ["--oversubscribe", "--bind-to", "core:overload-allowed" if job.bind else "none"]
    words += [word for name in request.variables for word in ("-x", name)]
    return words + ["--tag-output"] * _prefixed(request)


def _prefixed(request: _Request) -> bool:
    return request.flags.get("--prefix") is True


def _is_mpich(program: str) -> bool:
    if not os.path.isabs(program):  # It is not installed, and this is a dry run.
        return False
    return b"HYDRA" in subprocess.run([program, "--version"], capture_output=True).stdout


class _Tool(NamedTuple):
    programs: list[str]
    words: Callable[[_Request], list[str]]
    flags: set[str]
    """Those of ours that it has a way to do."""


TOOLS = {
    "torchrun": _Tool(["torchrun"], _torchrun, {"--node-rank", "--max-restarts", "--log-dir"}),
    "slurm": _Tool(["srun"], _srun, {"--bind", "--prefix"}),
    "mpirun": _Tool(["mpirun", "mpiexec"], _mpirun, {"--bind", "--prefix"}),
}


def run(name: str, job: JobSpec, flags: Mapping[str, object], dry_run: bool) -> int:
    """Becomes the tool. `flags` are those that were given, with their values."""
    tool = TOOLS[name]
    if refused := sorted(flags.keys() - _FOR_ALL - _MASTER.keys() - tool.flags):
        raise CommandError(f"--launcher {name} cannot do {', '.join(refused)}", 2)
    variables = job.variables(job.nodes * job.ranks)
    if name != "torchrun":
        for flag, variable in _MASTER.items():
            if value := flags.get(flag) or (job.nodes > 1 and os.environ.get(variable)):
                variables[variable] = str(value)
    if name != "slurm" and job.nodes == 1 and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(cpus.threads_each(job.ranks))
    secret = {"RANKWISE_TOKEN": os.environ.get("RANKWISE_TOKEN") or secrets.token_hex(32)}
    if name == "torchrun" and job.nodes > 1:  # Each node would make its own.
        secret = {}

    # A tool that pip installed beside this Python need not be on PATH.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    found = [where for each in tool.programs if (where := shutil.which(each, path=path))]
    if not found and not dry_run:
        raise CommandError(f"--launcher {name}: {tool.programs[0]} is not on PATH", NOT_FOUND)
    program = os.path.abspath(found[0]) if found else tool.programs[0]
    words = tool.words(_Request(program, job, flags, [*variables, *secret]))
    command = [program, *words, *job.command]
    if dry_run:
        print(shlex.join([*map("=".join, variables.items()), *command]))
        return 0
    try:
        become(command, {**inherited_variables(), **variables, **secret})
    except OSError as error:
        raise CommandError(f"cannot run {program}: {error.strerror}", NOT_EXECUTABLE) from error
