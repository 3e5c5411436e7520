"""DDP, FSDP2, DTensor and the rest reach what one process does on the whole batch."""

import contextlib
import copy
import time

import pytest
import torch
import torch._dynamo  # An optimizer imports it, which would take each rank a second.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import rankwise as rw
from command_line import PATIENCE
from jobs import context, die, raises
from torch_jobs import TorchJob, same, values

TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 10), nn.Tanh(), nn.Linear(10, 3)]
    return nn.Sequential(*layers).double()


def batch(step, rank=0, size=1):
    return torch.randn(12, 6, generator=torch.Generator().manual_seed(step)).double()[rank::size]


def train(model, rank=0, size=1, optimizer=None, steps=range(4)):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, rank, size)).square().mean().backward()
        optimizer.step()
    return model


def alike(model, reference, tolerance=1e-10):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(reference.parameters()), rtol=0, atol=tolerance)


def test_ddp(job):
    def body(rank, size):
        model = network()
        model[0].weight.data += rank  # DDP begins with those of rank 0.
        alike(train(DDP(model, **TINY_BUCKETS), rank, size), train(network()))
        alike(train(DDP(network(), static_graph=True), rank, size), train(network()))

    job.run(body)


def test_ddp_overlaps_with_the_backward_pass(pair):
    reached = context.Event()

    def body(rank, size):
        model = train(DDP(network(), **TINY_BUCKETS), rank, size)
        # Rank 1 begins its pass only when rank 0 has started every call but the last.
        model.module[0].weight.register_hook(lambda _: reached.set())
        loss = model(batch(0)).sum()
        assert rank == 0 or reached.wait(PATIENCE)
        loss.backward()

    pair.run(body)


def test_ddp_with_unused_parameters_and_sparse_gradients(pair):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList([network(), network()[:3], network()])
            self.table = nn.Embedding(5, 6, sparse=True).double()

        def forward(self, rank):
            return self.branches[rank](self.table(torch.tensor([rank, 4]))).sum()

    def body(rank, _):
        reference = Branches()
        model = DDP(copy.deepcopy(reference), find_unused_parameters=True)
        model(rank).backward()
        ((reference(0) + reference(1)) / 2).backward()
        got, expected = (
            [p.grad if p.grad is None else p.grad.to_dense() for p in each.parameters()]
            for each in (model, reference)
        )
        torch.testing.assert_close(got, expected)

    pair.run(body)


@pytest.mark.parametrize("hook", ["allreduce", "fp16_compress", "powerSGD"])
def test_ddp_comm_hooks(pair, hook):
    def body(rank, size):
        model = DDP(network(), **TINY_BUCKETS)
        if hook == "powerSGD":  # At full rank it loses nothing, and calls from its callbacks.
            options = {"start_powerSGD_iter": 2, "min_compression_rate": 0}
            state = powerSGD_hook.PowerSGDState(
                None, 16, orthogonalization_epsilon=1e-30, **options
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        else:
            model.register_comm_hook(None, getattr(default_hooks, f"{hook}_hook"))
        reference = network()
        for each, place in [(model, (rank, size)), (reference, (0, 1))]:
            train(each, *place, torch.optim.SGD(each.parameters(), 0.1), range(6))
        alike(model, reference, 1e-10 if hook == "allreduce" else 1e-4)

    pair.run(body)


def test_ddp_no_sync(pair):
    def body(rank, size):
        model, reference = DDP(network()), network()
        for step in range(3):
            with model.no_sync() if step < 2 else contextlib.nullcontext():
                model(batch(step, rank, size)).mean().backward()
            reference(batch(step)).mean().backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))

    pair.run(body)


def test_ddp_with_uneven_inputs(pair):
    def body(rank, size):
        model, reference = DDP(network(), **TINY_BUCKETS), network()
        with model.join(divide_by_initial_world_size=False):
            train(model, rank, size, steps=range(2 + 3 * rank))
        optimizer = torch.optim.Adam(reference.parameters(), 0.01)
        train(reference, optimizer=optimizer, steps=range(2))
        alike(model, train(reference, 1, 2, optimizer, range(2, 5)))

    pair.run(body)


def test_zero_redundancy_optimizer(job):
    def body(rank, size):
        model = DDP(network())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        alike(train(model, rank, size, optimizer), train(network()))
        optimizer.consolidate_state_dict()
        assert rank > 0 or len(optimizer.state_dict()["state"]) == 6

    job.run(body)


