"""torch's Work for CUDA tensors. torch's streams and tensors are stood in for by CuPy's double."""

import contextlib
import ctypes
from datetime import timedelta

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE
from gpus import GpuJob, cupy, held_up, only_doubles, up
from jobs import context, die, eventually, raises
from rankwise._arrays import views
from rankwise._core.group import nccl_of_wheel

pytestmark = only_doubles


class Stream:
    """Events are left out, so it is only the calls that a Work can learn anything from."""

    def __init__(self, device=None):
        self.device = device

    def record_event(self):
        return self

    def query(self):
        return True

    def wait_event(self, _):
        pass

    wait_stream = wait_event


def run(folder, body, **options):
    """Runs `body(rank, dist, cuda)`, where `cuda(values)` makes a tensor on the double."""

    def on_the_double(rank):
        if real := nccl_of_wheel():  # torch links against more of NCCL than the double has.
            ctypes.CDLL(real, ctypes.RTLD_GLOBAL)
        import torch
        import torch.distributed as dist

        import _rankwise_torch

        class CudaTensor(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            is_cuda, is_cpu = True, False

            def record_stream(self, _):
                pass

            def detach(self):
                return self

        def cuda(values):
            x = torch.tensor(values).as_subclass(CudaTensor)
            x.array = up(np.array(values, np.float32))
            return x

        def new_future(self, devices=None):
            torch._C.Future.__init__(self, [])

        _rankwise_torch.register()
        views.view_tensor = lambda x: views.view(x.array)
        torch.cuda.Stream = torch.cuda.current_stream = Stream
        torch.cuda.stream = contextlib.nullcontext
        torch.futures.Future.__init__ = new_future
        dist.init_process_group("rankwise", (folder / "store").as_uri(), rank=rank, world_size=2)
        with cupy().cuda.Stream(non_blocking=True):
            dist.all_reduce(cuda([1.0]))
            dist.barrier()
            body(rank, dist, cuda)

    GpuJob(2).spawn(on_the_double, **options)


def check_failed(work, early_future, kind, *words):
    eventually(lambda: work.exception() is not None)
    assert isinstance(work.exception(), kind) and not work.is_success()
    for way in (
        work.wait,
        lambda: work.wait(timedelta(seconds=PATIENCE)),
        work.is_completed,
        work.result,
        work.synchronize,
        work.block_current_stream,
        *([early_future.wait, early_future.value] if early_future else []),
    ):
        with raises(kind, *words):
            way()
    with raises(RuntimeError, *words):
        work.get_future().wait()


def test_a_work_is_complete_once_the_gpu_has_finished_and_the_ranks_agreed(tmp_path):
    def body(rank, dist, cuda):
        x = cuda([1.0 + rank])
        with held_up():
            work = dist.all_reduce(x, async_op=True)
            assert work.wait() and not work.is_completed() and work.exception() is None
            assert work.get_future().wait()[0] is x
            with raises(rw.TimeoutError, "has not finished"):
                work.wait(timedelta(milliseconds=20))
        assert work.wait(timedelta(seconds=PATIENCE)) and work.is_completed()
        assert x.array.get().tolist() == [3]
        dist.destroy_process_group()

    run(tmp_path, body)


def test_messages_cross_in_a_batch_and_parts_arrive_without_a_wait(tmp_path):
    def body(rank, dist, cuda):
        mine, theirs = cuda([1.0 + rank]), cuda([0.0])
        ring = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert theirs.array.get().tolist() == [2 - rank]

        sent = [cuda([rank + 1.0] * length) for length in (1, 2)]
        received = [cuda([0.0] * (1 + rank)) for _ in range(2)]
        dist.all_to_all(received, sent)
        if rank == 1:
            assert ahead.wait(PATIENCE)
        dist.all_to_all(received, sent)
        ahead.set()
        assert [x.array.get().tolist() for x in received] == [[1] * (1 + rank), [2] * (1 + rank)]
        dist.destroy_process_group()

    ahead = context.Event()
    run(tmp_path, body)


@pytest.mark.parametrize("way", ["async", "with a future", "blocking", "coalesced"])
def test_every_way_of_waiting_reports_a_mismatch(tmp_path, way):
    started = context.Barrier(2)

    def body(rank, dist, cuda):
        world, x, options = dist.group.WORLD, cuda([1.0]), dist.AllreduceOptions()
        options.asyncOp = way != "blocking"
        if rank == 1:
            started.wait(PATIENCE)
            with raises(rw.MismatchError):
                dist.all_reduce(x, dist.ReduceOp.MAX)
                dist.barrier()
            return
        if way == "coalesced":
            world._start_coalescing(x.device)
        work = world.allreduce([x], options)
        if way == "coalesced":
            work = world._end_coalescing(x.device)
        future = work.get_future() if way == "with a future" else None
        started.wait(PATIENCE)
        check_failed(work, future, rw.MismatchError, "sum", "max")

    run(tmp_path, body)


@pytest.mark.parametrize("batched", [False, True])
def test_every_way_of_waiting_for_a_message_reports_a_death(tmp_path, batched):
    started = context.Barrier(2)

    def body(rank, dist, cuda):
        world, x = dist.group.WORLD, cuda([1.0])
        if rank == 1:
            started.wait(PATIENCE)
            die()
        if batched:
            world._start_coalescing(x.device)
        works = [dist.irecv(x, 1)]
        if batched:
            with raises(RuntimeError, "before its batch has ended"):
                works[0].wait()
            works.append(world._end_coalescing(x.device))
        started.wait(PATIENCE)
        for work in works:
            check_failed(work, None, rw.PeerLostError, "rank 1")

    run(tmp_path, body, killed=[1])


def test_a_bound_device_passes_to_new_groups(tmp_path):
    def body(rank, dist, cuda):
        import torch

        device = torch.device("cuda", rank)
        dist.group.WORLD._get_backend(device).eager_connect_single_device(device)
        for group in (dist.group.WORLD, dist.new_group()):
            native = rw.torch.group(group)
            assert (native.backend, native.device) == ("nccl", str(device))
            dist.all_reduce(x := cuda([1.0 + rank]), group=group)
            assert x.array.get().tolist() == [3]
        dist.destroy_process_group()

    run(tmp_path, body)


def test_in_gloos_place_cuda_tensors_go_through_the_host(tmp_path):
    def body(rank, dist, cuda):
        from rankwise._torch import replace_gloo

        replace_gloo.install()
        group = dist.new_group(backend="gloo")
        dist.all_reduce(x := cuda([1.0 + rank]), group=group, async_op=True).wait()
        assert x.array.get().tolist() == [3] and rw.torch.group(group).device == "cpu"
        dist.destroy_process_group()

    run(tmp_path, body)
