"""Builds and runs the command line of torchrun, srun or mpirun, for `rankwise run --launcher`."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence

from rankwise import _environment as env
from rankwise._launch import cpus
from rankwise._launch.errors import NOT_EXECUTABLE, NOT_FOUND, CommandError
from rankwise._launch.job_spec import LOOPBACK, JobSpec
from rankwise._launch.processes import exec_command

_MASTER = {"--master-addr": env.MASTER_ADDR, "--master-port": env.MASTER_PORT}
_COMMON_FLAGS = {"--ranks", "--nnodes", "--mesh", "--drive", "--replace-gloo", *_MASTER}
# Each tool has the names of its program, and the further flags of ours that it can carry out.
TOOLS = {
    "torchrun": (["torchrun"], {"--node-rank", "--max-restarts", "--log-dir"}),
    "slurm": (["srun"], {"--bind", "--prefix"}),
    "mpirun": (["mpirun", "mpiexec"], {"--bind", "--prefix"}),
}


def run(tool: str, job: JobSpec, flags: Mapping[str, object], dry_run: bool) -> int:
    """Replaces this process with the tool. `flags` are those that the user gave."""
    programs, supported = TOOLS[tool]
    if refused := sorted(flags.keys() - _COMMON_FLAGS - supported):
        raise CommandError(f"--launcher {tool} cannot do {', '.join(refused)}", 2)
    if job.is_elastic:
        raise CommandError(f"--launcher {tool} cannot do --nnodes MIN:MAX", 2)
    inherited, variables = env.inherited(), job.variables(job.nnodes * job.ranks)
    if tool != "torchrun":
        for flag, variable in _MASTER.items():
            if value := flags.get(flag) or (job.nnodes > 1 and variable.read()):
                variables[variable] = str(value)
    if tool != "slurm" and job.nnodes == 1 and "OMP_NUM_THREADS" not in inherited:
        variables["OMP_NUM_THREADS"] = str(cpus.threads_each(job.ranks))
    # The tool would carry a new token to other nodes in the clear, so those use the key file.
    secret = env.TOKEN.read() or (secrets.token_hex(32) if job.nnodes == 1 else "")
    token: dict[str, str] = {env.TOKEN: secret} if secret else {}
    if secret and not env.TOKEN.read():
        token[env.JOB_TOKEN] = secret

    # A tool that pip installed beside this Python need not be on PATH.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    found = [where for each in programs if (where := shutil.which(each, path=path))]
    if not found and not dry_run:
        raise CommandError(f"--launcher {tool}: {programs[0]} is not on PATH", NOT_FOUND)
    program = os.path.abspath(found[0]) if found else programs[0]
    prefix = flags.get("--prefix") is True
    if tool == "torchrun":
        words = _torchrun(job, flags.get("--log-dir"))
    elif tool == "slurm":
        words = _srun(job, prefix)
    else:
        words = _mpirun(job, prefix, program, [*variables, *token])
    command = [program, *words, *job.command]
    if dry_run:
        return print_command(variables, command)
    try:
        exec_command(command, inherited | variables | token)
    except OSError as error:
        raise CommandError(f"cannot run {program}: {error.strerror}", NOT_EXECUTABLE) from error


def print_command(variables: Mapping[str, str], command: Sequence[str]) -> int:
    print(shlex.join([*map("=".join, variables.items()), *command]))
    return 0


def _torchrun(job: JobSpec, log_dir: object) -> list[str]:
    address = job.master_addr or LOOPBACK
    words = [f"--nnodes={job.nnodes}", f"--nproc-per-node={job.ranks}"]
    if job.master_port:
        words += [f"--node-rank={job.node_rank}", f"--master-addr={address}"]
        words += [f"--master-port={job.master_port}"]
    else:
        words += ["--standalone", f"--local-addr={address}"]
    if job.max_restarts:
        words += [f"--max-restarts={job.max_restarts}"]
    if log_dir:
        words += [f"--log-dir={log_dir}", "--tee=3"]
    return [*words, "--no-python"]


def _srun(job: JobSpec, prefix: bool) -> list[str]:
    words = [f"--nodes={job.nnodes}", f"--ntasks={job.nnodes * job.ranks}"]
    words += [f"--ntasks-per-node={job.ranks}", "--kill-on-bad-exit=1", "--export=ALL"]
    return words + ["--cpu-bind=cores"] * job.bind + ["--label"] * prefix


def _mpirun(job: JobSpec, prefix: bool, program: str, exported: Collection[str]) -> list[str]:
    if job.nnodes > 1 and not all(variable in exported for variable in _MASTER.values()):
        raise CommandError("on several nodes, mpirun needs --master-addr and --master-port", 2)
    if ":" in job.command:
        raise CommandError('mpirun would take the argument ":" for the start of another program', 2)
    words = ["-n", str(job.nnodes * job.ranks)]
    installed = os.path.isabs(program)  # A dry run also works without the tool.
    if installed and b"HYDRA" in subprocess.run([program, "--version"], capture_output=True).stdout:
        words += ["-ppn", str(job.ranks), "-bind-to", "core" if job.bind else "none"]  # MPICH.
        return words + ["-prepend-rank"] * prefix
    if job.nnodes > 1:
        words += ["--map-by", f"ppr:{job.ranks}:node"]
    words += ["--oversubscribe", "--bind-to", "core:overload-allowed" if job.bind else "none"]
    words += [word for name in exported for word in ("-x", name)]
    return words + ["--tag-output"] * prefix
