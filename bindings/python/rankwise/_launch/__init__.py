"""Runs a job's ranks on this node, together with the launchers of its other nodes."""

import os
import signal

from rankwise._launch.job_spec import Job
from rankwise._launch.launcher import WATCHED, Supervisor
from rankwise._launch.output import Output, Relay, Showing
from rankwise._launch.rendezvous import assemble
from rankwise._launch.signals import SignalQueue

__all__ = ["Job", "Showing", "launch"]


def launch(job: Job, showing: Showing | None = None) -> int:
    """Returns the exit code. Without `showing`, the ranks write straight to our own streams."""
    # A standard stream that is closed must not become one of our sockets or pipes.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)

    # While the nodes gather, there is no rank to pass these on to.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)

    with assemble(job) as team, SignalQueue(WATCHED) as signals:
        job.variables(sum(node.ranks for node in team.nodes))  # So that all nodes refuse alike.
        team.log.follow(signals.wake)
        output = Output() if showing is None else Relay(showing, signals.wake)
        return Supervisor(job, team, signals, output).run()
