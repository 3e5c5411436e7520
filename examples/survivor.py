"""Trains on handwritten digits, loses a rank to SIGKILL, and finishes without it.

    rankwise run -n 4 --min-ranks 2 examples/survivor.py

A step's batch follows from its number alone, so the survivors reach the same weights as a job that
lost nobody, beyond rounding.
"""

import argparse
import os
import signal
import threading
from dataclasses import dataclass

import numpy as np
from digits import BATCH, LEARNING_RATE, MOMENTUM, Floats, Labels, Network, load

import rankwise as rw


@dataclass
class Progress:
    """All that a rank needs to go on."""

    weights: Floats
    velocity: Floats
    step: int = 0


def take_step(network: Network, progress: Progress, images: Floats, labels: Labels) -> None:
    batch = np.random.default_rng(progress.step).choice(len(labels), BATCH, replace=False)
    mine = batch[rw.get_rank() :: rw.get_world_size()]
    gradient, _ = network.gradient(images[mine], labels[mine])
    # A call that fails may spoil its output, so nothing else changes until it has returned.
    rw.all_reduce(gradient)
    progress.velocity = MOMENTUM * progress.velocity + gradient / BATCH
    progress.weights -= LEARNING_RATE * progress.velocity
    progress.step += 1


def catch_up(progress: Progress) -> None:
    """The call that met the loss may have finished on some survivors, which are a step ahead."""
    steps = rw.all_gather_object(progress.step)
    ahead = rw.broadcast_object(progress, src=steps.index(max(steps)))
    progress.weights[:] = ahead.weights
    progress.velocity, progress.step = ahead.velocity, ahead.step
    if rw.get_rank() == 0:
        print(f"{len(steps)} ranks, at steps {steps}, go on from step {ahead.step}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on digits, and survives losing ranks.")
    parser.add_argument("--steps", type=int, default=450, help="default: 450")
    parser.add_argument(
        "--kill", metavar="RANK", type=int, nargs="*", default=[1], help="who dies (default: 1)"
    )
    parser.add_argument("--save", metavar="FILE", help="write the weights there, in .npy format")
    options = parser.parse_args()

    images, labels, test, train = load(np.random.default_rng(0))
    data = images[train], labels[train]
    network = Network()
    network.randomise(np.random.default_rng(1))
    progress = Progress(network.weights, np.zeros_like(network.weights))

    group = rw.init_process_group()
    doomed = group.rank in options.kill
    lost = False
    while True:
        try:
            if lost:
                catch_up(progress)
            while progress.step < options.steps:
                if doomed and progress.step == options.steps // 3:
                    threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGKILL)).start()
                take_step(network, progress, *data)
            rw.barrier()
            break
        except rw.PeerLostError as error:
            group, lost = rw.shrink(), True
            if group.rank == 0:
                print(error, flush=True)

    if group.rank == 0:
        accuracy = network.count_correct(images[test], labels[test]) / len(test)
        print(f"Test accuracy: {accuracy:.1%}, finished by ranks {group.global_ranks}")
        if options.save:
            network.save(options.save)
    rw.destroy_process_group()


if __name__ == "__main__":
    main()
