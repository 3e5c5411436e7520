"""PyTorch and JAX, whose GPU arrays have no double. The other tests use CuPy."""

import os

import pytest

import rankwise as rw
from gpus import GpuJob, device_of, only_real
from jobs import raises

pytestmark = only_real


@pytest.mark.parametrize("backend", ["auto", "tcp"])
def test_torch(backend):
    def body(group):
        import torch

        torch.cuda.set_device(device_of(group.rank))
        weight = torch.nn.Parameter(torch.ones(3, 4, device="cuda", dtype=torch.bfloat16))
        assert group.all_reduce(weight) is weight
        group.all_reduce(weight.T[1])
        assert weight.tolist() == [[2, 4, 2, 2]] * 3
        rows = group.all_gather(torch.full((2,), group.rank, device="cuda"), async_op=True).wait()
        assert (rows.device, rows.tolist()) == (weight.device, [[0, 0], [1, 1]])
        parts = group.all_gather_v(torch.ones(group.rank, 2, device="cuda"))
        assert [part.shape for part in parts] == [(0, 2), (1, 2)]

        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(200_000_000)
            x += 1
            assert (group.all_reduce(x, async_op=True).wait() * 2).sum().item() == 4000

    GpuJob(2, backend).run(body)


def test_torch_graph():
    def body(group):
        import torch

        torch.cuda.set_device(group.device)
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        group.all_reduce(x)
        with torch.cuda.graph(graph):
            y = group.all_reduce(x + 1, async_op=True).wait() * 2
        for value in (1, 5):
            x.fill_(value)
            graph.replay()
            assert y[0].item() == 4 * (value + 1)

    GpuJob(2).run(body, device="cuda")


def test_jax():
    def body(group):
        os.environ.update(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import jax

        device = jax.devices()[device_of(group.rank)]
        x = jax.numpy.ones((2, 3), device=device) + group.rank
        total = group.all_reduce(x)
        assert (total.device, float(total.sum()), float(x[0, 0])) == (device, 18, 1 + group.rank)
        assert float(rw.all_reduce(x.sum(), async_op=True).wait()) == 18
        assert float(jax.numpy.zeros((), device=device)) == 0
        assert group.all_gather(x)[:, 0, 0].tolist() == [1, 2]
        with raises(TypeError, "cannot be written"):
            group.recv(x, 0)

    GpuJob(2).run(body)
