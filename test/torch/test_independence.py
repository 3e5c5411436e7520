"""As in torch, what befalls one group leaves the others alone."""

import multiprocessing
import os
import resource
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import rankwise as rw
from command_line import PATIENCE, rankwise
from jobs import context, die, eventually, raises
from rankwise._core.group import handle_of
from rankwise._torch.rendezvous import TorchStore
from torch_jobs import TorchJob, total

on_one_host_and_two = pytest.mark.parametrize("backend", ["shm", "shm+tcp"])


@on_one_host_and_two
@pytest.mark.parametrize("failure", ["timeout", "mismatch", "abort"])
def test_groups_work_after_the_world_has_failed(tmp_path, backend, failure):
    failed = context.Barrier(2)

    def body(rank, _):
        earlier = dist.new_group()
        with raises(rw.Error):
            if failure == "mismatch":
                dist.all_reduce(torch.ones(1 + rank))
            if failure == "abort" and rank == 0:
                rw.torch.group().abort()
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            dist.recv(torch.ones(1), 1 - rank)
        failed.wait(PATIENCE)
        assert total(rank, earlier) == total(rank, dist.new_group()) == 1

    TorchJob(2, tmp_path, backend).run(body)


@on_one_host_and_two
@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_keep_their_groups_and_make_new_ones(tmp_path, backend, victim):
    survivors = [rank for rank in range(3) if rank != victim]
    ready = context.Barrier(3)

    def body(rank, _):
        earlier = dist.new_group(survivors)
        ready.wait(PATIENCE)
        if rank == victim:
            die()
        with raises(rw.PeerLostError, ranks=[victim]):
            total(rank)
        later = dist.new_group(survivors, use_local_synchronization=True)
        assert total(rank, earlier) == total(rank, later) == sum(survivors)
        with raises(rw.PeerLostError, f"rank {victim}", ranks=[victim]):
            dist.new_group()

    TorchJob(3, tmp_path, backend).run(body, killed=[victim])


def test_a_new_group_names_a_rank_that_has_left_or_stays_away(tmp_path):
    over = context.Event()

    def body(rank, _):
        if rank == 0:
            with raises(rw.TimeoutError, "rank 1", "0.2 s", ranks=[1]):
                dist.new_group([0, 1], timeout=timedelta(seconds=0.2))
            with raises(rw.PeerLostError, "rank 2", "left", ranks=[2]):
                dist.new_group([0, 2])
            over.set()
        assert rank == 2 or over.wait(PATIENCE)

    TorchJob(3, tmp_path).run(body)


def test_a_group_in_a_world_on_gloo_names_ranks_as_that_world_does(tmp_path):
    ready = context.Barrier(3)

    def body(rank):
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=3)
        group = dist.new_group([1, 2], backend="rankwise")
        ready.wait(PATIENCE)
        if rank == 1:
            die()
        if rank == 2:
            assert rw.torch.group(group).global_ranks == [1, 2]
            with raises(rw.PeerLostError, "rank 1", ranks=[1]):
                total(rank, group)

    TorchJob(3, tmp_path, GLOO_SOCKET_IFNAME="lo").spawn(body, killed=[1])


def test_a_timeout_follows_the_waits_through_other_groups(tmp_path):
    over = context.Event()

    def body(rank, _):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        dist.barrier()
        if rank == 0:
            eventually(lambda: "world[1,2]#2" in rankwise("status", os.getpid()).stdout)
            assert rankwise("status", os.getpid()).stdout.count("Job at") == 1
            first.set_timeout(timedelta(seconds=0.5))
            with raises(rw.TimeoutError, "world[0,1]#1", "world[1,2]#2", ranks=[2]):
                dist.barrier(first)
            over.set()
        elif rank == 1:
            dist.barrier(second)
        else:
            assert over.wait(PATIENCE)
            dist.barrier(second)

    TorchJob(3, tmp_path).run(body)


def test_ranks_may_destroy_their_groups_in_any_order(tmp_path):
    def body(rank, _):
        groups = [dist.new_group([0, 1, 2]), dist.new_group([1, 2])]
        if rank == 0:
            dist.destroy_process_group(groups[0])
        assert total(rank) == 3
        if rank > 0:  # Rank 0 has left the first group, and still keeps its store.
            x = torch.tensor([rank])
            dist.recv(x, 1, groups[0]) if rank == 2 else dist.send(x, 2, groups[0])
            assert x.item() == 1
            for group in groups[:: 1 if rank == 1 else -1]:
                dist.destroy_process_group(group)
        assert total(rank) == 3

    TorchJob(3, tmp_path).run(body)


