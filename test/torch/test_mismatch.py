"""Ranks that differ in what torch's calls mean, or of which only one refuses a call."""

import concurrent.futures
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import ones, zeros
from torch.distributed import ReduceOp

import rankwise as rw
from command_line import PATIENCE
from jobs import context, raises
from torch_jobs import HAS_DISPATCHER, TorchJob, same, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def sparse(*shape):
    return ones(shape).to_sparse()


def table(odd):
    return ones((3, 2) if odd else (2, 3))


def tables(odd):
    return [table(odd) for _ in range(3)]


def average_if(odd):
    return ReduceOp.AVG if odd else ReduceOp.SUM


def complex_if(odd):
    return ones(1, dtype=torch.complex64) if odd else ones(2)


def on_rank_0(value):
    return value if dist.get_rank() == 0 else None


def gather_uneven_tables(odd):
    parts = [ones(rows, 6).view(-1, 2 if odd else 3) for rows in (1, 2, 3)]
    dist.all_gather(parts, parts[dist.get_rank()].clone())


DIFFERENCES = {
    "integer average": (lambda odd: dist.all_reduce(ones(1).long(), average_if(odd)), "averaged"),
    "async average": (
        lambda odd: dist.reduce(ones(1).long(), 0, average_if(odd), async_op=True).wait(),
        "averaged",
    ),
    "premultiplied": (
        lambda odd: dist.reduce_scatter_tensor(
            ones(1), ones(3), dist._make_nccl_premul_sum(0.5) if odd else ReduceOp.SUM
        ),
        "premultiplied",
    ),
    "widened": (
        lambda odd: dist.all_reduce(ones(1).to(torch.float8_e5m2 if odd else torch.float32)),
        "widened",
    ),
    "both widened": (
        lambda odd: dist.all_reduce(ones(1).to(torch.int8 if odd else torch.int32), ReduceOp.AVG),
        "torch.int8",
    ),
    "complex sum": (lambda odd: dist.all_reduce(complex_if(odd)), "complex"),
    "complex broadcast": (lambda odd: dist.broadcast(complex_if(odd), 0), "complex"),
    "complex list": (
        lambda odd: dist.all_gather([complex_if(odd) for _ in range(3)], complex_if(odd)),
        "complex",
    ),
    "sparse shape": (lambda odd: dist.all_reduce(sparse(3 + odd)), "(4,)"),
    "sparse table": (lambda odd: dist.all_reduce(table(odd).to_sparse()), "(3, 2)"),
    "sparse average": (lambda odd: dist.all_reduce(sparse(3), average_if(odd)), "AVG"),
    "sparse layout": (lambda odd: dist.all_reduce(ones(2, 2).to_sparse(1 + odd)), "2 sparse"),
    "all_reduce": (lambda odd: dist.all_reduce(table(odd)), "(3, 2)"),
    "average": (lambda odd: dist.all_reduce(table(odd).int(), ReduceOp.AVG), "(3, 2)"),
    "coalesced": (lambda odd: dist.all_reduce_coalesced([ones(1), table(odd)]), "(3, 2)"),
    "broadcast": (lambda odd: dist.broadcast(table(odd), 0), "(3, 2)"),
    "all_gather": (lambda odd: dist.all_gather(tables(odd), table(odd)), "shape"),
    "uneven all_gather": (gather_uneven_tables, "shape"),
    "into a tensor": (lambda odd: dist.all_gather_into_tensor(ones(18), table(odd)), "(3, 2)"),
    "gather": (lambda odd: dist.gather(table(odd), on_rank_0(tables(odd))), "(3, 2)"),
    "scatter": (lambda odd: dist.scatter(table(odd), on_rank_0(tables(odd))), "(3, 2)"),
    "reduce_scatter": (lambda odd: dist.reduce_scatter(table(odd), tables(odd)), "3, 2)"),
    "all_to_all": (lambda odd: dist.all_to_all(tables(odd), tables(odd)), "shape"),
    "all_to_all_single": (
        lambda odd: dist.all_to_all_single(torch.cat(tables(odd)), torch.cat(tables(odd))),
        "shape",
    ),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_rank_that_means_something_else_is_named(tmp_path, name):
    call, word = DIFFERENCES[name]

    def body(rank, _):
        call(False)
        call(True)
        with raises(rw.MismatchError, word, ranks=[2]):
            call(rank == 2)

    TorchJob(3, tmp_path).run(body)


def test_a_message_must_have_the_shape_of_its_receive(pair):
    def body(rank, _):
        with raises(rw.MismatchError, "(3, 2)", "(2, 3)"):
            dist.recv(table(True), 0) if rank else dist.send(table(False), 1)
            dist.barrier()

    pair.run(body)


def test_flat_tensors_and_declared_shapes_meet_any_other(pair):
    def body(rank, _):
        def like(x):
            return zeros(x.numel()) if rank else torch.zeros_like(x)

        def check(got, expected):
            same([x.flatten() for x in got], [x.flatten() for x in expected])

        for shapes in ([(2, 3), (2, 3)], [(2, 3), (3, 2)], [(2, 3, 4), (2, 5, 4)]):
            xs = [values(r, *shape) for r, shape in enumerate(shapes)]
            dist.all_gather(ys := list(map(like, xs)), xs[rank])
            check(ys, xs)
            dist.all_to_all(ys := list(map(torch.zeros_like, xs)), [xs[rank]] * 2)
            check(ys, xs)
            dist.reduce_scatter(y := like(xs[rank]), xs)
            check([y], [2 * xs[rank]])
        xs = [values(r, 2, 3) for r in range(2)]
        dist.gather(xs[rank].flatten(), ys := on_rank_0([zeros(2, 3), zeros(2, 3)]))
        check(ys or xs, xs)
        dist.scatter(y := like(xs[0]), on_rank_0(xs))
        check([y], [xs[rank]])
        dist.all_to_all_single(y := like(xs[0]), xs[rank])
        check([y], [torch.stack([x[rank] for x in xs])])
        dist.all_reduce(y := ones(1), dist._make_nccl_premul_sum(0.5 + rank))
        assert y.item() == 2

    pair.run(body)


def backend():
    world = dist.group.WORLD
    return world.get_backend(torch.device("cpu")) if HAS_DISPATCHER else world


REFUSALS = {
    "a short list": (lambda: dist.all_gather([ones(1)], ones(1)), "1 tensors"),
    "an async call": (lambda: dist.all_reduce(ones(1).bool(), ReduceOp.AVG, async_op=True), "bool"),
    "a negated view": (lambda: dist.all_reduce(ones(1)._neg_view()), "resolve_neg"),
    "an operator": (lambda: dist.all_reduce(ones(1), ReduceOp.BAND), "band"),
    "a shape": (lambda: dist.all_gather([table(True), table(True)], table(False)), "(3, 2)"),
    "in the queue": (
        lambda: dist.all_reduce_coalesced([ones(1).expand(2), ones(1)], async_op=True).wait(),
        "overlap",
    ),
    "a short form": (lambda: backend().allreduce("text"), "TypeError"),
    "torch's own check": (lambda: dist.all_reduce([1.0]), "tensor"),
    "an object": (lambda: dist.all_gather_object([0, 0], threading.Lock()), "cannot pickle"),
}


@pytest.mark.parametrize("name", REFUSALS)
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "behind a call"])
def test_a_rank_that_refuses_a_call_and_goes_on_is_named(pair, name, busy):
    call, reason = REFUSALS[name]

    def body(rank, _):
        def refuse():
            with raises((TypeError, ValueError, RuntimeError), reason * (name != "a short form")):
                call()

        refuse()  # If all refuse it, the group stays usable.
        x = torch.tensor([1 + 2 * rank])
        earlier = dist.all_reduce(x, ReduceOp.AVG, async_op=True)
        if not busy:
            earlier.wait()
        if rank == 1:
            refuse()
        earlier.wait()
        assert x.item() == 2
        with raises(rw.MismatchError, reason, ranks=[1]):
            dist.all_reduce(ones(1))

    pair.run(body)


