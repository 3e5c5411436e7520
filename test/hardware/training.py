"""Trains one model with DDP and with FSDP2, on torch's own backend and on rankwise.

The losses must be equal, and rankwise may hold no more memory. The times are only reported.
"""

import argparse
import gc
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

LAYERS, STEPS = 12, 6


def with_ddp(model, group, device):
    return torch.nn.parallel.DistributedDataParallel(model, process_group=group)


def with_fsdp(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap, group, device):
    """Returns the losses, the median time of a step, and the most memory that was allocated."""
    on_gpu = device.type == "cuda"
    width = 1024 if on_gpu else 64
    torch.manual_seed(0)
    layers = [
        torch.nn.Sequential(
            torch.nn.Linear(width, width, device=device), torch.nn.LayerNorm(width, device=device)
        )
        for _ in range(LAYERS)
    ]
    model = wrap(torch.nn.Sequential(*layers), group, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    x, y = torch.randn(2, 64, width, device=device)
    losses, times = [], []
    for step in range(STEPS):
        if on_gpu and step == 2:  # DDP has arranged its buckets by now.
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, statistics.median(times[2:]), torch.cuda.max_memory_allocated() if on_gpu else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use CPU tensors, beside Gloo")
    parser.add_argument("--json", type=Path, required=True)
    options = parser.parse_args()

    device, theirs = torch.device("cpu"), "gloo"
    if not options.cpu:
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        device, theirs = torch.device("cuda", index), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group("rankwise")
    groups = {theirs: dist.new_group(backend=theirs), "rankwise": dist.group.WORLD}

    rows, problems = [], []
    for wrapper, wrap in {"DDP": with_ddp, "FSDP2": with_fsdp}.items():
        runs = {}
        for backend, group in groups.items():
            losses, seconds, peak = runs[backend] = train(wrap, group, device)
            gc.collect()
            rows.append(
                {"wrapper": wrapper, "backend": backend, "losses": losses}
                | {"step_ms": seconds * 1e3, "peak_mib": peak / 2**20}
            )
            print(rows[-1])
        (expected, _, their_peak), (losses, _, peak) = runs.values()
        if not torch.allclose(torch.tensor(losses), torch.tensor(expected), rtol=1e-5):
            problems.append(f"{wrapper} has other losses than on {theirs}")
        if peak > their_peak:
            problems.append(f"{wrapper} holds {peak - their_peak} bytes more than on {theirs}")
    if dist.get_rank() == 0:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")
    dist.barrier()
    dist.destroy_process_group()
    assert not problems, problems


if __name__ == "__main__":
    main()
