"""DDP and FSDP2 train to the same weights with their buckets in shared arrays."""

import re
from pathlib import Path

import pytest
import torch
import torch._dynamo  # An optimizer imports it, which would take each rank a second.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import rankwise.torch
from jobs import raises
from rankwise._torch import shared_buckets  # noqa: F401
from torch_jobs import needs_dispatcher, same


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(400, 400) for _ in range(4)))


def train(model, rank, steps=4):
    """Each step accumulates two batches. Returns the weights."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        for x in torch.randn(2, 3, 400, generator=torch.Generator().manual_seed(9 * step + rank)):
            model(x).square().mean().backward()
        optimizer.step()
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


def bytes_read_from_peers():
    pattern = r"^\S+ r--s .*memfd:rankwise-array.*\n(?:.*\n)+?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    dist.barrier()  # A peer that had ended would have freed its arrays.
    return sum(map(int, found)) << 10


def test_a_tensor_can_wrap_a_shared_array(pair):
    def body(rank, size):
        x = torch.from_numpy(rankwise.torch.group().empty(1 << 18, "float32")).fill_(rank + 1)
        dist.all_reduce(x)
        dist.all_reduce(x[1:], async_op=True).wait()
        assert (x[0], x[1:].unique().tolist()) == (3, [6])
        assert bytes_read_from_peers() >= x.nbytes / 2

    pair.run(body)


@needs_dispatcher
@pytest.mark.parametrize("as_view", [False, True])
def test_ddp(pair, as_view):
    def body(rank, size):
        options = {"bucket_cap_mb": 1, "gradient_as_bucket_view": as_view}
        rankwise.torch.share_buckets(model := DDP(network(), **options))
        same(train(model, rank), train(DDP(network(), **options), rank))
        assert bytes_read_from_peers() >= 2 << 20

    pair.run(body)


@needs_dispatcher
def test_ddp_with_a_rank_that_runs_out_of_data(pair):
    def body(rank, size):
        results = []
        for shares in (False, True):
            model = DDP(network(), bucket_cap_mb=1)
            if shares:
                rankwise.torch.share_buckets(model)
            with model.join():
                results.append(train(model, rank, 1 + 2 * rank))
        same(*results)

    pair.run(body)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fsdp(pair, dtype):
    def body(rank, size):
        mesh = init_device_mesh("cpu", (size,))
        models = network(), network()
        for model in models:
            for module in (*model, model):
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
        rankwise.torch.share_buckets(models[0])
        same(train(models[0], rank), train(models[1], rank))
        assert bytes_read_from_peers() >= 150_000

    pair.run(body)


def test_a_model_that_communicates_nothing_is_refused():
    with raises(TypeError, "DistributedDataParallel", "fully_shard", "Sequential"):
        rankwise.torch.share_buckets(network())