@pytest.mark.parametrize("objects", [False, True])
def test_a_receive_does_not_take_the_message_after_a_refused_one(pair, objects):
    def body(rank, _):
        if rank == 1:
            with raises((TypeError, ValueError, NotImplementedError)):
                dist.send_object_list([threading.Lock()], 0) if objects else dist.send(sparse(1), 0)
        with raises(
            rw.MismatchError,
            "pickle" if objects else "Sparse" if HAS_DISPATCHER else "dense",
            ranks=[1],
        ):
            if rank == 1:
                dist.send_object_list(["next"], 0) if objects else dist.send(ones(1), 0)
                dist.barrier()
            dist.recv_object_list([None], 1) if objects else dist.recv(ones(1), 1)

    pair.run(body)


def test_an_object_that_fails_after_its_call_leaves_the_group_usable(pair):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def body(rank, _):
        if rank == 0:
            with raises(ValueError, "not a number"):
                dist.gather_object(None, [None, None])
        else:
            dist.gather_object(Unloadable())
        dist.all_reduce(x := ones(1))
        assert x.item() == 2

    pair.run(body)


def test_a_call_that_a_signal_ends_while_it_waits_for_its_turn_is_not_skipped_unseen(pair):
    interrupted = context.Event()

    def body(rank, _):
        assert rank == 1 or interrupted.wait(PATIENCE)
        earlier = dist.all_reduce(ones(1).int(), ReduceOp.AVG, async_op=True)
        if rank == 1:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            with raises(ZeroDivisionError):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                dist.all_reduce(ones(1))
            interrupted.set()
        earlier.wait()
        with raises(rw.MismatchError, "ZeroDivisionError", ranks=[1]):
            dist.all_reduce(ones(1))

    pair.run(body)


@pytest.mark.parametrize("way", ["blocking", "through a copy", "async", "objects"])
def test_threads_whose_collectives_overlap_get_an_error(pair, way):
    def add_up(value):
        for _ in range(2000):
            if way == "objects":
                dist.all_gather_object([None, None], value)
            else:
                op = average_if(way == "through a copy")
                work = dist.all_reduce(torch.tensor([value]), op, async_op=way == "async")
                assert work is None or work.wait()

    def body(*_):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(add_up, value) for value in (1, 2)]:
                with raises(rw.MismatchError, "a group for each thread"):
                    future.result()

    pair.run(body)
