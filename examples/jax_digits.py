"""Trains a small network on the digits data with JAX, each rank on its share of every batch.

    rankwise run -n 4 examples/jax_digits.py

The gradients are summed inside the jitted epoch. Any number of ranks gives the same weights.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import rankwise as rw
import rankwise.jax

BATCH, TRAINING_ROWS, RATE = 60, 1500, 0.3


def logits(weights: dict[str, Any], images: Any) -> Any:
    hidden = jnp.tanh(images @ weights["w1"] + weights["b1"])
    return hidden @ weights["w2"] + weights["b2"]


def share_of_loss(weights: dict[str, Any], images: Any, labels: Any) -> Any:
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits(weights, images)), labels[:, None], 1)
    return -chosen.sum() / BATCH


def step(weights: dict[str, Any], batch: tuple[Any, Any]) -> tuple[dict[str, Any], Any]:
    loss, gradients = rw.jax.all_reduce(jax.value_and_grad(share_of_loss)(weights, *batch))
    return jax.tree.map(lambda weight, slope: weight - RATE * slope, weights, gradients), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save", metavar="FILE", help="write the weights there")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    group = rw.init_process_group()

    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(labels))
    images, labels = images[order] / 16, labels[order]
    mine = np.arange(TRAINING_ROWS).reshape(-1, BATCH)[:, group.rank :: group.size]
    weights = {
        "w1": rng.normal(0, 0.2, (64, 32)),
        "b1": np.zeros(32),
        "w2": rng.normal(0, 0.2, (32, 10)),
        "b2": np.zeros(10),
    }

    run_epoch = jax.jit(lambda weights: jax.lax.scan(step, weights, (images[mine], labels[mine])))
    for epoch in range(options.epochs):
        weights, losses = run_epoch(weights)
        if group.rank == 0:
            print(f"epoch {epoch + 1}: loss {losses.mean():.4f}")

    if group.rank == 0:
        right = logits(weights, images[TRAINING_ROWS:]).argmax(1) == labels[TRAINING_ROWS:]
        print(f"Test accuracy: {right.mean():.1%} over {group.size} ranks")
        if options.save:
            with open(options.save, "wb") as file:
                np.save(file, np.concatenate([np.ravel(each) for each in weights.values()]))


if __name__ == "__main__":
    main()
