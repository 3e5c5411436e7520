"""The conformance suite on GPU buffers."""

import itertools

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, check_movers, check_reducers, started
from gpus import GpuJob, cupy, device_of, up
from jobs import raises
from reference import DTYPES, assert_same, inputs, operators_of, reduced


def on_gpu(make):
    """Makes a call on GPU copies of its arrays, and gives what it would on the originals."""

    def made(call, x, *arguments, **options):
        if call.__name__ == "scatter":  # Every rank needs an array.
            x = call.__self__.broadcast_object(x, *arguments)
        hosts = [x, *options.values()]
        copies = [up(each) for each in hosts]
        result = make(call, copies[0], *arguments, **dict(zip(options, copies[1:], strict=True)))
        for host, copy in zip(hosts, copies, strict=True):
            host[...] = copy.get()
        same = [host for host, copy in zip(hosts, copies, strict=True) if copy is result]
        return None if result is None else same[0] if same else result.get()

    return made


def nccl_has(dtype, op):
    if dtype.kind == "b":
        return op != "bxor"
    return not (
        op.startswith("b") or dtype.name.endswith("int16") or (dtype.kind, op) == ("c", "prod")
    )


@pytest.mark.parametrize("make", [blocking, started])
def test_every_dtype_and_operator(gpu_job, make):
    def body(group):
        roots = itertools.cycle(range(group.size))
        for dtype in DTYPES:
            check_movers(group, (7, 3), dtype, next(roots), on_gpu(make))
            for op in operators_of(dtype):
                if gpu_job.backend == "tcp" or nccl_has(dtype, op):
                    # NCCL divides before it adds, and rounds at each step.
                    inexact = (op == "avg" and group.size.bit_count() > 1) or (
                        op == "prod" and dtype.itemsize == 2 and group.size > 5
                    )
                    if not (inexact and gpu_job.real_gpus):
                        check_reducers(group, (7, 3), dtype, op, next(roots), on_gpu(make))
                    continue
                with raises(TypeError, f"NCCL has no {op} of {dtype.name}"):
                    make(group.all_reduce, up(np.zeros(2, dtype)), op)

    gpu_job.run(body)


def test_empty_0d_and_long_arrays(gpu_job):
    def body(group):
        for shape in [(), (0,), (3, 0, 2), (300_001,)]:
            check_movers(group, shape, np.float32, group.size - 1, on_gpu(blocking))
            check_reducers(group, shape, np.float32, "sum", group.size - 1, on_gpu(blocking))

    gpu_job.run(body)


@pytest.mark.parametrize("make", [blocking, started])
def test_uneven_calls(gpu_job, make):
    def body(group):
        ranks = range(group.size)
        for row in [(), (2, 3), (0,)]:

            def part(sender, receiver, row=row):
                rows = (5 * sender + 7 * receiver) % 4 * 11
                return inputs(1, (rows, *row), seed=9 * sender + receiver)[0]

            gathered = make(group.all_gather_v, up(part(group.rank, 0)))
            received = make(group.all_to_all_v, [up(part(group.rank, each)) for each in ranks])
            for sender, first, second in zip(ranks, gathered, received, strict=True):
                assert_same(first.get(), part(sender, 0))
                assert_same(second.get(), part(sender, group.rank))

    gpu_job.run(body)


def test_overlapping_and_strided_arrays(gpu_job):
    def body(group):
        rank, size = group.rank, group.size
        xs = inputs(size, (size, 4))
        x = up(xs[rank])
        assert_same(group.all_to_all(x, out=x).get(), np.stack([each[rank] for each in xs]))
        memory = up(np.append(xs[rank], np.float32(9)))
        assert_same(group.all_reduce(memory[:-1], out=memory[1:]).get(), reduced(xs).ravel())
        x = up(xs[0])
        assert_same(group.all_gather(x[rank], out=x).get(), xs[0])

        x, expected = up(xs[rank]), xs[rank].copy()
        expected[:, 1:3] = reduced(xs)[:, 1:3]
        group.all_reduce(x[:, 1:3])
        assert_same(x.get(), expected)
        x = up(xs[rank])
        assert_same(started(group.all_gather, x.T).get(), np.stack([each.T for each in xs]))
        with raises(ValueError, "async", "strided"):
            started(group.all_reduce, x[:, ::2])

    gpu_job.run(body)


def test_messages(gpu_job):
    def body(group):
        rank, size = group.rank, group.size
        for length in [0, 5, 200_000]:
            xs = inputs(size, (size, length))
            x, got = up(xs[rank]), cupy().empty((size, length), np.float32)
            ops = [("recv", got[peer], peer, 3) for peer in range(size)]
            ops += [("send", x[peer], peer, 3) for peer in range(size)]
            assert [work.wait() for work in group.batch_p2p(ops)] == [*range(size)] + [None] * size
            assert_same(got.get(), np.stack([each[rank] for each in xs]))

            if rank > 0:
                assert group.recv(x, rank - 1, tag=length) == rank - 1
            if rank + 1 < size:
                assert group.isend(x, rank + 1, tag=length).wait() is None
            assert_same(x.get(), xs[0])

    gpu_job.run(body)


def test_one_group_serves_both_kinds_of_buffer_and_splits(gpu_job):
    def body(world):
        half = world.split(world.rank % 2, key=-world.rank)
        for group in (world, half, world):
            total = group.all_reduce(up(np.full(3, world.rank)), async_op=True)
            assert group.all_reduce(world.rank) == sum(group.global_ranks)
            assert total.wait().get().tolist() == [sum(group.global_ranks)] * 3
            assert group.all_gather_object(world.rank) == group.global_ranks
        on_nccl = gpu_job.backend == "auto"
        assert half.device == (f"cuda:{device_of(world.rank)}" if on_nccl else "cpu")

    gpu_job.run(body)


@pytest.mark.parametrize("backend", ["auto", "shm+tcp"])
def test_across_hosts(backend):
    """Many calls pile up before the slower comparison, with CPU calls among them."""

    def body(group):
        x = up(np.ones(4))
        for turn in range(300):
            group.all_reduce(x, "max")
            if turn % 100 == 99 - 30 * (turn > 100):
                assert group.all_reduce(1) == 2
        assert (group.backend, group.all_reduce(x).get()[0]) == ("shm+tcp", 2)

    job = GpuJob(2, backend)
    job.host = str
    job.run(body)


def test_what_nccl_lacks_is_refused_and_the_group_goes_on():
    def body(group):
        x = up(np.ones(2))
        with raises(ValueError, "cannot receive from any rank"):
            group.recv(x)
        with raises(ValueError, "to itself", "batch_p2p"):
            group.send(x, group.rank)
        with raises(ValueError, "on cuda:", "in host memory"):
            group.all_reduce(x, out=np.ones(2))
        assert rw.all_reduce(x).get().tolist() == [2, 2]

    GpuJob(2).run(body)


def test_through_the_host_any_source_and_tags_work():
    def body(group):
        other = 1 - group.rank
        sends = [group.isend(up(np.full(5000, tag)), other, tag) for tag in (1, 2)]
        x = up(np.zeros(5000, int))
        for tag in (2, 1):
            assert (group.recv(x, tag=tag), x.get()[-1]) == (other, tag)
        assert [work.wait() for work in sends] == [None, None]

    GpuJob(2, "tcp").run(body)
