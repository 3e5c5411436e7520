"""Trains on handwritten digits with DistributedDataParallel, while its processes are replaced.

    rankwise run -n 3 --respawn 3 examples/elastic_ddp.py --kill 3 --ranks 3

With --kill N, the first N processes kill themselves in turn, and the launcher starts replacements.
You can also kill a process or a whole node yourself. The batches do not depend on the number of
ranks, so the job reaches the weights of an undisturbed one, beyond rounding.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import rankwise.torch
from rankwise import elastic

BATCH = 64


@elastic.run
def train(state: elastic.State, data: TensorDataset, options: argparse.Namespace) -> None:
    """It is entered again after each change of members, with the state at the last commit."""
    size = dist.get_world_size()
    say(f"Step {state.step}: training on ranks {rankwise.torch.group().global_ranks}")
    model = nn.parallel.DistributedDataParallel(state.network)
    while state.sampler.epoch < options.epochs:
        # An epoch takes less time than a new process needs to import torch.
        while size < options.ranks:
            time.sleep(0.05)
            state.commit()
        for mine in state.sampler:
            images, labels = data[mine]
            loss = nn.functional.cross_entropy(model(images), labels, reduction="sum")
            die_if_due(state, options)
            state.optimizer.zero_grad()
            # DDP averages over the ranks, whose shares of a batch may differ in size.
            (loss * size / state.sampler.batch_length).backward()
            state.optimizer.step()
            state.step += 1
            state.commit()


def die_if_due(state: elastic.State, options: argparse.Namespace) -> None:
    """Process number N dies half-way through epoch 2 * N + 1. Replacements get new numbers."""
    group = rankwise.torch.group()
    number = group.global_ranks[group.rank]
    if number < options.kill and state.step == int((2 * number + 1.5) * len(state.sampler)):
        os.kill(os.getpid(), signal.SIGKILL)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains with DDP while processes come and go.")
    parser.add_argument("--epochs", type=int, default=15, help="default: 15")
    parser.add_argument("--kill", metavar="N", type=int, default=0, help="how many processes die")
    parser.add_argument(
        "--ranks", metavar="N", type=int, default=1, help="begin no epoch with fewer ranks"
    )
    parser.add_argument("--save", metavar="FILE", help="write the state_dict there")
    options = parser.parse_args()

    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16), torch.tensor(digits)
    test, rest = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    data = TensorDataset(images[rest], labels[rest])
    network = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)).double()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    sampler = elastic.Sampler(data, BATCH)

    # A replacement is let in here, and the others then wait for it, so slow set-up comes first.
    dist.init_process_group("rankwise")
    state = elastic.State(network=network, optimizer=optimizer, sampler=sampler, step=0)
    train(state, data, options)

    accuracy = (network(images[test]).argmax(1) == labels[test]).double().mean()
    say(f"Test accuracy: {accuracy:.1%}, finished by ranks {rankwise.torch.group().global_ranks}")
    if options.save and dist.get_rank() == 0:
        torch.save(network.state_dict(), options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
