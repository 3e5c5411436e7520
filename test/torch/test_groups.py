"""How groups begin and end, and what happens to calls in flight."""

import concurrent.futures
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import rankwise as rw
from command_line import PATIENCE
from jobs import context, die, eventually, raises
from torch_jobs import HAS_DISPATCHER, TorchJob, same, total


def test_new_groups(tmp_path):
    def body(rank, size):
        halves = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        assert total(rank, halves[rank % 2]) == [2, 4][rank % 2]
        dist.broadcast(x := torch.tensor([rank]), 2 + rank % 2, halves[rank % 2])
        assert x.item() == 2 + rank % 2
        if rank > 0:
            assert total(rank, dist.new_group([1, 2, 3], use_local_synchronization=True)) == 6
        dist.destroy_process_group(halves[rank % 2])
        assert total(rank) == 6

    TorchJob(4, tmp_path).run(body)


@pytest.mark.parametrize("device_id", [None, torch.device("cpu:0")])
def test_split_group_and_a_bound_device(tmp_path, device_id):
    if not HAS_DISPATCHER:
        device_id = None  # Only an accelerator can be bound there.

    def body(rank, _):
        assert dist.group.WORLD.bound_device_id == device_id
        assert total(rank, dist.new_group()) == 3
        if HAS_DISPATCHER:
            part = dist.split_group(split_ranks=[[1, 2]])
            assert rank == 0 or total(rank, part) == 3

    TorchJob(3, tmp_path).run(body, device_id=device_id)


def test_beside_gloo_both_ways(tmp_path):
    def body(rank):
        for first, second in [("gloo", "rankwise"), ("rankwise", "gloo"), ("cpu:rankwise", None)]:
            address = (tmp_path / first).as_uri()
            dist.init_process_group(first, address, rank=rank, world_size=2)
            other = dist.new_group(backend=second)
            assert total(rank) == total(rank, other) == 1
            work = dist.barrier(other, async_op=True)
            assert work.wait() and work.is_success()
            dist.destroy_process_group()

    TorchJob(2, tmp_path, GLOO_SOCKET_IFNAME="lo").spawn(body)


def test_starting_over_on_one_store_leaks_nothing(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        counts = []
        for round_ in range(12):
            time.sleep(0.02 * (round_ % 3 == rank))
            dist.init_process_group("rankwise", store=store, rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            assert total(rank, dist.new_group()) == 1
            dist.destroy_process_group()
            counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        assert all(last <= first + 2 for first, last in zip(counts[1], counts[-1], strict=True))

    TorchJob(2, tmp_path).spawn(body)


def test_a_call_goes_on_while_the_caller_does_not_look(pair):
    started, finished = context.Event(), context.Event()

    def body(rank, _):
        if rank == 1:
            assert started.wait(PATIENCE)
        xs = [torch.ones(300_000) for _ in range(3)]
        works = [dist.all_reduce(xs[0], async_op=True)]
        future = works[0].get_future().then(lambda done: done.value()[0] + 1)
        works += [dist.all_reduce(x, async_op=True) for x in xs[1:]]
        if rank == 0:
            assert not future.done() and not any(work.is_completed() for work in works)
            with raises(rw.TimeoutError, "still running"):
                works[2].wait(timedelta(milliseconds=10))
            started.set()
            assert finished.wait(PATIENCE)
        assert all(work.wait() for work in works)
        finished.set()
        same([*xs, future.wait() - 1], [torch.full([300_000], 2.0)] * 4)

    pair.run(body)


def in_a_backward_pass(function):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: function())
    x.sum().backward()


def future_sum(value, group=None):
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True).get_future()


def test_calls_from_a_hooks_callbacks_have_one_order(pair):
    def body(rank, _):
        other, futures = dist.new_group(), []

        def follow_up(_):
            time.sleep(0.01 * rank)
            return future_sum(0, other).then(lambda _: future_sum(100).wait()[0].item()).wait()

        def hook():
            for value in range(5):
                futures.append(future_sum(value).then(follow_up))
                time.sleep(0.02 * (1 - rank))

        in_a_backward_pass(hook)
        assert total(rank) == 1 and torch.futures.wait_all(futures) == [200] * 5

    pair.run(body)


def test_a_hooks_callback_that_waits_for_a_later_call_gets_an_error(pair):
    queued = context.Event()

    def body(rank, _):
        futures, works = [], []

        def hook():
            assert rank == 0 or queued.wait(PATIENCE)
            futures.append(future_sum(1).then(lambda _: rank or works[0].wait()))
            works.append(dist.all_reduce(torch.ones(1), async_op=True))
            queued.set()

        in_a_backward_pass(hook)
        if rank == 0:
            with raises(RuntimeError, "cannot wait for a later call"):
                futures[0].wait()
        assert works[0].wait() and total(rank) == 1

    pair.run(body)


