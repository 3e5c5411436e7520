"""torch.distributed's calls, against what one process computes."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import rankwise as rw
from jobs import raises
from torch_jobs import TorchJob, same, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*experimental")

OPERATORS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def blocking(function, *arguments, **named):
    assert function(*arguments, **named) is None


def by_work(function, *arguments, **named):
    work = function(*arguments, **named, async_op=True)
    work.wait()
    assert isinstance(work, torch.Future) or work.is_completed()


def by_future(function, *arguments, **named):
    work = function(*arguments, **named, async_op=True)
    (work if isinstance(work, torch.Future) else work.get_future()).wait()


def plain(x):
    return x.clone()


def strided(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def channels_last(x):
    return x.clone(memory_format=torch.channels_last)


def check_collectives(call, arranged, rank, size):
    xs = [values(r, size, 3, 2, 2) for r in range(size)]
    x, total, root = xs[rank], sum(xs), size - 1

    def blank(like):
        return arranged(torch.zeros_like(like))

    def blanks(like):
        return [blank(like) for _ in range(size)]

    rows = [arranged(row) for row in x.split(1)]
    call(dist.broadcast, y := arranged(x), root)
    same(y, xs[root])
    call(dist.all_reduce, y := arranged(x))
    same(y, total)
    call(dist.all_reduce_coalesced, ys := [arranged(x), arranged(2 * x)])
    same(ys, [total, 2 * total])
    call(dist.reduce, y := arranged(x), root)
    same(y, total if rank == root else x)
    call(dist.all_gather, ys := blanks(x), arranged(x))
    same(ys, xs)
    call(dist.all_gather_into_tensor, y := blank(torch.cat(xs)), arranged(x))
    same(y, torch.cat(xs))
    call(dist.all_gather_coalesced, ys := [[blank(x), blank(x[:1])] for _ in xs], [x, rows[0]])
    same(ys, [[each, each[:1]] for each in xs])
    call(dist.gather, arranged(x), ys := blanks(x) if rank == root else None, root)
    same(ys, xs if rank == root else None)
    call(dist.scatter, y := blank(x[:1]), rows if rank == root else None, root)
    same(y[0], xs[root][rank])
    call(dist.reduce_scatter, y := blank(x[:1]), rows)
    same(y[0], total[rank])
    call(dist.reduce_scatter_tensor, y := blank(x[:1]), arranged(x))
    same(y[0], total[rank])
    call(dist.all_to_all, ys := blanks(x[:1]), rows)
    same(torch.cat(ys), dealt := torch.stack([each[rank] for each in xs]))
    call(dist.all_to_all_single, y := blank(x), arranged(x))
    same(y, dealt)
    call(dist.barrier)


def test_every_collective_in_every_way(job):
    def body(rank, size):
        # Ranks need not agree on how they wait or how their memory is arranged.
        for turn, call in itertools.product(range(3), (blocking, by_work, by_future)):
            check_collectives(call, (plain, strided, channels_last)[(turn + rank) % 3], rank, size)

    job.run(body)


def test_uneven_parts(job):
    def body(rank, size):
        xs = [values(r, r, 2) for r in range(size)]
        dist.all_gather(ys := [torch.zeros_like(x) for x in xs], xs[rank])
        same(ys, xs)
        dist.reduce_scatter(y := torch.zeros_like(xs[rank]), xs)
        same(y, size * xs[rank])

        def part(sender, receiver):
            return values(sender * size + receiver, (sender + 2 * receiver) % 3, 2)

        sent, expected = [part(rank, r) for r in range(size)], [part(r, rank) for r in range(size)]
        dist.all_to_all(ys := [torch.zeros_like(x) for x in expected], sent)
        same(ys, expected)
        y = torch.zeros_like(torch.cat(expected))
        dist.all_to_all_single(y, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
        same(y, torch.cat(expected))

    job.run(body)


def test_operators(job):
    def body(rank, size):
        def reduced(op, dtype):
            xs = [values(r, size, 5, dtype=dtype) for r in range(size)]
            dist.reduce_scatter_tensor(part := xs[rank][0].clone(), xs[rank].flatten(), op)
            dist.all_reduce(whole := xs[rank].clone(), op)
            same(part, whole[rank])
            return whole, xs

        for op, function in OPERATORS.items():
            got, xs = reduced(op, torch.int16)
            same(got, functools.reduce(function, xs))
        got, xs = reduced(ReduceOp.AVG, torch.bfloat16)
        same(got, sum(xs) / size)
        got, xs = reduced(ReduceOp.AVG, torch.int8)
        same(got, sum(xs) // size)
        got, xs = reduced(dist._make_nccl_premul_sum(0.5), torch.float64)
        same(got, sum(xs) / 2)
        got, xs = reduced(ReduceOp.SUM, torch.float8_e4m3fn)
        same(got.float(), sum(x.float() for x in xs))
        got, xs = reduced(ReduceOp.SUM, torch.complex64)
        same(got, sum(xs))
        dist.all_reduce(big := torch.tensor([100, -100], dtype=torch.int8), ReduceOp.AVG)
        assert big.tolist() == [100, -100]

    job.run(body)


def test_every_dtype_travels(pair):
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

    def body(rank, _):
        for dtype in sorted((each for each in dtypes if ".q" not in str(each)), key=str):
            raws = [values(r, 32, dtype=torch.uint8) % 2 for r in range(2)]
            x, y = raws[rank].view(dtype), torch.zeros(64, dtype=torch.uint8)
            dist.all_gather_into_tensor(y.view(dtype), x)
            same(y, torch.cat(raws))
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
            same(raws[rank], raws[0])

    pair.run(body)


def test_unusual_tensors(pair):
    def body(rank, _):
        dist.all_reduce(scalar := torch.tensor(2.0))
        dist.all_reduce(torch.empty(0, 3))
        dist.broadcast(weight := torch.nn.Parameter(values(rank, 3)), 0)
        dist.gather(weight, gathered := [weight, weight] if rank == 0 else None)
        same([scalar, (gathered or [weight])[0].data], [torch.tensor(4.0), values(0, 3)])
        with torch.inference_mode():
            by_work(dist.all_reduce, x := torch.ones(2, dtype=torch.int32), ReduceOp.AVG)
        dist.all_gather_into_tensor(y := torch.zeros(4), torch.ones(1).expand(2)._neg_view())
        same([x, y], [torch.ones(2).int(), -torch.ones(4)])
        dist.all_reduce(lazy := functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD))
        assert lazy.tolist() == [4, 4]
        dense = [values(r, 4, 2) * (torch.arange(4) >= 4 * r)[:, None] for r in range(2)]
        for sparse_dims in (1, 2):
            dist.all_reduce(sparse := dense[rank].to_sparse(sparse_dims))
            same(sparse.to_dense(), sum(dense))
        with torch.inference_mode():
            by_work(dist.all_reduce, sparse := dense[rank].to_sparse())
            same(sparse.to_dense(), sum(dense))
        with torch.autocast("cpu"):
            dist.reduce_scatter(half := torch.zeros(1).half(), [torch.ones(1).half()] * 2)
            dist.all_reduce(sparse := dense[rank].half().to_sparse())
        same([half, sparse.to_dense()], [torch.full([1], 2).half(), sum(dense).half()])

    pair.run(body)


def test_coalescing_manager(job):
    def body(rank, size):
        xs = [values(r, size) for r in range(size)]
        for device in (None, torch.device("cpu")):
            sums, wholes, parts = ([torch.ones(n), torch.ones(n)] for n in (3, size * size, 1))
            with dist._coalescing_manager(device=device):
                for x in sums:
                    dist.all_reduce(x)
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for whole in wholes:
                    dist.all_gather_into_tensor(whole, xs[rank])
            manager.wait()
            with dist._coalescing_manager(device=device):
                for part in parts:
                    dist.reduce_scatter_tensor(part, xs[rank])
            same(sums, [torch.ones(3) * size] * 2)
            same(wholes + parts, [torch.cat(xs)] * 2 + [sum(xs)[rank, None]] * 2)
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(xs[rank], (rank + 1) % size)
            dist.irecv(y := torch.zeros(size), (rank - 1) % size)
        same(y, xs[rank - 1])
        if size == 1:  # torch refuses a blocking receive from oneself.
            return
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(-xs[rank], (rank + 1) % size)
            assert dist.recv(y) == (rank - 1) % size
            same(y, -xs[rank - 1])

    job.run(body)


def test_objects(job):
    def body(rank, size):
        dist.all_gather_object(everyone := [None] * size, {"rank": rank})
        assert everyone == [{"rank": r} for r in range(size)]
        dist.broadcast_object_list(words := ["é" * rank, rank], size - 1)
        assert words == ["é" * (size - 1), size - 1]
        dist.gather_object(rank, ranks := [None] * size if rank == 0 else None)
        assert ranks in (None, list(range(size)))
        dist.scatter_object_list(mine := [None], [str(r) for r in range(size)])
        assert mine == [str(rank)]
        if size > 1 and rank < 2:
            dist.send_object_list(["hi"], 1) if rank == 0 else dist.recv_object_list(mine, 0)
            assert mine == [["0"], ["hi"]][rank]

    job.run(body)


def test_messages(tmp_path):
    def body(rank, size):
        if rank == 0:
            senders = {dist.recv(x := torch.zeros(1), tag=5): x.item() for _ in (1, 2)}
            assert senders == {1: 1, 2: 2}
            works = [dist.isend(torch.full([50_000], tag), 1, tag=tag) for tag in (1, 2)]
            assert all(work.wait() for work in works)
        else:
            dist.send(torch.tensor([float(rank)]), 0, tag=5)
        for tag in (2, 1) * (rank == 1):
            [x] = dist.irecv(strided(torch.full([50_000], 0)), 0, tag=tag).get_future().wait()
            same(x, torch.full([50_000], tag))
        x, y = values(rank, 100_000), torch.zeros(100_000)
        ring = [
            dist.P2POp(dist.isend, x, (rank + 1) % size),
            dist.P2POp(dist.irecv, y, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(y, values((rank - 1) % size, 100_000))

    TorchJob(3, tmp_path).run(body)


def test_the_short_forms_of_a_groups_methods(pair):
    def body(rank, _):
        world = dist.group.WORLD
        world.allreduce(x := torch.ones(2)).wait()
        world.allreduce([x], ReduceOp.MAX).wait()
        world.broadcast(y := torch.tensor([rank]), 1).wait()
        world.allgather(ys := [y * 0, y * 0], y + rank).wait()
        world.barrier().wait()
        before, options = world._get_sequence_number_for_group(), dist.AllreduceOptions()
        options.asyncOp = False
        same(world.allreduce([torch.ones(1)], options).get_future().wait(), [torch.tensor([2.0])])
        assert world._get_sequence_number_for_group() == before + 1
        assert (x.tolist(), torch.cat(ys).tolist()) == ([2, 2], [1, 2])
        assert dist.get_backend() == "rankwise"

    pair.run(body)


def test_bad_arguments_leave_the_group_usable(pair):
    def body(*_):
        x = torch.ones(4)
        for call, kind, cause in [
            (lambda: dist.all_reduce(x, ReduceOp.BAND, async_op=True), TypeError, "band"),
            (lambda: dist.all_reduce(x[:1].expand(4)), ValueError, "overlap"),
            (lambda: dist.all_reduce(x.cfloat().conj().imag), ValueError, "resolve_neg"),
            (lambda: dist.broadcast(x._neg_view(), 0, async_op=True), ValueError, "resolve_neg"),
            (lambda: dist.all_gather([x], x), ValueError, "1 tensors, and the group 2"),
            (lambda: dist.all_gather_into_tensor(x, x), ValueError, "8"),
            (lambda: dist.all_to_all_single(x, x, [1, 2], [2, 2]), ValueError, "do not divide 4"),
            (lambda: dist.all_to_all_single(x, x.int()), ValueError, "int32"),
            (lambda: dist.broadcast(x.to_sparse(), 0), (TypeError, NotImplementedError), ""),
        ]:
            with raises(kind, cause):
                call()
        dist.all_reduce(x)
        assert x.tolist() == [2] * 4

    pair.run(body)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: dist.all_reduce(x), ["float32[1]", "float32[2]"]),
        (
            lambda x: dist.all_gather([x.clone(), x.clone()], x),
            ["bytes", "whose output for it has"],
        ),
    ],
)
def test_ranks_that_disagree_get_a_mismatch(pair, call, words):
    def body(rank, _):
        with raises(rw.MismatchError, *words):
            call(torch.ones(1 + rank))

    pair.run(body)


def test_the_profiler_sees_calls_with_their_shapes(pair):
    def body(rank, _):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(9))
            dist.all_gather(
                [torch.ones(2, 3), torch.ones(2, 3)], torch.ones(2, 3), async_op=True
            ).wait()
            dist.recv(torch.ones(4), 0) if rank else dist.send(torch.ones(4), 1)
        events = [event for event in profile.events() if event.name.startswith("rankwise:")]
        assert [(event.name, event.input_shapes, event.is_async) for event in events] == [
            ("rankwise:all_reduce", [[9]], True),
            ("rankwise:all_gather", [[2, 3]], True),
            ("rankwise:recv" if rank else "rankwise:send", [[4]], True),
        ]

    pair.run(body)
