"""CUDA tensors through torch.distributed's backend "rankwise". They have no double.

Starting torch on a GPU takes seconds, so each job makes several checks.
"""

import importlib

import pytest

import rankwise as rw
from gpus import GpuJob, SharingJob, only_real

pytestmark = only_real


class Rank:
    def __init__(self, rank, size, folder, bound):
        import _rankwise_torch

        self.torch = torch = importlib.import_module("torch")
        self.dist = torch.distributed
        _rankwise_torch.register()
        self.rank, self.other = rank, rank ^ 1
        self.device = torch.device("cuda", importlib.import_module("cupy").cuda.Device().id)
        torch.cuda.set_device(self.device)
        options = {"rank": rank, "world_size": size, "device_id": self.device if bound else None}
        self.dist.init_process_group("rankwise", (folder / "store").as_uri(), **options)
        assert (rw.torch.group().device == str(self.device)) == bound

    def full(self, value, length=2):
        return self.torch.full([length], float(value), device=self.device)


def run(job, folder, bound, *checks):
    def body(rank):
        here = Rank(rank, job.size, folder, bound)
        for check in checks:
            check(here, here.torch, here.dist)
        here.dist.destroy_process_group()

    job.spawn(body)


def streams_and_futures(here, torch, dist):
    dist.all_reduce(x := here.full(here.rank + 1))
    torch.cuda._sleep(200_000_000)
    dist.all_reduce(y := x + 1, async_op=True).wait()
    [z] = dist.all_reduce(y * 2, async_op=True).get_future().wait()
    assert (x.tolist(), y.tolist(), z.tolist()) == ([3] * 2, [8] * 2, [32] * 2)


def uneven_calls(here, torch, dist):
    rank, full = here.rank, here.full
    for lengths in ([2, 2], [1, 3]):
        dist.all_gather(parts := [full(9, n) for n in lengths], full(rank, lengths[rank]))
        assert torch.cat(parts).tolist() == [0] * lengths[0] + [1] * lengths[1]
    dist.all_to_all_single(x := full(9, 2 + 2 * rank), full(rank, 3), [1 + rank] * 2, [1, 2])
    assert x.tolist() == [0] * (1 + rank) + [1] * (1 + rank)
    dist.all_to_all_single(x := full(rank), x, *([[1, 1]] * 2 if rank else []))
    assert x.tolist() == [0, 1]
    columns = torch.zeros(3, 2, device=here.device)
    dist.all_to_all(list(columns.T), [full(rank + 1, 3)] * 2, async_op=True).wait()
    assert columns.tolist() == [[1, 2]] * 3


def crossing_messages(here, torch, dist):
    length = 1 << 23  # NCCL buffers a short message, so that it could cross without a batch.
    mine, theirs = here.full(here.rank, length), here.full(9, length)
    ring = [dist.P2POp(dist.isend, mine, here.other), dist.P2POp(dist.irecv, theirs, here.other)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert theirs[-1].item() == here.other


def an_early_receive(here, torch, dist):
    x, total = here.full(here.rank), here.full(1)
    work = dist.irecv(x, 1) if here.rank == 0 else None
    dist.all_reduce(total, async_op=True).wait()
    work.wait() if work else dist.send(x, 0)
    assert (x.tolist(), total.tolist()) == ([1, 1], [2, 2])


def a_graph_with_splits(here, torch, dist):
    x, out = here.full(0, 3), here.full(9, 2 + 2 * here.rank)
    splits = [1 + here.rank] * 2, [1, 2]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_to_all_single(out, x, *splits)
    for value in (1, 5):
        x.fill_(value + here.rank)
        graph.replay()
        assert (out[0].item(), out[-1].item()) == (value, value + 1)


def memory_is_free_at_once(here, torch, dist):
    dist.all_reduce(here.full(1, 1 << 20))
    dist.barrier()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    torch.cuda._sleep(1_000_000_000)
    dist.all_reduce(here.full(1, 1 << 20))
    dist.all_reduce(here.full(1, 1 << 20), async_op=True).wait()
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == before


def ddp_and_fsdp(here, torch, dist):
    from torch.distributed.fsdp import fully_shard

    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        model = wrap(torch.nn.Linear(2, 2, bias=False, device=here.device))
        model(here.full(2 * here.rank)).sum().backward()
        [gradient] = (each.grad for each in model.parameters())
        whole = gradient.full_tensor() if wrap is fully_shard else gradient
        assert whole.tolist() == [[1, 1]] * 2


def a_mesh_of_two_dimensions(here, torch, dist):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.all_reduce(x := here.full(here.rank), group=mesh.get_group("tp"))
    assert x[0].item() == here.rank + here.other
    partial = DTensor.from_local(here.full(here.rank), mesh, [Partial(), Partial()])
    assert partial.full_tensor().tolist() == [6, 6]


CALLS = [streams_and_futures, uneven_calls, crossing_messages, an_early_receive]


@pytest.mark.parametrize("bound", [False, True])
def test_calls(tmp_path, bound):
    run(GpuJob(2), tmp_path, bound, *CALLS, memory_is_free_at_once, a_graph_with_splits)


def test_ranks_that_share_a_gpu(tmp_path):
    run(SharingJob(2), tmp_path, True, *CALLS, ddp_and_fsdp)


def test_ddp_and_fsdp(tmp_path):
    run(GpuJob(2), tmp_path, False, ddp_and_fsdp)


def test_a_mesh_with_a_bound_device(tmp_path):
    run(GpuJob(4), tmp_path, True, a_mesh_of_two_dimensions)
