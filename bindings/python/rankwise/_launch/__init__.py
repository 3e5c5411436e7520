"""Runs a job's ranks on this node, together with the launchers of its other nodes."""

import os
import signal

from rankwise._launch.job_spec import JobSpec
from rankwise._launch.launcher import WATCHED, Supervisor
from rankwise._launch.output import Output, OutputOptions, Relay
from rankwise._launch.rendezvous import assemble
from rankwise._launch.signals import SignalQueue

__all__ = ["JobSpec", "OutputOptions", "launch"]


def launch(job: JobSpec, showing: OutputOptions | None = None) -> int:
    """Returns the exit code. Without `showing`, the ranks write straight to our own streams."""
    # A standard stream that is closed must not become one of our sockets or pipes.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)

    # While the nodes gather, there is no rank to pass these on to.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)

    with assemble(job) as group, SignalQueue(WATCHED) as signals:
        job.variables(sum(node.ranks for node in group.nodes))  # So that all nodes refuse alike.
        group.log.follow(signals.wake)
        output = Output() if showing is None else Relay(showing, signals.wake)
        return Supervisor(job, group, signals, output).run()
