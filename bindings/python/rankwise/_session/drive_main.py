"""What every rank starts as under `rankwise run --drive`: the program, or a Session's worker."""

import os
import signal
import sys

import rankwise
from rankwise._cli.common import become, say
from rankwise._core.mesh import DRIVE_VARIABLE
from rankwise._launch.job_spec import JobSpec


def _formed() -> bool:
    """A program may end without a Session. The launcher judges whether that was a failure."""
    try:
        rankwise.init_process_group()
    except rankwise.PeerLostError:
        return False
    return True


def main(command: list[str]) -> int:
    job = JobSpec(command, 1, mesh=os.environ["RANKWISE_MESH"], drive=os.environ[DRIVE_VARIABLE])
    rank = rankwise.get_rank()
    if (driver := job.driver_of(rank, rankwise.get_world_size())) == rank:
        become(command)
    try:
        if not _formed():
            # The launcher stops the ranks of a driver on its own node, once that driver has ended.
            if rank - driver <= rankwise.get_local_rank():
                signal.pause()
            return 0
        rankwise.Session.attach()
    except rankwise.Error as error:
        say(f"rank {driver} did not get to Session.attach(): {type(error).__name__}: {error}")
        say("the serving ranks go by RANKWISE_TIMEOUT and RANKWISE_BACKEND")
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
