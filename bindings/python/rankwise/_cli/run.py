"""`rankwise run`: turns its command line into a job."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import sys
import zlib

import rankwise
from rankwise._cli import run_flags
from rankwise._cli.common import NOT_EXECUTABLE, NOT_FOUND, CommandError
from rankwise._launch import JobSpec, OutputOptions, external_command, launch

_USUAL_PORT = 29500
# Of Kubeflow, SageMaker and AWS Batch: a number, a range such as 1:4, or a list of hosts.
_NODE_COUNTS = ("PET_NNODES", "SM_HOST_COUNT", "SM_HOSTS", "AWS_BATCH_JOB_NUM_NODES")


def main(arguments: list[str]) -> int:
    options = run_flags.parse(arguments)
    program, *words = options.words
    start = [sys.executable, "-m", program] if options.module else _resolve(program)
    # A flag's name is that of its field.
    names = {field.name for field in dataclasses.fields(JobSpec)}
    given = {name: value for name, value in vars(options).items() if name in names}
    if "drive" in given:
        start = [sys.executable, "-m", "rankwise._session.drive_main", *start]
    job = JobSpec([*start, *words], **given)
    if options.launcher in ("local", "torchrun"):
        if not options.flags.keys() & {"--nnodes", "--standalone"}:
            _refuse_several_nodes()
        job = _placed(job, "node" in given)

    if options.launcher != "local":
        return external_command.run(options.launcher, job, options.flags, options.dry_run)
    if options.dry_run:
        variables = job.variables(job.nodes * job.ranks)
        print(shlex.join([*map("=".join, variables.items()), *job.command]))
        return 0
    showing = OutputOptions(
        options.prefix, options.show_ranks, options.local_ranks, options.log_dir
    )
    # A lone rank needs no merging, and keeps the real terminal.
    return launch(
        job, None if job.nodes == job.ranks == 1 and showing == OutputOptions() else showing
    )


def _refuse_several_nodes() -> None:
    """Where a platform has started this command on several nodes, each would run a job alone."""
    for name in _NODE_COUNTS:
        text = os.environ.get(name, "").strip()
        most = text.rpartition(":")[2].strip()
        if "," in text or (most.isdecimal() and int(most) > 1):
            raise CommandError(
                f"{name}={text} says that this job has several nodes. Give --nnodes, --node-rank "
                "and --master-addr, or --nnodes 1 to run on this node alone",
                2,
            )


def _placed(job: JobSpec, has_node: bool) -> JobSpec:
    """Takes what the flags leave open from whatever started one launcher on each node."""
    if job.nodes > 1:
        try:
            job = dataclasses.replace(
                job,
                node=job.node if has_node else _node_rank(job.nodes),
                master_addr=job.master_addr or rankwise.get_master_addr(),
                master_port=job.master_port or rankwise.get_master_port() or _default_port(),
            )
        except ValueError as error:
            raise CommandError(str(error), 2) from error
        if job.master_addr is None:
            raise CommandError("with --nnodes, give --master-addr: the address of node 0", 2)
    if job.node >= job.nodes:
        raise CommandError(
            f"--node-rank is {job.node}, and with --nnodes {job.nodes} the last is {job.nodes - 1}",
            2,
        )
    return job


def _node_rank(nodes: int) -> int:
    for name in ("NODE_RANK", "JOB_COMPLETION_INDEX"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{name}={text!r} is not a node's number")
            return int(text)
    with contextlib.suppress(ValueError):  # Its advice is for a rank, not for a launcher.
        if rankwise.get_world_size() == nodes:
            return rankwise.get_rank()
    raise ValueError(f"with --nnodes {nodes}, give each node its --node-rank, 0 to {nodes - 1}")


def _default_port() -> int:
    """Jobs may share a node, so each id or Slurm step has its own, below those the kernel picks."""
    step = ".".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    name = os.environ.get("RANKWISE_JOB_ID", "").strip() or step
    return _USUAL_PORT if name == "." else 20000 + zlib.crc32(os.fsencode(name)) % 9000


def _resolve(program: str) -> list[str]:
    """Returns the start of the command that runs `program`, or says why nothing can."""
    if program.endswith(".py") and os.path.isfile(program):
        return [sys.executable, "--", program]
    if shutil.which(program):
        return [program]
    if not os.path.exists(program):
        where = "" if os.sep in program else " here or on PATH"
        raise CommandError(f"cannot run {program!r}: no such file{where}", NOT_FOUND)
    if os.path.isdir(program):
        raise CommandError(f"cannot run {program!r}: it is a directory", NOT_EXECUTABLE)
    if not os.access(program, os.X_OK):
        raise CommandError(
            f"cannot run {program!r}: it is not executable. Use chmod +x, or put its interpreter "
            "before it",
            NOT_EXECUTABLE,
        )
    raise CommandError(f"cannot run {program!r}: it is not on PATH. Write ./{program}", NOT_FOUND)
