"""Trains a deeper network on the digits, with its layers in a pipeline and its batches shared out.

    rankwise run -n 4 --mesh dp=2,pp=2 examples/pipeline.py

Each stage along "pp" holds some of the layers, and the pipelines along "dp" each take a part of
every batch. The weights are those that one process reaches, beyond rounding.
"""

import argparse

import numpy as np
from digits import BATCH, CLASSES, MOMENTUM, PIXELS, Floats, Labels, load

import rankwise as rw

WIDTHS = [PIXELS, 64, 48, 32, CLASSES]
LAYERS = len(WIDTHS) - 1
LEARNING_RATE = 0.05
MICROBATCHES = 4


class Layer:
    """The last row of its weights is the bias. All but the last layer end in tanh."""

    def __init__(self, number: int) -> None:
        inputs, outputs = WIDTHS[number : number + 2]
        self.weights = np.random.default_rng(number).normal(0, inputs**-0.5, (inputs + 1, outputs))
        self.gradient = np.zeros_like(self.weights)
        self.velocity = np.zeros_like(self.weights)
        self.squashes = number < LAYERS - 1

    def forward(self, x: Floats) -> Floats:
        y: Floats = x @ self.weights[:-1] + self.weights[-1]
        return np.tanh(y) if self.squashes else y

    def backward(self, x: Floats, y: Floats, d_y: Floats) -> Floats:
        d_y = d_y * (1 - y**2) if self.squashes else d_y
        self.gradient += np.vstack([x.T @ d_y, d_y.sum(axis=0)])
        return d_y @ self.weights[:-1].T


class Stage:
    def __init__(self, mesh: rw.Mesh) -> None:
        self.mesh = mesh
        self.before, self.after = mesh.neighbours("pp")
        numbers = np.array_split(np.arange(LAYERS), mesh.size("pp"))[mesh.coord("pp")]
        self.layers = [Layer(number) for number in numbers]
        self.sends: list[rw.Work] = []

    def forward(self, images: Floats) -> list[Floats]:
        """Returns this stage's input and each layer's output."""
        values = [images]
        if self.before is not None:
            values = [np.empty((len(images), len(self.layers[0].weights) - 1))]
            rw.recv(values[0], self.before)
        for layer in self.layers:
            values.append(layer.forward(values[-1]))
        if self.after is not None:
            self.sends.append(rw.isend(values[-1], self.after))
        return values

    def backward(self, values: list[Floats], labels: Labels) -> None:
        if self.after is None:
            odds = np.exp(values[-1] - values[-1].max(axis=1, keepdims=True))
            slope = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]
        else:
            rw.recv(slope := np.empty_like(values[-1]), self.after)
        for i, layer in reversed(list(enumerate(self.layers))):
            slope = layer.backward(values[i], values[i + 1], slope)
        if self.before is not None:
            self.sends.append(rw.isend(slope, self.before))

    def share(self, batch: Labels) -> Labels:
        return batch[self.mesh.coord("dp") :: self.mesh.size("dp")]

    def train(self, images: Floats, labels: Labels, batch: Labels) -> None:
        # While one stage works on a microbatch, the stage before it works on the next.
        parts = np.array_split(self.share(batch), MICROBATCHES)
        passes = [self.forward(images[part]) for part in parts]
        for part, values in zip(parts, passes, strict=True):
            self.backward(values, labels[part])
        for layer in self.layers:
            self.mesh["dp"].all_reduce(layer.gradient)
            layer.velocity = MOMENTUM * layer.velocity + layer.gradient / len(batch)
            layer.weights -= LEARNING_RATE * layer.velocity
            layer.gradient[:] = 0
        self.finish_sends()

    def accuracy(self, images: Floats, labels: Labels, test: Labels) -> float:
        mine = self.share(test)
        scores = self.forward(images[mine])[-1]
        self.finish_sends()
        correct = (scores.argmax(axis=1) == labels[mine]).sum() if self.after is None else 0
        return float(rw.all_reduce(int(correct)) / len(test))

    def finish_sends(self) -> None:
        while self.sends:
            self.sends.pop().wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a network on a mesh of dp and pp.")
    parser.add_argument("--save", metavar="FILE", help="write the weights there, in .npy format")
    options = parser.parse_args()

    rw.init_process_group()
    mesh = rw.Mesh()
    if set(mesh.names) - {"dp", "pp"} or mesh.shape.get("pp", 1) > LAYERS:
        parser.error(f"the mesh must have only dp and pp, with at most {LAYERS} stages")
    if len(mesh.names) == 1:
        mesh = rw.Mesh({"dp": 1, "pp": 1} | mesh.shape)
    stage = Stage(mesh)

    shuffler = np.random.default_rng(0)  # The same on every rank.
    images, labels, test, train = load(shuffler)
    for _ in range(20):
        for batch in np.array_split(shuffler.permutation(train), len(train) // BATCH):
            stage.train(images, labels, batch)

    accuracy = stage.accuracy(images, labels, test)
    stages = mesh["pp"].all_gather_object([layer.weights.ravel() for layer in stage.layers])
    if rw.get_rank() == 0:
        print(f"Trained on the mesh {mesh.shape}")
        print(f"Test accuracy: {accuracy:.1%} of {len(test)} unseen digits")
        if options.save:
            with open(options.save, "wb") as file:
                np.save(file, np.concatenate([layer for layers in stages for layer in layers]))
    rw.destroy_process_group()


if __name__ == "__main__":
    main()
