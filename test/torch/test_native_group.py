"""rankwise.torch.group(), and tensors on the fast path."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from jobs import raises
from torch_jobs import TorchJob, same, total, values


def test_it_returns_the_group_behind_each_of_torchs(tmp_path):
    def body(rank, _):
        part, world = dist.new_group([1, 2]), rw.torch.group()
        assert isinstance(world, rw.Group) and world is rw.torch.group(dist.group.WORLD)
        assert world.all_gather_v(np.arange(rank))[2].tolist() == [0, 1]
        assert total(rank) == 3 and "all_reduce(int64[1]" in world.history()[-1].call
        if rank == 0:
            with raises(ValueError, "not a member"):
                rw.torch.group(part)
        else:
            native = rw.torch.group(part)
            assert (native.rank, native.global_ranks) == (rank - 1, [1, 2])
            assert rw.all_reduce(torch.tensor([rank]), group=native).item() == 3

    TorchJob(3, tmp_path).run(body)


def test_it_says_why_there_is_none(tmp_path):
    def body(_):
        with raises(ValueError, "init_process_group"):
            rw.torch.group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with raises(ValueError, '"gloo"', "RANKWISE_REPLACE_GLOO"):
            rw.torch.group()
        with raises(TypeError, "str"):
            rw.torch.group("world")

    TorchJob(1, tmp_path, GLOO_SOCKET_IFNAME="lo").spawn(body)


def test_its_calls_do_not_overtake_those_that_wait_in_torchs_queue(pair):
    def body(rank, _):
        time.sleep(0.1 * rank)
        queued = dist.all_reduce(torch.tensor([2]), dist.ReduceOp.AVG, async_op=True)
        behind = dist.all_reduce(x := torch.tensor([1]), async_op=True)
        time.sleep(0.1 * rank)  # Here both have finished, and on rank 0 neither has.
        assert rw.torch.group().all_reduce(torch.tensor([10])).item() == 20
        assert queued.wait() and behind.wait() and x.item() == 2

    pair.run(body)


DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("through", ["torch", "the native group"])
def test_the_fast_path_makes_the_same_calls_as_the_planned_one(pair, through):
    """Rank 0's tensors are plain, and rank 1's are not, so the two take different ways."""

    def body(rank, _):
        native = rw.torch.group()

        def like(x):
            return x.clone() if rank == 0 else torch.stack([x, x], -1)[..., 0]

        for dtype in (getattr(torch, name) for name in DTYPES.split()):
            xs = [values(each, 2, 3, dtype=dtype) for each in range(2)]
            added, copied, mine = like(xs[rank]), like(xs[rank]), like(xs[rank])
            gathered, share = like(torch.cat(xs) * False), like(xs[0][:1] * False)
            if through == "torch":
                dist.all_reduce(added)
                dist.broadcast(copied, 1)
                dist.all_gather_into_tensor(gathered, mine)
                dist.reduce_scatter_tensor(share, mine)
            else:
                native.all_reduce(added)
                native.broadcast(copied, 1)
                native.all_gather(mine, out=gathered)
                native.reduce_scatter(mine, out=share)
            expected = [xs[0] + xs[1], xs[1], torch.cat(xs), (xs[0] + xs[1])[rank : rank + 1]]
            same([added, copied, gathered, share], expected)
            assert added._version > 0 and mine._version == 0

    pair.run(body)


def test_the_fast_path_leaves_a_lazy_copy_alone(pair):
    def body(*_):
        original = torch.ones(4)
        same(rw.torch.group().all_reduce(torch._lazy_clone(original)), torch.full([4], 2.0))
        same(original, torch.ones(4))

    pair.run(body)
