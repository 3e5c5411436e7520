"""torch's world goes on without the ranks that it has lost."""

from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports it, which would take each rank a second.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import rankwise as rw
import rankwise.torch
from jobs import Job, die, raises
from rankwise.elastic import State, run
from torch_jobs import TorchJob, launch, total

needs_shrink_group = pytest.mark.skipif(
    not hasattr(dist, "shrink_group"), reason="needs torch 2.10"
)


def lose(victim):
    """The victim dies only once the others have finished their earlier calls."""
    group = rankwise.torch.group()
    if group.rank == victim:
        for _ in range(group.size - 1):
            group.recv_object()
        die()
    with raises(rw.Error):
        group.send_object(None, victim)
        dist.barrier()


@pytest.mark.parametrize("name", ["rankwise", "gloo"])
def test_shrink_renumbers_the_world_although_torchs_store_has_died(name):
    def body(number):
        rankwise.torch.group().timeout = 77
        lose(0)
        assert rankwise.torch.shrink() is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size(), total(number)) == (number - 1, 3, 6)
        assert dist.get_backend() == name and rankwise.torch.group().timeout == 77
        pair = dist.new_group([0, 2])
        if number != 2:
            assert total(number, pair) == 4 and dist.get_process_group_ranks(pair) == [0, 2]
            assert rankwise.torch.group(pair).global_ranks == [1, 3]
            dist.broadcast(x := torch.tensor([number]), src=2, group=pair)
            assert x.item() == 3
        mesh = dist.init_device_mesh("cpu", (1, 3))
        assert total(number, mesh.get_group(1)) == 6
        lose(0)
        rankwise.torch.shrink()
        return dist.get_rank(), total(number, dist.new_group())

    assert launch(Job(4), body, killed=[0, 1], name=name)[2:] == [(0, 5), (1, 5)]


def test_the_store_of_a_new_world_behaves_as_torchs_do(tmp_path):
    def use(store):
        store.set("a", "1")
        store.append("a", "2")
        store.multi_set(["b"], ["3"])
        store.wait(["a", "b"], timedelta(seconds=5))
        seen = [store.get("a"), store.add("n", 2), store.multi_get(["a", "b"]), store.check(["c"])]
        seen += [store.compare_set(*each) for each in ("cxy", ("c", "", "z"), "czw", "cxy")]
        with raises(RuntimeError):
            store.wait(["missing"], timedelta(milliseconds=1))
        return [*seen, store.delete_key("a"), store.delete_key("a"), store.clone().get("b")]

    def body(rank, size):
        rankwise.torch.shrink()
        ours = dist.PrefixStore(f"{rank}", dist.group.WORLD.get_group_store())
        assert use(ours) == use(dist.HashStore()) and ours.num_keys() > 0
        dist.barrier()

    TorchJob(2, tmp_path).run(body)


def test_shrink_wakes_a_rank_that_waits_in_a_subgroup():
    def body(number):
        pair = dist.new_group([0, 1])
        if number == 2:
            lose(2)
        with raises(rw.Error):
            rankwise.torch.group().send_object(None, 2)
            dist.barrier(pair if number == 1 else None)
        rankwise.torch.shrink()
        return total(number)

    assert launch(Job(3), body, killed=[2])[:2] == [1, 1]


def test_after_a_loss_in_the_backward_pass_a_new_ddp_object_works_and_the_old_one_raises():
    def body(number):
        old = DDP(module := nn.Linear(1, 1))
        output = old(torch.ones(1))
        lose(2)
        with raises(RuntimeError):
            output.backward()
        rankwise.torch.shrink()
        module.zero_grad()
        (new := DDP(module))(torch.tensor([2.0 * number])).backward()
        with raises(rw.Error, "before the job's members changed"):
            old(torch.ones(1))
        return new.module.weight.grad.item()

    assert launch(Job(3), body, killed=[2])[:2] == [1, 1]


def test_shrink_needs_a_world_of_ours():
    def body(rank):
        with raises(ValueError, "no default group"):
            rankwise.torch.shrink()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for call in (rankwise.torch.shrink, lambda: run(lambda state: None)(State())):
            with raises(ValueError, 'backend "gloo"', "RANKWISE_REPLACE_GLOO=1"):
                call()

    Job(1).spawn(body)


@needs_shrink_group
@pytest.mark.parametrize("name", ["rankwise", "gloo"])
def test_torchs_shrink_group_on_the_world(name):
    def body(number):
        lose(0)
        assert dist.shrink_group([0]) is dist.group.WORLD
        (model := DDP(nn.Linear(1, 1)))(torch.tensor([float(number)])).backward()
        assert model.module.weight.grad.item() == 2
        if number == 3:
            return None
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        return dist.get_rank(), total(number, dist.new_group())

    assert launch(Job(4), body, killed=[0], name=name)[1:3] == [(0, 3), (1, 3)]


@needs_shrink_group
def test_torchs_shrink_group_on_a_subgroup_and_with_a_wrong_list(tmp_path):
    def body(rank, size):
        three = dist.new_group([1, 2, 3])
        if rank == 2:
            dist.destroy_process_group(three)
        elif rank:
            two = dist.shrink_group([1], three)
            assert (dist.get_process_group_ranks(two), total(rank, two)) == ([1, 3], 4)
        assert total(rank) == 6
        if rank < 2:
            with raises(rw.PeerLostError, "only ranks [0, 1] are left", ranks=[2]):
                dist.shrink_group([3])

    TorchJob(4, tmp_path).run(body)
