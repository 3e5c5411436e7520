"""Starts a node's ranks, each with its variables, its CPUs and its streams."""

import contextlib
import os
import termios
from collections.abc import Iterator

from rankwise._cli.common import CommandError
from rankwise._launch import cpus
from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.job_spec import JobSpec, inherited_variables
from rankwise._launch.output import Output
from rankwise._launch.processes import RankProcesses
from rankwise._launch.rendezvous import NodeGroup


@contextlib.contextmanager
def terminal_kept() -> Iterator[None]:
    """A rank that is stopped at a debugger's prompt would leave the terminal without echo."""
    # If the output goes to a pager, the terminal's modes are the pager's business.
    modes = termios.tcgetattr(0) if os.isatty(0) and os.isatty(1) else None
    try:
        yield
    finally:
        with contextlib.suppress(OSError, termios.error):
            if modes is not None and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)


def start_ranks(
    job: JobSpec,
    group: NodeGroup,
    state: AttemptState,
    restarts: int,
    ranks: RankProcesses,
    output: Output,
) -> None:
    numbers = {
        "WORLD_SIZE": state.world_size,
        "LOCAL_WORLD_SIZE": job.ranks,
        "NODE_RANK": job.node,
        "MASTER_PORT": group.master_port,
        "RANKWISE_RESTART_COUNT": restarts,
        # The same by torchrun's names.
        "GROUP_RANK": job.node,
        "GROUP_WORLD_SIZE": job.nodes,
        "TORCHELASTIC_RESTART_COUNT": restarts,
    }
    shared = {
        # A rank that is stopped would lose what it has buffered.
        "PYTHONUNBUFFERED": "1",
        **inherited_variables(),
        **job.variables(state.world_size),
        **{name: str(number) for name, number in numbers.items()},
        "MASTER_ADDR": group.address,
        "RANKWISE_STORE": f"{group.address} {group.master_port} {state.port}",
        "RANKWISE_TOKEN": group.token,
    }
    shared.setdefault("OMP_NUM_THREADS", str(cpus.threads_each(job.ranks)))
    shares = cpus.shares(cpus.cores(), job.ranks) if job.bind else [[]] * job.ranks

    for local_rank, rank in enumerate(state.ranks_of(job.node)):
        variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        try:
            with output.streams(rank, local_rank) as streams:
                ranks.start(rank, job.command, variables, streams, shares[local_rank])
        except OSError as error:
            raise CommandError(f"cannot start rank {rank}: {error.strerror}") from error
