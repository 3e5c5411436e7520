"""`rankwise run`: turns the parsed command line into a job, and starts it.

**What a rank gets.**

- `RANK` and `WORLD_SIZE` count over the job, node by node, and `LOCAL_RANK` and `LOCAL_WORLD_SIZE`
  on the rank's own node.
- `NODE_RANK` and `GROUP_RANK` are its node's number, and `GROUP_WORLD_SIZE` the number of nodes.
- On one node, `MASTER_ADDR` and `MASTER_PORT` are by default 127.0.0.1 and a port that the kernel
  picks.
- `RANKWISE_TOKEN` is the job's secret: yours, or else one for this job alone. It is on no command
  line. If it is not yours, `RANKWISE_JOB_TOKEN` repeats it, so that a group of several jobs knows
  to pass it over.
- `RANKWISE_RESTART_COUNT` and `TORCHELASTIC_RESTART_COUNT` count the restarts so far.
- `RANKWISE_JOIN` is 1 in a replacement and on a node that has arrived late. There `MASTER_ADDR`
  lists the job's hosts, with commas, and `RANK` and `WORLD_SIZE` are only hints: ask the group.
- Unless you set it, `OMP_NUM_THREADS` is the usable CPUs, within a container's quota, divided by N,
  and at least 1.
- Unless you set it, `PYTHONUNBUFFERED` is 1, so that a rank that is killed loses no output.

The launcher hosts the job's store, but leaves `MASTER_PORT` itself free, because
torch.distributed's rank 0 must listen there. `RANKWISE_STORE` says where the store is. In a process
that has it, `init_process_group` and `TCPStore` take `MASTER_ADDR` and `MASTER_PORT` to mean that
store, so pass it on with them.

**Several nodes.** A flag that is not given comes from elsewhere:

- `--node-rank` comes from `NODE_RANK`, `JOB_COMPLETION_INDEX`, or this launcher's rank if srun or
  mpirun started one on each node.
- `--master-addr` comes from `MASTER_ADDR`, or is the first node of the Slurm step.
- `--master-port` comes from `MASTER_PORT`, follows from `RANKWISE_JOB_ID` or from the Slurm job and
  step, or is 29500.

Nodes that differ in `--nnodes`, `--mesh`, `--drive`, `--replace-gloo`, `--stdin-rank`,
`--min-ranks`, `--max-restarts`, `--respawn` or version, or that share a number, all fail with the
reason. A node of another job is refused, even if it has the secret. Nodes compare `RANKWISE_JOB_ID`
if it is set. Otherwise they compare the scheduler's job id, and the Slurm step or `mpirun` that
started one on each node, or else PROGRAM's file name and its arguments.

Every launcher stays until the whole job has ended, prints the same summary and exits with the same
code, unless it got a signal or lost output. If one dies, or is silent for
`RANKWISE_HEARTBEAT_TIMEOUT`, its ranks count as failed. A job of a fixed number of nodes cannot go
on without node 0's. There is no restart after a signal to a launcher, or once a node or the
output's reader is gone.

**Nodes that leave and arrive.** The launcher on the host of `--master-addr` creates the job. The
ranks start once MIN nodes are there and no other has come for 2 seconds. Nodes are in the order of
their `--node-rank`, if they have one, and else of their arrival.

- When a node arrives later, its ranks start as newcomers, with new numbers, and wait for the job's
  next `grow()`. Its `--master-addr` may be any living host of the job, or several with commas.
  While node 0's host has no launcher, any other host must name a living one.
- A node beyond MAX waits as a spare, and takes the place of the next node to go. It exits with the
  job.
- When a node gets SIGTERM, so do its ranks. In the elastic loop they leave at their next commit, so
  no step is lost. They have 30 s, or `--grace`. What they have started, such as a data loader's
  workers, gets the signal only afterwards. The launcher exits with 143.
- When a launcher dies or falls silent, its ranks are lost, and the others go on.
- A rank that fails is replaced if `--respawn` allows, and otherwise the job goes on without it.
- The job fails once fewer than MIN nodes have a rank, or fewer ranks than `--min-ranks` are left.
  With `--max-restarts`, the launchers that are left wait up to `--join-timeout` for enough nodes,
  and start it again. That also serves a program that is not elastic.
- A node that differs in its flags, version or command is refused, and the job goes on.

The launchers that stay exit with 0 if the ranks that are left finish well. `K:K` is the fixed
number K. `--mesh` and `--launcher` need a fixed number. If the first node is lost before the ranks
have formed their group, they wait for `RANKWISE_TIMEOUT`.

**Under a partition** the ranks' majority decides which side goes on. A launcher that has lost the
majority of the launchers replaces and restarts nothing, and exits when its ranks do. If the job has
restarts left, it stops its ranks at once, since the other side may restart.

**When node 0's command is run again**, it joins the running job and starts no second one. It learns
of that job from any of these:

- Another launcher of the job on its host.
- The survivors, who call the master port while that host has no launcher. This serves a new machine
  with the old address, provided that they can reach it within the 2 seconds before it would start
  its ranks.
- The file `job-*` beside the key file, in which the last launcher on that host listed the others.
  It is removed when the job ends. Unless all the listed hosts refuse a connection, the new launcher
  only tries to join, and after `--join-timeout` names the file for you to delete.

So only a new machine that no survivor can reach takes itself for the first. With a MIN above 1,
even that one starts nothing on its own.

**Output.** The launcher passes on whole lines, with the rank in front: `[3] loss 0.25`. A standard
output that is a pipe or file of its own may be data, so by default it gets no prefix and no byte of
it changes. A job of one rank with none of these flags writes straight to the launcher's streams.

On a terminal, the first 256 ranks of a node write to terminals too, so colours and progress bars
work. One bar at a time is live below the other lines, also of nested ones: no rank can move the
cursor up. In a log, a bar leaves a line every 10 s, and its last state. An unfinished line of the
rank with standard input, which may be a question, is shown after a second at most. A line over 1
MiB is passed on in pieces. If output cannot be written, the launcher does not exit with 0.

**Failures.** A failing rank can leave its group some time before its process ends, and the ranks
that fail for lack of it may exit sooner. So a rank whose last words are of a lost peer counts as
the cause only if all are like that. Exit code 1 or SIGABRT without an error message gives way to
any other kind of failure within the 2 seconds.

A rank that ends with any code, 0 too, can no longer join. Ranks that wait in `init_process_group`
for the whole job, or call it later, get a `PeerLostError` at once that says how it ended.

With `--min-ranks M`, failures are only reported while M ranks of the job are left, so that the
survivors can shrink their group. A rank whose own process is still stopped when they have finished
is killed, and counts as failed. One that is stopped behind a wrapper script is waited for, so use
`exec`.

**Replacements.**

- Each node may start N replacements, and N again after a restart. Later failures count as they do
  without the flag: against `--min-ranks`, and then `--max-restarts`.
- No rank is replaced once any has exited with 0. A replacement that the job never admits is no
  failure and is not replaced. If it still waits when the last member has ended, it is stopped 2
  seconds later.
- A replacement needs a job to join. If all ranks fail, or one fails before the first group has
  formed, the job fails, and only `--max-restarts` starts it again.
- A rank that is stopped or hangs is not replaced until its process ends. One that is still stopped
  when another has finished is killed, and is no failure.
- The launcher sees in `/proc` whether a newcomer was admitted. So the process that joins must be
  PROGRAM or a descendant of it, and not one that a container daemon starts.

**Signals.**

- SIGINT (Ctrl-C), SIGTERM, SIGHUP and SIGQUIT reach each rank of the job once, and SIGKILL follows
  after the grace period. If the job can do without this node, by `--min-ranks`, by `--nnodes
  MIN:MAX` or because its ranks have finished, only this node stops. A second Ctrl-C kills at once.
  Under `nohup`, SIGHUP is ignored.
- SIGUSR1, SIGUSR2 and SIGWINCH are passed on to this node's ranks, and the job continues.
- SIGTSTP (Ctrl-Z) pauses this node's ranks until the launcher is continued.
- SIGKILL kills this node's ranks at once.

Each rank leads a process group, and signals go to the whole group. So the processes that a rank
started end with the job, also after a success. One that moves to another process group or session,
as a daemon does, outlives a job that succeeds. Otherwise it is found by a variable that it
inherited, and killed.

**Other launchers.** `--launcher TOOL` takes `-n`, `-m`, `--nnodes`, `--mesh` and `--master-*`, and
refuses most other flags:

- `torchrun` is run on each node, and also takes `--node-rank`, `--max-restarts` and `--log-dir`.
- `slurm` is run once, and also takes `--bind` and `--prefix`.
- `mpirun`, Open MPI's or MPICH's, is run once, and also takes those two. On several nodes it needs
  an allocation and both `--master-*` flags.

On one node it makes a `RANKWISE_TOKEN`, unless you have set one.

**torchrun's variables.** A flag that is not given comes from `PET_NPROC_PER_NODE`, `PET_NNODES`,
`PET_NODE_RANK`, `PET_MASTER_ADDR`, `PET_MASTER_PORT`, `PET_MAX_RESTARTS`, `PET_LOG_DIR` or
`PET_LOCAL_RANKS_FILTER`. With `--nnodes 1` or `--standalone`, those that place the node are
ignored. SageMaker's variables give the nodes too. Under AWS Batch, `--nnodes` is required.
"""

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
        if given.get("master_port") == 0:
            raise CommandError("--master-port 0 is for one node; the others could not learn it", 2)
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
