"""rankwise's own calls inside torch.compile."""

import collections

import pytest
import torch

import rankwise as rw
from jobs import Job, raises
from torch_jobs import needs_dispatcher, same, values

pytestmark = needs_dispatcher


def every_call(group, x):
    rank, size = rw.get_rank(), group.size
    rw.all_reduce(x + 5)  # Its result is not used, and it must still be made.
    summed, scanned, shared, halo = x * 2, x * 3, x * 4, torch.zeros_like(x)
    assert rw.all_reduce(summed, op="avg") is summed
    group.scan(scanned, exclusive=True)
    rw.broadcast(shared[1], 1, group=group)
    rw.barrier()
    sender = rw.sendrecv(x, (rank + 1) % size, halo, (rank - 1) % size)
    if rank == 0:
        group.send(halo + 1, 1, tag=3)
    else:
        group.recv(halo, 0, tag=3)
    return [
        *(summed, scanned, shared, halo + sender),
        *(rw.all_gather(x), rw.gather(x, 1), rw.reduce(x + 1, 1, "max")),
        *(rw.scatter(x), rw.reduce_scatter(x), rw.all_to_all(x, out=x * 0)),
        group.all_reduce({"a": x + 1, "b": [x.int(), None]}),
    ]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.builds)]
)
def test_a_whole_graph_makes_the_same_calls_in_the_same_order(backend, tmp_path):
    def body(group):
        def calls_made(function):
            before = len(group.history())
            results = function(group, values(group.rank, 2, 3))
            return results, [record.call for record in group.history()[before:]]

        expected, calls = calls_made(every_call)
        compiled = torch.compile(every_call, backend=backend, fullgraph=True)
        for _ in range(2):
            results, compiled_calls = calls_made(compiled)
            assert compiled_calls == calls
            for got, wanted in zip(results[:-1], expected, strict=False):
                same(got, wanted)
            same(results[-1], expected[-1])

    Job(2, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), TORCHINDUCTOR_COMPILE_THREADS="1").run(body)


def test_a_compiled_rank_matches_an_eager_one():
    Pair = collections.namedtuple("Pair", "first second")

    def body(group):
        def calls(x, shared):
            tree = {"it's": Pair(x + 1, None), 3: [(x + 2,), {}]}
            rw.broadcast({"shared": shared})
            return rw.all_reduce(tree), rw.broadcast(shared)

        compiled = torch.compile(calls, backend="aot_eager", fullgraph=True)
        # The source of a broadcast is only read, so it may be a tensor that cannot be written.
        shared = torch.ones(1).expand(3) if group.rank == 0 else torch.zeros(3)
        total, shared = (compiled, calls)[group.rank](torch.zeros(1), shared)
        assert (total["it's"].first, total[3][0][0]) == (2, 4) and shared.tolist() == [1, 1, 1]
        with raises(TypeError, "None"):
            torch.compile(lambda: rw.all_reduce(None), backend="eager")()

    Job(2).run(body)


def test_gradients_breaks_and_another_default_group():
    def body(group):
        def loss(weights):
            return (rw.all_reduce(weights * 2) ** 2).sum() / rw.get_world_size()

        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        weights = values(group.rank, 3).requires_grad_()
        same(*(torch.autograd.grad(each(weights), weights) for each in (compiled, loss)))

        def with_breaks(x):
            started = rw.all_reduce(x + 1, async_op=True)
            return started.wait() * rw.all_reduce(2) + sum(rw.all_gather_object(1))

        assert torch.compile(with_breaks, backend="eager")(torch.zeros(1)) == 10
        with raises(torch._dynamo.exc.Unsupported, "blocking calls on tensors"):
            torch.compile(lambda x: rw.all_gather_object(x), backend="eager", fullgraph=True)(
                weights
            )

        if group.rank == 0:
            assert rw.shrink().size == 1
            same(compiled(weights), (4 * weights**2).sum())
            rw.destroy_process_group()

    Job(2).run(body)


def test_trees_of_tensors():
    def body(group):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        for async_op in (False, True):
            torch.nn.init.ones_(model[0].weight)
            tree = {**dict(model.named_parameters(remove_duplicate=False)), "t": torch.ones(2, 2).T}
            saved = (model[0].weight ** 2).sum()
            result = group.all_reduce(tree, async_op=async_op)
            assert (result.wait() if async_op else result) is tree
            assert (model[1].weight == 2).all() and (tree["t"] == 2).all()
            with raises(RuntimeError, "modified by an inplace operation"):
                saved.backward()

    Job(2).run(body)
