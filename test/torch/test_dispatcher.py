"""What reaches a backend only through torch's dispatcher, and what torch asks of a backend."""

import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

import rankwise as rw
from command_line import PATIENCE
from jobs import context, die, raises
from torch_jobs import TorchJob, needs_dispatcher, replace_gloo, same, total, values

pytestmark = needs_dispatcher

CPU = torch.device("cpu")
either_name = pytest.mark.parametrize("name", ["rankwise", "gloo"])


def summed(x):
    dist.all_reduce(y := x * 1)
    return y


def test_the_operators_can_be_called_directly(pair):
    def body(rank, _):
        world, op = dist.group.WORLD.boxed(), dist.ReduceOp(dist.ReduceOp.MAX).boxed()
        for async_op in (False, True):
            x = torch.tensor([1.0 + rank])
            [result], work = torch.ops.c10d.allreduce_([x], world, op, None, async_op, -1)
            assert dist.Work.unbox(work).wait() and x.item() == result.item() == 2

    pair.run(body)


def test_modes_and_transforms_see_the_calls(pair):
    class Sum(torch.autograd.Function):
        forward = staticmethod(summed)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: summed(gradient))

    def body(*_):
        with CommDebugMode() as mode:
            summed(torch.ones(2))
        assert mode.get_total_counts() == 1
        same(torch.func.grad(lambda x: Sum.apply(x).sum())(torch.ones(2)), torch.full([2], 2.0))

    pair.run(body)


def test_fake_and_meta_tensors_make_no_call(pair):
    def body(rank, _):
        if rank == 0:
            dist.all_reduce(torch.ones(2, device="meta"))
            with FakeTensorMode():
                dist.all_gather_single(torch.empty(4), torch.ones(2))
        assert total(rank) == 1

    pair.run(body)


def test_a_group_serves_only_the_devices_that_it_is_asked_for(pair):
    def body(rank, _):
        world = dist.group.WORLD
        assert world.get_backend(CPU).name() == "rankwise"
        assert type(world.get_backend(torch.device("cuda"))) is dist.ProcessGroupGloo
        assert total(rank) == 1 and rw.torch.group().device == "cpu"

    TorchJob(2, pair.folder, GLOO_SOCKET_IFNAME="lo").run(body, name="cpu:rankwise,cuda:gloo")


def test_an_error_in_a_call_for_another_backend_leaves_ours_usable(pair):
    def body(rank, _):
        if rank == 0:
            with raises(TypeError):
                dist.all_reduce(torch.ones(1, device="meta"), op="not an operator")
        assert total(rank) == 1

    pair.run(body, name="cpu:rankwise")


def test_the_flight_recorder_tells_finished_calls_from_one_that_waits(pair):
    looked = context.Event()

    def states():
        return [entry["state"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"]]

    def body(rank, _):
        total(rank)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        assert rank == 0 or looked.wait(PATIENCE)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert rank == 1 or states() == ["completed", "completed", "scheduled"]
        looked.set()
        assert work.get_future_result().wait() == c10d.WorkResult.SUCCESS.value
        work.wait()
        assert states() == ["completed"] * 3

    pair.run(body)


def test_a_failed_receive_that_only_the_flight_recorder_sees_leaves_the_group_usable(tmp_path):
    def body(rank, _):
        dist.barrier()
        if rank == 0:
            result = dist.irecv(torch.ones(1), 2).get_future_result().wait()
            assert result == c10d.WorkResult.COMM_ERROR.value
            dist.send(torch.ones(1), 1)
        if rank == 1:
            assert dist.recv(torch.zeros(1), 0) == 0

    TorchJob(3, tmp_path).run(body)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_hooks_in_cpp(pair, hook):
    def body(rank, _):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        model(values(rank, 3)).backward()
        same(model.module.weight.grad[0], (values(0, 3) + values(1, 3)) / 2)

    pair.run(body)


def test_a_batch_gives_a_work_for_each_message(pair):
    def body(rank, _):
        mine, theirs = torch.tensor([rank]), torch.tensor([-1])
        ring = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        sent, received = dist.batch_isend_irecv(ring)
        assert received.wait() and theirs.item() == 1 - rank and sent.wait()

    pair.run(body)


@either_name
def test_a_backend_has_its_options_and_its_error(pair, name):
    def body(rank, _):
        group = dist.new_group([0, 1], timeout=timedelta(seconds=77))
        backend = group.get_backend(CPU)
        assert backend.name() == name and backend.options.global_ranks_in_group == [0, 1]
        assert backend.options._timeout.total_seconds() == rw.torch.group(group).timeout == 77
        dist.set_timeout(timedelta(seconds=88), group)
        assert backend.options._timeout.total_seconds() == rw.torch.group(group).timeout == 88
        assert backend.get_error() == c10d.ErrorType.SUCCESS
        dist.barrier()
        with raises(rw.MismatchError):
            dist.all_reduce(torch.ones(1 + rank), group=group)
        assert backend.get_error() == c10d.ErrorType.COMM_ERROR

    pair.run(body, name=name)


@either_name
def test_torchs_debug_mode_wraps_the_backend(tmp_path, name):
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        if name == "gloo":
            replace_gloo()
        dist.init_process_group(name, (tmp_path / "store").as_uri(), rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * rank])).backward()
        assert model.module.weight.grad.item() == total(rank, dist.new_group()) == 1
        time.sleep(0.1 * rank)
        works = [dist.all_reduce(torch.ones(1 << 20), async_op=True) for _ in range(20)]
        assert all(work.wait() for work in works) and rw.torch.group().all_reduce(1) == 2
        dist.destroy_process_group()

    TorchJob(2, tmp_path, GLOO_SOCKET_IFNAME="lo").spawn(body)


def test_two_groups_merge(tmp_path):
    def body(rank, _):
        half = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        merged = half.merge_remote_group(dist.FileStore(str(tmp_path / "merge"), -1), 4)
        merged.allreduce(x := torch.tensor([rank])).wait()
        assert x.item() == 6 and merged.size() == 4
        merged.shutdown()

    TorchJob(4, tmp_path).run(body)


def test_reconfiguring_takes_in_a_replacement(tmp_path):
    def reconfigure(store, number, place):
        store.set(f"handle {number} {place}", dist._get_reconfigure_handle())
        handles = [store.get(f"handle {number} {each}").decode() for each in range(2)]
        with raises(ValueError, "would become rank"):
            dist._reconfigure(number, handles[::-1])
        dist._reconfigure(number, handles).wait()

    def body(process):
        rank, store = process % 2, dist.FileStore(str(tmp_path / "store"), -1)
        options = {"store": store, "rank": rank, "world_size": 2, "enable_reconfigure": True}
        dist.init_process_group("rankwise", **options)
        with raises(rw.Error, "reconfigure it first"):
            total(rank)
        if process < 2:
            reconfigure(store, 1, rank)
            assert total(process) == 1
            if process == 0:
                assert summed_once.wait(PATIENCE)
                die()
            summed_once.set()
            with raises(rw.PeerLostError, ranks=[0]):
                total(process)
        reconfigure(store, 2, rank)
        assert total(process) == 3
        dist.destroy_process_group()

    summed_once = context.Event()
    TorchJob(3, tmp_path).spawn(body, killed=[0])
