"""`rankwise run`: turns the parsed command line into a job, and starts it."""

import contextlib
import os
import shutil
import sys
import zlib
from typing import Any

import rankwise
from rankwise import _environment as env
from rankwise._cli import run_flags
from rankwise._launch import external_command
from rankwise._launch.errors import NOT_EXECUTABLE, NOT_FOUND, CommandError
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.launch import launch
from rankwise._launch.output import OutputOptions
from rankwise._launch.rendezvous import ANY_NODE

_USUAL_PORT = 29500


def main(arguments: list[str]) -> int:
    given, words = run_flags.parse(arguments)
    tool, dry_run = given.pop("launcher", "local"), given.pop("dry_run", False)
    start = [sys.executable, "-m", words[0]] if given.pop("module", False) else _resolve(words[0])
    if "drive" in given:
        start = [sys.executable, "-m", "rankwise._session.drive_main", *start]
    sized = given.pop("standalone", False) or "nnodes" in given
    flags = {f"--{name.replace('_', '-')}": value for name, value in given.items()}
    if "nnodes" in given:
        least, given["nnodes"] = given["nnodes"]
        if least < given["nnodes"]:
            given["min_nodes"] = least
    if "grace" in given:
        given["leave_grace"] = given["grace"]
    output = {name: given.pop(name) for name in OutputOptions._fields if name in given}
    if tool in ("local", "torchrun"):
        if not sized and (hosts := _sagemaker_hosts()) > 1:
            given["nnodes"] = hosts
        elif not sized:
            _refuse_several_nodes()
        _place_node(given)
    job = JobSpec([*start, *words[1:]], words=words, **given)

    if tool != "local":
        return external_command.run(tool, job, flags, dry_run)
    if dry_run:
        return external_command.print_command(job.variables(job.nnodes * job.ranks), job.command)
    # The output of a single rank needs no merging, so that rank keeps the real terminal.
    alone = job.nnodes == job.ranks == 1 and not output
    return launch(job, None if alone else OutputOptions(**output))


def _sagemaker_hosts() -> int:
    """SageMaker starts this command once on each host of its list."""
    if not env.SAGEMAKER_HOST.read() or env.STORE.read():
        return 0
    try:
        rankwise.get_rank()  # It refuses a host that is not listed.
    except ValueError as error:
        raise CommandError(str(error), 2) from error
    return env.SAGEMAKER_HOSTS.read().count(",") + 1


def _refuse_several_nodes() -> None:
    """Where a platform has started this command on several nodes, each would run a job alone."""
    for variable in env.NODE_COUNTS:
        text = variable.read()
        most = text.rpartition(":")[2].strip()
        if "," in text or (most.isdecimal() and int(most) > 1):
            raise CommandError(
                f"{variable}={text} says that this job has several nodes. Give --nnodes, "
                "--node-rank and --master-addr, or --nnodes 1 to run on this node alone",
                2,
            )


def _place_node(given: dict[str, Any]) -> None:
    """Fills in missing flags from the variables of whatever started a launcher on each node."""
    is_elastic = "min_nodes" in given
    if (nodes := given.get("nnodes", 1)) > 1:
        try:
            if "node_rank" not in given:
                given["node_rank"] = _node_rank(nodes, is_elastic)
            given["master_addr"] = given.get("master_addr") or rankwise.get_master_addr()
            port = given.get("master_port") or rankwise.get_master_port()
            given["master_port"] = port or _default_port()
        except ValueError as error:
            raise CommandError(str(error), 2) from error
        if given["master_addr"] is None:
            variable = env.for_torchrun("--nnodes")
            source = f"{variable}={variable.read()}" if variable.read() else "--nnodes"
            raise CommandError(f"with {source}, give --master-addr: the address of node 0", 2)
    if "," in (given.get("master_addr") or "") and not is_elastic:
        raise CommandError("--master-addr may list several hosts only with --nnodes MIN:MAX", 2)
    if (node := given.get("node_rank", 0)) >= nodes and not is_elastic:
        problem = f"--node-rank is {node}, and with --nnodes {nodes} the last is {nodes - 1}"
        raise CommandError(problem, 2)


def _node_rank(nodes: int, is_elastic: bool) -> int:
    for variable in env.NODE_RANKS:
        if text := variable.read():
            if not text.isdecimal():
                raise ValueError(f"{variable}={text!r} is not a node's number")
            return int(text)
    if is_elastic:
        return ANY_NODE
    with contextlib.suppress(ValueError):  # That error's advice is for a rank, not a launcher.
        if rankwise.get_world_size() == nodes:
            return rankwise.get_rank()
    raise ValueError(f"with --nnodes {nodes}, give each node its --node-rank, 0 to {nodes - 1}")


def _default_port() -> int:
    """Jobs may share a node, so each id or Slurm step gets a port below the ephemeral range."""
    step = f"{env.SLURM_JOB.read()}.{env.SLURM_STEP.read()}"
    name = env.JOB_ID.read() or step
    return _USUAL_PORT if name == "." else 20000 + zlib.crc32(os.fsencode(name)) % 9000


def _resolve(program: str) -> list[str]:
    """Returns the start of the command that runs `program`, or says why nothing can."""
    if program.endswith(".py") and os.path.isfile(program):
        return [sys.executable, "--", program]
    if shutil.which(program):
        return [program]
    if not os.path.exists(program):
        problem, code = f"no such file{'' if os.sep in program else ' here or on PATH'}", NOT_FOUND
    elif os.path.isdir(program):
        problem, code = "it is a directory", NOT_EXECUTABLE
    elif not os.access(program, os.X_OK):
        problem = "it is not executable. Use chmod +x, or put its interpreter before it"
        code = NOT_EXECUTABLE
    else:
        problem, code = f"it is not on PATH. Write ./{program}", NOT_FOUND
    raise CommandError(f"cannot run {program!r}: {problem}", code)
