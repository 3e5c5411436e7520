"""Starts this node's launcher, of the kind that the job needs."""

import os
import signal

from rankwise._launch.attempt_state import AttemptState
from rankwise._launch.elastic_launcher import launch_elastic
from rankwise._launch.job_spec import JobSpec
from rankwise._launch.launcher import Launcher
from rankwise._launch.output import OutputOptions
from rankwise._launch.rendezvous import join_nodes


def launch(job: JobSpec, options: OutputOptions | None = None) -> int:
    """Returns the exit code. Without `options`, the ranks inherit this process's streams."""
    # A standard stream that is closed must not become one of our sockets or pipes.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    # While the nodes gather, there is no rank to forward these signals to.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if job.is_elastic:
        return launch_elastic(job, options)
    with join_nodes(job) as (nodes, members):
        return Launcher(job, nodes, AttemptState(job, members), options).run()
