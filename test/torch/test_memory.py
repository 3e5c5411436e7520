"""What the dispatcher would have seen to: lazy tensors, storages, versions and wait_tensor."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C._distributed_c10d import _get_work_registry_size
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

import rankwise as rw
from autograd_checks import check_autograd_notices
from command_line import PATIENCE
from jobs import context, raises
from rankwise import rpc
from rankwise._arrays.torch_internals import can_swap_memory
from torch_jobs import same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*experimental")

wait_tensor = torch.ops._c10d_functional.wait_tensor


def test_a_slice_of_a_lazy_tensor_means_its_values(pair):
    def body(rank, _):
        def lazy(dtype=torch.float32):
            """Its values are 3 + rank."""
            parts = torch.tensor([1 + rank, 1 + 2 * rank], dtype=dtype).repeat_interleave(6)
            x = functional.reduce_scatter_tensor(parts, "sum", 0, dist.group.WORLD)[4:]
            assert isinstance(x, functional.AsyncCollectiveTensor)
            return x

        dist.broadcast(x := lazy(), 1)
        assert x.tolist() == [4, 4]
        dist.all_reduce(x := lazy(torch.int32), ReduceOp.AVG, async_op=True).wait()
        assert x.tolist() == [3, 3]
        dist.all_to_all_single(y := lazy(), lazy())
        assert y.tolist() == [3, 4]
        dist.reduce_scatter(y := lazy(), [lazy(), lazy()])
        assert y.tolist() == [7, 7]
        x = lazy()
        dist.recv(x, 0) if rank else dist.send(x, 1)
        assert x.tolist() == [3, 3]
        with rw.init_process_group() as group, rpc.init_rpc(f"w{rank}"):
            assert group.all_reduce(lazy()).tolist() == [7, 7]
            assert group.all_gather(lazy()).tolist() == [[3, 3], [4, 4]]
            sent = rpc.rpc_sync("w0", lambda x: (type(x), x.tolist()), (lazy(),))
            assert sent == (torch.Tensor, [3 + rank] * 2)

    pair.run(body)


def test_a_tensor_without_memory_of_its_own_is_refused(pair):
    def body(*_):
        mesh = init_device_mesh("cpu", (2,))
        spread = distribute_tensor(torch.ones(4).int(), mesh, [Replicate()])[2:]
        freed, good = torch.ones(4).int()[2:], torch.ones(2).int()
        freed.untyped_storage().resize_(0)
        calls = [
            dist.all_reduce,
            lambda x: dist.all_reduce(x, ReduceOp.AVG, async_op=True),
            lambda x: dist.reduce_scatter(good, [x, x]),
            lambda x: dist.all_gather([good, x], good),
            lambda x: dist.all_to_all_single(good, x),
        ]
        for call in calls:
            with raises(TypeError, "freed"):
                call(freed)
            with raises((TypeError, NotImplementedError, RuntimeError)) as caught:
                call(spread)
            assert "DTensor" in str(caught.value) or "sharding strategy" in str(caught.value)
        dist.all_reduce(good)
        assert good.tolist() == [2, 2]

    pair.run(body)


@pytest.mark.parametrize("op", [ReduceOp.SUM, ReduceOp.AVG], ids=["native", "through a copy"])
@pytest.mark.skipif(not can_swap_memory(torch.UntypedStorage()), reason="this torch cannot hold it")
def test_an_async_call_holds_the_memory_whatever_happens_to_the_tensor(pair, op):
    changed = context.Barrier(2)
    length = 9 << 20  # Freeing this much unmaps it.

    def body(rank, _):
        for change in (
            lambda x: setattr(x, "data", torch.zeros(1).int()),
            lambda x: x.untyped_storage().resize_(0),
        ):
            x = torch.full([length], 1 + 2 * rank, dtype=torch.int32)
            if rank == 1:
                changed.wait(PATIENCE)
            dist.barrier(async_op=True)
            work = dist.all_reduce(x, op, async_op=True)
            if rank == 0:
                change(x)
                changed.wait(PATIENCE)
            work.get_future().wait()
            assert rank == 0 or x.min() == x.max() == (4 if op == ReduceOp.SUM else 2)
            x.untyped_storage().resize_(4 * length + 4)

    pair.run(body)


def test_autograd_notices_every_write_and_no_read(pair):
    def body(rank, _):
        ones = torch.ones
        cases = [
            (dist.all_reduce, True),
            (lambda y: dist.all_reduce(y, dist._make_nccl_premul_sum(0.5)), True),
            (lambda y: dist.all_reduce_coalesced([ones(1), y], async_op=True).wait(), True),
            (lambda y: dist.broadcast(y, 0), rank == 1),
            (lambda y: dist.reduce(y, 0), rank == 0),
            (lambda y: dist.all_gather([y, ones(2)], ones(2)), True),
            (lambda y: dist.all_gather([ones(2), ones(2)], y), False),
            (lambda y: dist.all_gather_into_tensor(y, ones(1)), True),
            (lambda y: dist.gather(ones(2), None if rank else [ones(2), y]), rank == 0),
            (lambda y: dist.scatter(y, None if rank else [ones(2), ones(2)]), True),
            (lambda y: dist.reduce_scatter_tensor(y, ones(4)), True),
            (lambda y: dist.all_to_all_single(y, ones(2)), True),
            (lambda y: dist.all_to_all_single(ones(2), y), False),
            (lambda y: dist.recv(y, 0) if rank else dist.send(y, 1), rank == 1),
        ]
        check_autograd_notices(cases)

    pair.run(body)


def test_wait_tensor_waits_for_an_eager_call(pair):
    started = context.Barrier(2)

    def body(rank, _):
        def gather(x):
            return dist.all_gather(list(x.split(1)), x[:1].clone(), async_op=True)

        cases = [
            (lambda x: dist.all_reduce(x, async_op=True), [4, 4]),
            (lambda x: dist.all_reduce(x, ReduceOp.AVG, async_op=True), [2, 2]),
            (lambda x: dist.broadcast(x, 1, async_op=True), [3, 3]),
            (gather, [1, 3]),
            (lambda x: dist.isend(x, 0) if rank else dist.irecv(x, 1), [3, 3]),
        ]
        with functional.allow_inflight_collective_as_graph_input_ctx():
            for start, expected in cases:
                x = torch.full([2], 1 + 2 * rank)
                if rank == 1:
                    started.wait(PATIENCE)
                start(x)
                if rank == 0:
                    assert _get_work_registry_size() > 0
                    started.wait(PATIENCE)
                assert wait_tensor(x).tolist() == expected
                assert _get_work_registry_size() == 0

    pair.run(body)


def test_waiting_for_a_work_takes_only_that_call_out_of_the_registry(pair):
    def body(rank, _):
        x = torch.zeros(2)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            if rank == 0:
                first, _ = dist.irecv(x[:1], 1), dist.irecv(x[1:], 1)
                first.wait()
                assert _get_work_registry_size() == 1
                first = weakref.ref(first)
                assert first() is None
            else:
                dist.send(torch.ones(1), 0)
            dist.barrier()
            if rank == 0:
                same(wait_tensor(x), torch.tensor([1.0, 2.0]))
            else:
                dist.send(torch.full([1], 2.0), 0)
            functional.all_reduce(x, "sum", dist.group.WORLD).wait()
        assert _get_work_registry_size() == 0

    pair.run(body)
