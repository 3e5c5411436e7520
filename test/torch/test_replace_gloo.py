"""RANKWISE_REPLACE_GLOO, and the ways in which inference engines use their groups on the CPU."""

import pickle
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import rankwise as rw
from command_line import PATIENCE, RANKWISE, environment
from jobs import Spread, context, raises
from torch_jobs import HAS_DISPATCHER, TorchJob, needs_dispatcher, replace_gloo, total

CPU = torch.device("cpu")

_PROGRAM = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
for group in (None, dist.new_group(), dist.new_group(backend="gloo")):
    dist.all_reduce(x := torch.ones(1), group=group)
mapped = "rankwise" in open("/proc/self/maps").read()
os.write(1, f"{dist.get_backend()} {x.item():g} {mapped}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.parametrize("flags", [[], ["--replace-gloo"]], ids=["without", "with"])
def test_the_launchers_flag_replaces_it_and_says_so_once(hosts, tmp_path, flags):
    (tmp_path / "train.py").write_text(_PROGRAM)
    command = [*hosts[0].prefix(), *RANKWISE, "run", "-n", "2", *flags, tmp_path / "train.py"]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    result = subprocess.run(command, env=environment(), **options)
    lines = [line for line in result.stdout.splitlines() if "[Gloo]" not in line]
    assert lines == [f"gloo 2 {bool(flags)}"] * 2, result.stderr
    assert result.stderr.count('ask for "gloo" use rankwise') == len(flags)


@pytest.mark.parametrize(("typed", "replaces"), [(" Yes\r\n", True), ("0", False), ("2", None)])
def test_the_variable_as_users_type_it(tmp_path, typed, replaces):
    def body(_):
        import _rankwise_torch

        own = dist.ProcessGroupGloo
        if replaces is None:
            with raises(ValueError, 'RANKWISE_REPLACE_GLOO="2"'):
                _rankwise_torch.register()
        else:
            _rankwise_torch.register()
            assert (dist.ProcessGroupGloo is not own) == replaces

    TorchJob(1, tmp_path, RANKWISE_REPLACE_GLOO=typed).spawn(body)


@pytest.mark.parametrize("name", ["gloo", "GLOO", "cpu:gloo"])
def test_the_group_is_ours_and_looks_like_gloos(pair, name):
    def body(rank, _):
        world = dist.group.WORLD
        assert total(rank) == 1 and rw.torch.group().backend == "shm"
        assert dist.get_backend() == name.lower() and "gloo" in dist.get_backend_config()
        assert world.name() == world._get_backend_name() == "gloo"
        assert isinstance(world._get_backend(CPU), c10d.ProcessGroupGloo)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        # With that key, torch's C++ would have read our backend as if it were Gloo's.
        assert "gloo_num_threads" not in model._get_ddp_logging_data()
        c10d._set_pg_timeout(timedelta(seconds=77))
        options = world._get_backend(CPU).options
        assert rw.torch.group().timeout == options._timeout.total_seconds() == 77
        assert options._threads > 0

    pair.run(body, name=name)


@pytest.mark.parametrize("name_all", [False, True])
def test_a_monitored_barrier_names_the_absent_in_gloos_words_and_ours(tmp_path, name_all):
    over = context.Barrier(4)

    def body(rank, _):
        dist.monitored_barrier(timeout=timedelta(seconds=PATIENCE))
        words = "Ranks 2, 3 failed" if name_all else "Rank 2 failed"
        if rank < 2:
            with raises(rw.TimeoutError, "reached" if rank else words, "last call", ranks=[2, 3]):
                limit = timedelta(seconds=PATIENCE if rank else 1)
                dist.monitored_barrier(timeout=limit, wait_all_ranks=name_all)
        over.wait(PATIENCE)

    TorchJob(4, tmp_path).run(body, name="gloo")


def stateless_group(port, rank, size):
    """vLLM builds such a group from torch's classes, so that torch's registry lacks it."""
    limit = timedelta(seconds=PATIENCE)
    store, *_ = next(dist.rendezvous(f"tcp://node-a:{port}", rank, size, timeout=limit))
    store = dist.PrefixStore(str(port), store)
    group = dist.ProcessGroup(store, rank, size)
    backend = c10d.ProcessGroupGloo(store, rank, size, timeout=limit)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    backend._set_sequence_number_for_group()
    group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def test_stateless_groups_overlap_and_come_and_go(network):
    def body(rank):
        replace_gloo()
        for port, members in [(29500, [0, 1, 2]), (29501, [2, 1]), (29502, [0, 2])]:
            if rank not in members:
                continue
            group = stateless_group(port, members.index(rank), len(members))
            group._get_backend(CPU)._set_default_timeout(timedelta(seconds=77))
            assert total(rank, group) == sum(members)
            dist.all_reduce(unfinished := torch.tensor([rank == 2]), dist.ReduceOp.MAX, group)
            assert unfinished.item() and not dist.is_initialized()
            assert not HAS_DISPATCHER or rw.torch.group(group).timeout == 77
            group.barrier().wait()
            group.shutdown()

    Spread(network, "aba").spawn(body)


@needs_dispatcher
def test_gloos_class_serves_as_a_group_by_itself(tmp_path):
    def body(rank):
        replace_gloo()
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=77)
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        backend = dist.ProcessGroupGloo(
            dist.FileStore(str(tmp_path / "store"), -1), rank, 2, options
        )
        backend.allreduce([x := torch.tensor([1 + rank])]).wait()
        backend.broadcast(y := torch.tensor([rank]), 1).wait()
        backend.monitored_barrier(timedelta(seconds=PATIENCE))
        assert (x.item(), y.item(), rw.torch.group(backend).timeout) == (3, 1, 77)
        backend.shutdown()

    TorchJob(2, tmp_path).spawn(body)


