"""Trains a network on handwritten digits with PyTorch's DistributedDataParallel, or with FSDP2.

    rankwise run -n 2 examples/torch_ddp.py        # or: torchrun --nproc-per-node 2 ...

Nothing here is of rankwise but the backend's name.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.fsdp import fully_shard

BATCH = 48


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a network with DDP.")
    parser.add_argument("--backend", default="rankwise", help="default: rankwise")
    parser.add_argument("--epochs", type=int, default=8, help="default: 8")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--fsdp", action="store_true", help="shard the weights with FSDP2")
    either.add_argument("--save", metavar="FILE", help="write the state_dict there")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    if options.epochs < 1 or BATCH % size:
        parser.error(f"it needs 1 epoch or more, and a number of ranks that divides {BATCH}")

    torch.manual_seed(0)  # The same batches on every rank.
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    train, test = torch.randperm(len(labels)).tensor_split([30 * BATCH])

    layers = [nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 10)]
    model = network = nn.Sequential(*layers)
    if options.fsdp:
        mesh = dist.init_device_mesh("cpu", (size,))
        for part in (*layers[::2], network):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    times = []
    for _ in range(options.epochs):
        for batch in train[torch.randperm(len(train))].split(BATCH):
            start, mine = time.perf_counter(), batch[rank::size]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)

    accuracy = (network(images[test]).argmax(1) == labels[test]).float().mean()
    if rank == 0:
        print(f"Step time: {1000 * statistics.median(times):.2f} ms on {options.backend}")
        print(f"Test accuracy: {accuracy:.1%} of {len(test)} unseen digits")
        if options.save:
            torch.save(network.state_dict(), options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
