"""Runs a test's code as the ranks of a torch.distributed job on our backend."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist

import _rankwise_torch
import rankwise as rw
from jobs import Job
from ports import reserved_port

HAS_DISPATCHER = torch.__version__ >= "2.16"
needs_dispatcher = pytest.mark.skipif(not HAS_DISPATCHER, reason="needs torch 2.16 or later")


def replace_gloo():
    """Does in a forked rank what `import torch` does if the variable is set."""
    os.environ["RANKWISE_REPLACE_GLOO"] = "1"
    _rankwise_torch.register()


class TorchJob(Job):
    def __init__(self, size, folder, backend="auto", **variables):
        super().__init__(size, backend, **variables)
        self.folder = folder
        self._files = (folder / f"store{n}" for n in itertools.count())

    def run(self, body, *, killed=(), name="rankwise", **options):
        """Returns each rank's `body(rank, size)`. Any other `name` is served in Gloo's place."""
        address = next(self._files).as_uri()

        def in_a_group(rank):
            if "rankwise" not in name:
                replace_gloo()
            dist.init_process_group(name, address, rank=rank, world_size=self.size, **options)
            result = body(rank, self.size)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return self.spawn(in_a_group, killed=killed)


def launch(job, body, newcomers=(), killed=(), name="rankwise", native=False):
    """Starts each process as a script would, where rank 0 hosts torch's store."""
    native_port = reserved_port()

    def main(number):
        if number >= job.size:
            newcomers[number - job.size].wait()
        os.environ["RANKWISE_REPLACE_GLOO"] = str(int(name != "rankwise"))
        _rankwise_torch.register()
        if native:
            rw.init_process_group(master_port=native_port)
        dist.init_process_group(name)
        try:
            return body(number)
        finally:
            dist.destroy_process_group()
            rw.destroy_process_group()

    job.newcomers = len(newcomers)
    return job.spawn(main, killed=killed)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and place, so that any order of sums is exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 4, shape, generator=generator).to(dtype)


def total(rank, group=None):
    dist.all_reduce(x := torch.tensor([rank]), group=group)
    return x.item()


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