def broadcast_pickled(value, source, group):
    """SGLang sends each batch of requests so: first the size, and then the bytes."""
    data = torch.ByteTensor(np.frombuffer(pickle.dumps(value), np.uint8).copy())
    dist.broadcast(size := torch.tensor([len(data)]), source, group)
    data = data if dist.get_rank() == source else torch.empty(size.item(), dtype=torch.uint8)
    dist.broadcast(data, source, group)
    return pickle.loads(bytes(data.numpy()))


def test_a_cpu_group_beside_each_group_of_another_backend(tmp_path):
    """torch's backend that does nothing stands for NCCL."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    def body(rank):
        replace_gloo()
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("fake", store=store, rank=rank, world_size=4)
        mine = []
        for ranks in ([0, 1, 2, 3], [0, 1], [2, 3], [0, 2], [1, 3], [0], [1], [2], [3]):
            dist.new_group(ranks, backend="fake")
            group = dist.new_group(ranks, timeout=timedelta(seconds=PATIENCE), backend="gloo")
            mine += [(ranks, group)] * (rank in ranks)
        for ranks, group in mine:
            assert rw.torch.group(group).global_ranks == ranks and dist.get_backend(group) == "gloo"
            dist.monitored_barrier(group, timedelta(seconds=PATIENCE), wait_all_ranks=True)
            assert broadcast_pickled({"from": rank}, ranks[-1], group) == {"from": ranks[-1]}
            dist.broadcast_object_list(listed := [rank], ranks[0], group)
            dist.all_gather_object(everyone := [None] * len(ranks), rank, group)
            assert listed == ranks[:1] and everyone == ranks
        ranks, pipeline = mine[2]
        if rank == ranks[0]:
            dist.send_object_list(["metadata"], ranks[1], pipeline)
        else:
            dist.recv_object_list(received := [None], ranks[0], pipeline)
            assert received == ["metadata"]
        for _, group in mine:
            dist.destroy_process_group(group)
        dist.destroy_process_group()

    TorchJob(4, tmp_path).spawn(body)


@needs_dispatcher
def test_cpu_groups_are_split_from_a_world_of_two_backends(tmp_path):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    def body(rank, _):
        halves = [[0, 1], [2, 3]]
        limit, both = timedelta(seconds=77), "cpu:gloo,cuda:fake"
        group = dist.split_group(None, halves, limit, group_desc="tp:cpu", backend=both)
        native = rw.torch.group(group)
        assert total(rank, group) == sum(halves[rank // 2]) and native.timeout == 77
        assert native.global_ranks == halves[rank // 2]

    TorchJob(4, tmp_path).run(body, name="cpu:gloo,cuda:fake")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning"])
def test_training_libraries_give_the_losses_that_they_give_on_gloo(hosts, tmp_path, library):
    program = __file__.replace("test_replace_gloo", "library_programs")

    def losses(*flags):
        command = [*hosts[0].prefix(), *RANKWISE, "run", "-n", "2", *flags, sys.executable, program]
        options = {"capture_output": True, "text": True, "timeout": 2 * PATIENCE}
        result = subprocess.run([*command, library, tmp_path], env=environment(), **options)
        assert result.returncode == 0, result.stdout + result.stderr
        assert ("use rankwise" in result.stderr) == bool(flags)
        return [float(line[5:]) for line in result.stdout.splitlines() if line.startswith("loss ")]

    on_gloo = losses()
    assert len(on_gloo) >= 8 and on_gloo[-1] < on_gloo[0]
    assert losses("--replace-gloo") == on_gloo
