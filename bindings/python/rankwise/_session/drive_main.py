"""The entry point of each rank under `rankwise run --drive`: it runs PROGRAM or serves it."""

import signal
import sys

import rankwise
from rankwise import _environment as env
from rankwise._launch.errors import say
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.processes import exec_command


def main(command: list[str]) -> int:
    job = JobSpec(command, 1, mesh=env.MESH.read(), drive=env.DRIVE.read())
    rank = rankwise.get_rank()
    if (driver := job.driver_of(rank, rankwise.get_world_size())) == rank:
        exec_command(command)
    try:
        try:
            rankwise.init_process_group()
        except rankwise.PeerLostError:
            # The program may end without a Session, and the launcher judges whether it failed. If
            # the program ran on this node, the launcher stops this rank too.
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
