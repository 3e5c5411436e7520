"""CUDA tensors through torch.distributed's backend "rankwise". They have no double."""

import pytest

from gpus import GpuJob, device_of, only_real

pytestmark = only_real


@pytest.mark.parametrize("bound", [False, True])
def test_calls_ddp_and_fsdp(tmp_path, bound):
    def body(rank):
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        import _rankwise_torch

        _rankwise_torch.register()
        device = torch.device("cuda", device_of(rank))
        torch.cuda.set_device(device)
        options = {"rank": rank, "world_size": 2, "device_id": device if bound else None}
        dist.init_process_group("rankwise", (tmp_path / "store").as_uri(), **options)

        def full(value, length=2):
            return torch.full([length], float(value), device=device)

        dist.all_reduce(x := full(rank + 1))
        torch.cuda._sleep(200_000_000)
        dist.all_reduce(y := x + 1, async_op=True).wait()
        [z] = dist.all_reduce(y * 2, async_op=True).get_future().wait()
        assert (x.tolist(), y.tolist(), z.tolist()) == ([3] * 2, [8] * 2, [32] * 2)
        for lengths in ([2, 2], [1, 3]):
            dist.all_gather(parts := [full(9, n) for n in lengths], full(rank, lengths[rank]))
            assert torch.cat(parts).tolist() == [0] * lengths[0] + [1] * lengths[1]
        dist.all_to_all_single(x := full(9, 2 + 2 * rank), full(rank, 3), [1 + rank] * 2, [1, 2])
        assert x.tolist() == [0] * (1 + rank) + [1] * (1 + rank)
        if torch.__version__ >= "2.16":
            x = full(9)
            ring = [
                dist.P2POp(dist.isend, full(rank), 1 - rank),
                dist.P2POp(dist.irecv, x, 1 - rank),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            assert x.tolist() == [1 - rank] * 2

        for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
            model = wrap(torch.nn.Linear(2, 2, bias=False, device=device))
            model(full(2 * rank)).sum().backward()
            [gradient] = (each.grad for each in model.parameters())
            whole = gradient.full_tensor() if wrap is fully_shard else gradient
            assert whole.tolist() == [[1, 1]] * 2
        dist.destroy_process_group()

    GpuJob(2).spawn(body)