def test_destroying_does_not_wait_for_the_other_ranks(pair):
    destroyed = context.Event()

    def body(rank, _):
        if rank == 0:
            dist.destroy_process_group()
            destroyed.set()
        assert destroyed.wait(20)  # A store that lingered in the call would take 30 s.

    pair.run(body)


def test_a_forked_worker_that_returns_has_left_and_is_not_dead(tmp_path):
    def worker(rank):
        dist.init_process_group("rankwise", (tmp_path / "store").as_uri(), rank=rank, world_size=3)
        if rank > 0:
            time.sleep(0.5 * (rank - 1))  # Rank 1 has ended by the time that rank 2 sends.
            dist.send(torch.tensor([rank]), 0)
        for sender in (1, 2) * (rank == 0):
            dist.recv(x := torch.tensor([0]), sender)
            assert x.item() == sender

    def body(_):
        multiprocessing.current_process().daemon = False
        torch.multiprocessing.start_processes(worker, nprocs=3, start_method="fork")

    TorchJob(1, tmp_path).spawn(body)


def test_a_group_can_be_made_after_the_world_was_shut_down(pair):
    def body(rank, _):
        dist.group.WORLD.shutdown()
        assert total(rank, dist.new_group()) == 1

    pair.run(body)


def test_many_groups_fit_in_the_usual_limit_on_descriptors(pair):
    def body(rank, _):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        groups = [dist.new_group() for _ in range(120)]
        assert all(total(rank, group) == 1 for group in groups)
        dist.barrier()
        if rank == 0:
            spare = [os.dup(0) for _ in range(1020 - len(os.listdir("/proc/self/fd")))]
        with raises(rw.Error, "rank 0" if rank else "ulimit -n"):
            dist.new_group(timeout=timedelta(seconds=3 if rank else PATIENCE))
        assert rank == 1 or not any(map(os.close, spare))

    pair.run(body)


def test_making_and_destroying_groups_leaks_nothing(pair):
    def body(rank, _):
        counts = []
        for _ in range(30):
            group = dist.new_group()
            assert total(rank, group) == 1
            dist.destroy_process_group(group)
            dist.barrier()
            counts.append(len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task")))
        assert min(counts[-10:]) <= max(counts[:3])

    pair.run(body)


@pytest.mark.parametrize("launcher", ["none", "rankwise run", "torchrun"])
def test_two_jobs_join_a_second_world(tmp_path, launcher):
    """As a trainer and an inference engine do, to pass weights."""

    def body(process):
        job, rank = divmod(process, 2)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        if launcher == "rankwise run":
            os.environ.update(
                dict.fromkeys(["RANKWISE_TOKEN", "RANKWISE_JOB_TOKEN"], f"{job}" * 64)
            )
        if launcher == "torchrun":
            os.environ["TORCHELASTIC_RUN_ID"] = f"run {job}"
        dist.init_process_group("rankwise", (tmp_path / str(job)).as_uri(), rank=rank, world_size=2)
        if process > 0:
            store, limit = dist.FileStore(str(tmp_path / "link"), -1), timedelta(seconds=PATIENCE)
            link, _ = c10d._new_process_group_helper(
                3, process - 1, [], "rankwise", store, group_name="weights", timeout=limit
            )
            c10d._world.pg_group_ranks[link] = {each: each for each in range(3)}
            dist.broadcast(weights := torch.full([4], process), 0, link)
            assert weights.tolist() == [1] * 4
        assert total(process) == [1, 5][job]
        dist.destroy_process_group()

    TorchJob(4, tmp_path).spawn(body)


@pytest.mark.parametrize("victim", [1, 2], ids=["the group's first rank", "another"])
def test_a_death_while_a_group_meets_is_named_at_once(tmp_path, victim):
    def body(rank, _):
        if rank == victim:
            TorchStore.get = TorchStore.compare_set = lambda *_: die()
        if rank == 0:
            dist.new_group([1, 2])
            return eventually(lambda: handle_of(rw.torch.group()).failed())
        with raises(rw.PeerLostError, ranks=[victim]):
            dist.new_group([1, 2])

    TorchJob(3, tmp_path).run(body, killed=[victim])
