"""Trains on handwritten digits, with the weights on a server that the trainers reach by RPC.

    rankwise run -n 4 examples/parameter_server.py

Rank 0 is the server. It takes a step once every trainer has pushed its share of the batch, so the
weights do not depend on the number of trainers, beyond rounding.
"""

import argparse
import threading

import numpy as np
from digits import BATCH, LEARNING_RATE, MOMENTUM, Floats, Labels, Network, load

import rankwise as rw
from rankwise import rpc


class Server:
    def __init__(self, network: Network, trainers: int) -> None:
        self.weights = network.weights
        self.velocity = np.zeros_like(self.weights)
        self.gradients = np.zeros((trainers, self.weights.size))
        self.all_pushed = threading.Barrier(trainers, action=self.step)

    def step(self) -> None:
        self.velocity = MOMENTUM * self.velocity + self.gradients.sum(axis=0) / BATCH
        self.weights -= LEARNING_RATE * self.velocity


server: Server


# Every rank defines these before init_rpc, so they run on the server's own globals.
def pull() -> Floats:
    return server.weights.copy()


def push(trainer: int, gradient: Floats) -> Floats:
    server.gradients[trainer] = gradient
    server.all_pushed.wait(timeout=600)
    return pull()


def train(trainer: int, trainers: int, steps: int, images: Floats, labels: Labels) -> None:
    network = Network()
    network.weights[:] = rpc.rpc_sync("server", pull)
    for step in range(steps):
        batch = np.random.default_rng(step).choice(len(labels), BATCH, replace=False)
        mine = batch[trainer::trainers]
        gradient, _ = network.gradient(images[mine], labels[mine])
        network.weights[:] = rpc.rpc_sync("server", push, args=(trainer, gradient))


def main() -> None:
    global server
    parser = argparse.ArgumentParser(description="Trains on digits, with a parameter server.")
    parser.add_argument("--steps", type=int, default=450, help="default: 450")
    parser.add_argument("--save", metavar="FILE", help="write the weights there, in .npy format")
    options = parser.parse_args()
    group = rw.init_process_group()
    if (trainers := group.size - 1) == 0:
        parser.error("it needs a server and a trainer: start it with rankwise run -n 2 or more")

    images, labels, test, training = load(np.random.default_rng(0))
    if group.rank > 0:
        with rpc.init_rpc(f"trainer {group.rank}"):
            train(group.rank - 1, trainers, options.steps, images[training], labels[training])
        return

    network = Network()
    network.randomise(np.random.default_rng(1))
    server = Server(network, trainers)
    rpc.init_rpc("server", threads=trainers)  # Each trainer's push waits for the others'.
    rpc.join_rpc()
    accuracy = network.count_correct(images[test], labels[test]) / len(test)
    print(f"Test accuracy: {accuracy:.1%}, from {trainers} trainers")
    if options.save:
        network.save(options.save)


if __name__ == "__main__":
    main()