def sharded(mesh):
    model = network()
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def with_tensor_parallelism(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_fsdp(tmp_path, shape):
    def body(rank, size):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        alike(train(sharded(mesh), rank, size), train(network()))

    TorchJob(torch.Size(shape).numel(), tmp_path).run(body)


def test_tensor_parallelism_alone_and_under_fsdp(tmp_path):
    def body(rank, _):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        alike(train(with_tensor_parallelism(network(), mesh["tp"])), train(network()))
        both = fully_shard(with_tensor_parallelism(network(), mesh["tp"]), mesh=mesh["dp"])
        alike(train(both, rank // 2, 2), train(network()))

    TorchJob(4, tmp_path).run(body)


def test_dtensor_redistributes(job):
    def body(rank, size):
        mesh, x = init_device_mesh("cpu", (size,)), values(0, 7, 5)
        spread = distribute_tensor(x, mesh, [Shard(0)])
        same(spread.redistribute(placements=[Shard(1)]).full_tensor(), x)
        partial = DTensor.from_local(x, mesh, [Partial()])
        for placement in (Replicate(), Shard(1)):
            same(partial.redistribute(placements=[placement]).full_tensor(), size * x)

    job.run(body)


def mixture(x, world):
    gathered = functional.all_gather_tensor(x + 1, 0, world)
    part = functional.reduce_scatter_tensor(2 * gathered, "sum", 0, world)
    dealt = functional.all_to_all_single(part, None, None, world)
    [first, second] = functional.all_reduce_coalesced([dealt, x], "sum", world)
    return functional.all_reduce(first, "max", world) + functional.broadcast(second + x, 0, world)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_functional_collectives_and_compiled_ddp(pair, compiler):
    def body(rank, size):
        def compiled(it, **options):
            return torch.compile(it, backend=compiler, **options) if compiler else it

        xs = [values(r, 2) for r in range(2)]
        expected = torch.stack([4 * (x + 1).sum() for x in xs]) + sum(xs) + xs[0]
        same(compiled(mixture, fullgraph=True)(xs[rank], dist.group.WORLD), expected)
        if compiler == "aot_eager":
            alike(train(compiled(DDP(network())), rank, size), train(network()))

    pair.run(body)


def test_eager_calls_between_compiled_parts(pair):
    @torch.compile(backend="eager")
    def step(x):
        work = dist.all_reduce(y := x + 1, async_op=True)
        work.wait()
        dist.barrier()
        dist.gather(y, sums := [y * 0, y * 0] if dist.get_rank() == 0 else None)
        return sum(sums or [y]).item()

    assert pair.run(lambda rank, _: step(torch.tensor(rank))) == [6, 3]


def test_a_checkpoint_moves_to_another_number_of_ranks(tmp_path):
    def resume(first, last):
        def body(rank, size):
            model = sharded(init_device_mesh("cpu", (size,)))
            optimizer = torch.optim.Adam(model.parameters(), 0.01)

            def state():
                return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

            if first > 0:
                checkpoint.load(saved := state(), checkpoint_id=tmp_path / f"step{first}")
                parts = {f"{name}_state_dict": part for name, part in saved.items()}
                set_state_dict(model, optimizer, **parts)
            train(model, rank, size, optimizer, range(first, last))
            checkpoint.async_save(state(), checkpoint_id=tmp_path / f"step{last}").result()
            alike(model, train(network(), steps=range(last)))

        return body

    for size, steps in [(3, (0, 2)), (2, (2, 4))]:
        (tmp_path / str(size)).mkdir()
        TorchJob(size, tmp_path / str(size)).run(resume(*steps))


WRAPPERS = {
    "ddp": lambda: DDP(network(), **TINY_BUCKETS),
    "fsdp": lambda: sharded(init_device_mesh("cpu", (2,))),
}


@pytest.mark.parametrize("delay", [0, 0.5], ids=["at the start", "in the wait"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_death_in_the_backward_pass_is_named(pair, wrapper, delay):
    def body(rank, size):
        model = train(WRAPPERS[wrapper](), rank, size)
        loss = model(batch(0)).sum()
        dist.barrier()
        time.sleep(delay if rank == 1 else 0.5 - delay)
        if rank == 1:
            die()
        with raises(rw.PeerLostError, "rank 1"):
            loss.backward()

    pair.run(body, killed=[1])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rank_that_skips_a_step_is_a_mismatch(pair, wrapper):
    def body(rank, size):
        model = train(WRAPPERS[wrapper](), rank, size)
        loss = model(batch(0)).sum()
        with raises(rw.MismatchError, "barrier"):
            loss.backward() if rank == 0 else dist.barrier()

    pair.run(body)
