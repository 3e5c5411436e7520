"""Trains a small network on handwritten digits, with each batch shared out among the ranks.

    rankwise run -n 4 examples/digits.py

The batches do not depend on the number of ranks, so neither do the weights, beyond rounding.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import rankwise as rw

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

PIXELS, HIDDEN, CLASSES = 64, 64, 10
BATCH = 64
LEARNING_RATE = 0.1
MOMENTUM = 0.9


class Network:
    """One hidden layer. Its arrays are views of one vector, so one call can move them all."""

    def __init__(self) -> None:
        sizes = [PIXELS * HIDDEN, HIDDEN, HIDDEN * CLASSES, CLASSES]
        self.weights = np.zeros(sum(sizes))
        w1, self.b1, w2, self.b2 = np.split(self.weights, np.cumsum(sizes)[:-1])
        self.w1 = w1.reshape(PIXELS, HIDDEN)
        self.w2 = w2.reshape(HIDDEN, CLASSES)

    def randomise(self, rng: np.random.Generator) -> None:
        for matrix in (self.w1, self.w2):
            matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)

    def forward(self, images: Floats) -> tuple[Floats, Floats]:
        """Returns the hidden layer and the probability of each class."""
        hidden = np.tanh(images @ self.w1 + self.b1)
        scores = hidden @ self.w2 + self.b2
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return hidden, odds / odds.sum(axis=1, keepdims=True)

    def gradient(self, images: Floats, labels: Labels) -> tuple[Floats, float]:
        """Returns the gradient of the loss, and the loss, both summed over the examples."""
        hidden, probabilities = self.forward(images)
        loss = -np.log(probabilities[np.arange(len(labels)), labels]).sum()
        d_scores = probabilities - np.eye(CLASSES)[labels]
        d_hidden = d_scores @ self.w2.T * (1 - hidden**2)
        parts = [images.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_scores, d_scores.sum(0)]
        return np.concatenate([part.ravel() for part in parts]), float(loss)

    def count_correct(self, images: Floats, labels: Labels) -> int:
        return int((self.forward(images)[1].argmax(axis=1) == labels).sum())

    def save(self, path: str) -> None:
        with open(path, "wb") as file:
            np.save(file, self.weights)


def load(shuffler: np.random.Generator) -> tuple[Floats, Labels, Labels, Labels]:
    """Returns the images, their labels, and the indexes of those to test on and to train on."""
    images, labels = load_digits(return_X_y=True)
    test, train = np.split(shuffler.permutation(len(labels)), [len(labels) // 5])
    return images / 16, labels, test, train


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20, help="default: 20")
    parser.add_argument("--save", metavar="FILE", help="write the weights there, in .npy format")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")

    rw.init_process_group()
    rank, size = rw.get_rank(), rw.get_world_size()
    mine = slice(rank, None, size)

    shuffler = np.random.default_rng(0)  # The same on every rank.
    images, labels, test, train = load(shuffler)

    network = Network()
    if rank == 0:
        network.randomise(np.random.default_rng(1))
        print(f"Training on {len(train)} digits over {size} rank{'s' * (size > 1)}", flush=True)
    rw.broadcast(network.weights, src=0)

    velocity = np.zeros_like(network.weights)
    for epoch in range(1, options.epochs + 1):
        loss = 0.0
        for batch in np.array_split(shuffler.permutation(train), len(train) // BATCH):
            gradient, batch_loss = network.gradient(images[batch[mine]], labels[batch[mine]])
            loss += batch_loss
            # Dividing by the mean share, not by this rank's own, keeps uneven shares exact.
            gradient /= len(batch) / size
            rw.all_reduce(gradient, op="avg")
            velocity = MOMENTUM * velocity + gradient
            network.weights -= LEARNING_RATE * velocity

        correct = network.count_correct(images[test[mine]], labels[test[mine]])
        total_loss, total_correct = rw.all_gather(np.array([loss, correct])).sum(axis=0)
        accuracy = total_correct / len(test)
        if rank == 0:
            mean_loss = total_loss / len(train)
            print(f"epoch {epoch:2}  loss {mean_loss:.4f}  accuracy {accuracy:.1%}", flush=True)

    if rank == 0:
        print(f"Test accuracy: {accuracy:.1%} of {len(test)} unseen digits")
        if options.save:
            network.save(options.save)
    rw.destroy_process_group()


if __name__ == "__main__":
    main()