def test_a_callback_does_not_overtake_a_call_that_was_made_before_it(pair):
    def body(rank, _):
        time.sleep(0.1 * rank)
        first, second = future_sum(1), future_sum(10)
        time.sleep(0.1 * rank)  # Here the first has finished, and on rank 0 it has not.
        third = first.then(lambda _: future_sum(100).wait())
        assert [each.wait()[0].item() for each in (first, second, third)] == [2, 20, 200]

    pair.run(body)


def test_callbacks_may_wait_for_later_calls_and_other_groups(pair):
    def body(rank, _):
        one, other = dist.new_group(), dist.new_group()
        time.sleep(0.1 * rank)
        futures = [future_sum(value) for value in range(30)]
        waiting = [each.then(lambda _: futures[-1].wait()[0].item()) for each in futures]
        assert torch.futures.wait_all(waiting) == [58] * 30
        time.sleep(0.1 * rank)
        firsts = future_sum(1, one), future_sum(1, other)
        crossed = [firsts[0].then(lambda _: total(2, other))]
        crossed += [firsts[1].then(lambda _: total(3, one))]
        assert torch.futures.wait_all(crossed) == [4, 6]

    pair.run(body)


def test_a_barrier_completes_calls_whose_work_was_dropped(pair):
    def body(rank, _):
        ys = [torch.zeros(1), torch.zeros(1)] if rank == 0 else None
        dist.gather(torch.ones(1), ys, async_op=True)
        dist.barrier()
        assert rank == 1 or torch.cat(ys).tolist() == [1, 1]

    pair.run(body)


@pytest.mark.parametrize("way", ["new_group", "set_timeout", "monitored_barrier"])
def test_a_timeout_names_the_rank_as_the_world_does(tmp_path, way):
    over = context.Event()
    short = timedelta(seconds=1)

    def body(rank, _):
        dist.barrier()
        group = dist.new_group([1, 2], **{"timeout": short} if way == "new_group" else {})
        if rank != 1:
            assert over.wait(PATIENCE)
            return
        with raises(rw.TimeoutError, "1 s", "rank 2") as caught:
            if way == "monitored_barrier":
                group.monitored_barrier(short)
            if way == "set_timeout":
                group.set_timeout(short)
            dist.barrier(group)
        assert caught.value.ranks == [2]
        over.set()

    TorchJob(3, tmp_path).run(body)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_calls_timeout_does_not_apply_to_another_threads_call(pair, async_op):
    timed_out = context.Event()

    def body(rank, _):
        options = dist.AllreduceOptions()
        options.asyncOp, options.timeout = async_op, timedelta(seconds=PATIENCE)
        short = dist.new_group()
        dist.barrier()
        if rank == 1:
            assert timed_out.wait(2 * PATIENCE)
            return
        # The group's short timeout must end the receive, while a call with a long one is waiting.
        short.set_timeout(timedelta(seconds=1))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            long = pool.submit(lambda: short.allreduce([torch.ones(1)], options).wait())
            eventually(short._get_sequence_number_for_group)
            with raises(rw.TimeoutError, "1 s", "recv"):
                dist.recv(torch.ones(1), 1, short)
            assert isinstance(long.exception(), rw.Error)
        timed_out.set()

    pair.run(body)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_is_named(tmp_path, rank):
    def body(_):
        with raises(rw.RendezvousError, f"rank {1 - rank}"):
            address, short = (tmp_path / "store").as_uri(), timedelta(seconds=0.5)
            dist.init_process_group("rankwise", address, short, world_size=2, rank=rank)

    TorchJob(2, tmp_path).spawn(body, ranks=[rank])


def test_a_death_fails_the_work_and_its_future(pair):
    def body(rank, _):
        dist.barrier()
        if rank == 1:
            time.sleep(0.3)
            die()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with raises(RuntimeError, "PeerLostError", "rank 1"):
            work.get_future().wait()
        with raises(rw.PeerLostError, "rank 1"):
            work.wait()
        assert work.is_completed() and not work.is_success()
        assert isinstance(work.exception(), rw.PeerLostError)
        if HAS_DISPATCHER:
            assert work.get_future_result().wait() == c10d.WorkResult.COMM_ERROR.value

    pair.run(body, killed=[1])


def test_an_abort_frees_a_waiting_thread(pair):
    def body(rank, _):
        dist.barrier()
        if rank == 0:
            threading.Timer(0.2, dist.distributed_c10d._abort_process_group).start()
        with raises(rw.AbortedError, "rank 0"):
            dist.recv(torch.ones(1), 1 - rank)
        while rank == 0 and dist.is_initialized():
            time.sleep(0.01)

    pair.run(body)


@pytest.mark.parametrize("backend", ["ucx", "shm+ucx"])
def test_rankwise_backend_selects_ucx(backend, tmp_path):
    def body(rank, size):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300, bias=False))
        model(torch.full((1, 300), float(rank))).sum().backward()
        same(model.module.weight.grad, torch.ones(300, 300))
        maps = Path("/proc/self/maps").read_text()
        return "librankwise-ucx" in maps, "librankwise-gloo" in maps

    assert TorchJob(3, tmp_path, backend).run(body) == [(True, False)] * 3
