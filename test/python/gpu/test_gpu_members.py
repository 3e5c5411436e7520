"""Groups that are made from others, and the newer calls, on GPU arrays."""

import ctypes

import numpy as np
import pytest

import rankwise as rw
from gpus import GpuJob, inject, only_doubles, up
from jobs import die, eventually, raises

WAYS = ("ncclCommInitRankConfig", "ncclCommSplit", "ncclCommShrink", "ncclCommGrow")


def communicators_made():
    """How many this process has made in each of the WAYS. Real GPUs do not tell."""
    if GpuJob.real_gpus:
        return np.zeros(len(WAYS), int)
    return np.array([ctypes.CDLL("libcuda.so.1").double_count(way.encode()) for way in WAYS])


def made_by(action, *expected):
    before = communicators_made()
    result = action()
    assert GpuJob.real_gpus or tuple(communicators_made() - before) == expected
    return result


def check_ranks(group):
    assert (
        group.all_gather(up(np.array(group.global_ranks[group.rank]))).get().tolist()
        == group.global_ranks
    )
    group.barrier()


def test_subgroups_are_split_from_the_world_and_fail_alone():
    def body(world):
        half = made_by(lambda: world.split(world.rank % 2, -world.rank), 0, 1, 0, 0)
        check_ranks(half)
        listed = made_by(lambda: world.new_group([3, 0, 1]), 0, 1, 0, 0)
        if listed is not None:
            check_ranks(listed)
        check_ranks(made_by(lambda: half.split(0), 1, 0, 0, 0))
        world.barrier()
        if world.rank % 2:
            half.abort("enough")
            half.close()
        else:
            check_ranks(half)
        check_ranks(world)

    GpuJob(4).run(body, device="cuda")


def test_the_survivors_shrink_the_communicator_that_they_have():
    def body(group):
        for victim in (1, 3):
            check_ranks(group)
            if group.global_ranks[group.rank] == victim:
                group.recv_object(0)
                die()
            if group.rank == 0:
                group.send_object(None, group.global_ranks.index(victim))
            eventually(group._handle.failed)
            group = made_by(rw.shrink, 0, 1, 1, 0)
        check_ranks(group)
        check_ranks(made_by(rw.shrink, 0, 1, 0, 0))
        rw.destroy_process_group()

    GpuJob(4).run(body, killed=[1, 3], device="cuda")


@pytest.mark.parametrize(
    ("version", "ways"), [(0, (0, 1, 0, 1)), pytest.param(22_809, (1, 1, 0, 0), marks=only_doubles)]
)
def test_a_job_grows_by_nccls_own_call_if_all_ranks_have_it(version, ways):
    def body(process):
        if version and process == 1:
            inject("version", version)
        if process == 2:
            group = made_by(lambda: rw.init_process_group(device="cuda"), *ways)
        else:
            old = rw.init_process_group(device="cuda")
            made_by(lambda: eventually(lambda: rw.grow().size == 3), *ways)
            check_ranks(old)
            group = rw.grow()
        if process == 2:
            group.grow()
        check_ranks(group)
        check_ranks(made_by(lambda: group.split(0), 0, 1, 0, 0))
        rw.destroy_process_group()

    GpuJob(2, newcomers=1).spawn(body)


@only_doubles
def test_a_split_that_nccl_fails_ends_on_every_rank():
    def body(world):
        if world.rank == 1:
            inject("init", 3)
        with raises(rw.Error, "could not split", ranks=[1]):
            world.split(0)
        check_ranks(made_by(rw.shrink, 1, 1, 0, 0))
        rw.destroy_process_group()

    GpuJob(3).run(body, device="cuda")


@only_doubles
def test_a_split_that_stalls_in_nccl_ends_at_the_timeout():
    def body(world):
        world.barrier()
        if world.rank == 1:
            inject("stalled split", 1)
            world.timeout = 1
        with raises(rw.Error, "NCCL to derive a communicator"):
            world.split(0)

    GpuJob(2).run(body, device="cuda")


def test_trees(gpu_job):
    def body(group):
        tied, own = up(np.ones(3, np.float32)), up(np.full((2, 2), group.rank, np.int32))
        items = [("in", tied), ("out", tied), ("own", [own]), ("loss", 1.0)]
        total = group.all_reduce(dict(items[:: -1 if group.rank else 1]))
        assert total["loss"] == group.size and total["in"] is tied and total["own"][0] is own
        assert (tied.get() == group.size).all() and (own.get() == sum(range(group.size))).all()
        assert (
            group.broadcast([up(np.array([group.rank]))], group.size - 1)[0].get() == group.size - 1
        )
        with raises(ValueError, "at x[0]", "make it blocking"):
            group.all_reduce([tied], async_op=True)
        if group.size > 1:
            with raises(rw.MismatchError, "at x['w']", "float32[3] on the GPU"):
                group.all_reduce({"w": tied if group.rank else tied.get()})

    gpu_job.run(body)


def test_sendrecv(gpu_job):
    def body(group):
        after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
        x, out = up(np.full(50_000, group.rank)), up(np.zeros((50_000, 2), int))
        assert group.sendrecv(x, after, out[:, 1], before) == before
        assert group.sendrecv(x, after, x, before) == before
        assert (x.get() == before).all() and (out.get() == [0, before]).all()

    gpu_job.run(body)


def test_what_is_for_host_memory_only_says_so():
    def body(group):
        x = up(np.ones(2))
        for call in (group.scan, group.gather_v, lambda x: group.scatter_v([x, x], group.rank)):
            with raises(ValueError, "host memory only"):
                call(x)
        with raises(rw.MismatchError, "of shape (2, 3)", "of shape (3, 2)"):
            group.all_reduce(up(np.ones((2 + group.rank, 3 - group.rank))))
            group.barrier()

    GpuJob(2).run(body)


def test_the_elastic_state_reaches_a_newcomers_gpu():
    @rw.elastic.run
    def train(state):
        while state.sums < 3:
            state.weights[...] = rw.all_reduce(state.weights.copy(), "max")
            state.sums += rw.get_world_size() == 3
            state.commit()
        return state.weights.get().tolist()

    def body(process):
        rw.init_process_group(device="cuda")
        weights = train(rw.elastic.State(weights=up(np.full(2, [5.0, 5.0, 9.0][process])), sums=0))
        rw.destroy_process_group()
        return weights

    assert GpuJob(2, newcomers=1).spawn(body) == [[5, 5]] * 3
