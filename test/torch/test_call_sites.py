"""Through torch too, a mismatch names the user's lines, and none of torch's."""

import inspect

import torch
import torch.distributed as dist

from jobs import raises


def log(value):
    dist.all_reduce(value)


def train(model):
    model(torch.ones(8)).sum().backward()


def test_a_branch_beside_ddp(pair):
    def body(rank, _):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        lines = [
            f"{__file__}:{inspect.getsourcelines(f)[1] + 1} in {f.__name__}" for f in (log, train)
        ]
        with raises(RuntimeError, "differs between ranks", *lines):
            train(model) if rank else log(torch.ones(1))

    pair.run(body)
