"""Runs a test's code as the ranks of a torch.distributed job on our backend."""

import itertools

import torch
import torch.distributed as dist

from jobs import Job


class TorchJob(Job):
    def __init__(self, size, folder, backend="auto", **variables):
        super().__init__(size, backend, **variables)
        self._files = (folder / f"store{n}" for n in itertools.count())

    def run(self, body, *, killed=(), **options):
        """Returns each rank's `body(rank, size)`."""
        address = next(self._files).as_uri()

        def in_a_group(rank):
            dist.init_process_group("rankwise", address, rank=rank, world_size=self.size, **options)
            result = body(rank, self.size)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return self.spawn(in_a_group, killed=killed)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by rank and place, so that any order of sums is exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 4, shape, generator=generator).to(dtype)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
