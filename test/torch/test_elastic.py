"""The elastic loop around torch's world, a DDP model and its optimizer."""

import copy
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch._dynamo  # An optimizer imports it, which would take each rank a second.
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

import _rankwise_torch
import rankwise as rw
import rankwise.torch
from elastic_jobs import Newcomer
from jobs import Job, Spread, die, raises
from rankwise.elastic import Sampler, State, run
from torch_jobs import TorchJob, launch, same, total

SAMPLES, BATCH, EPOCHS = 13, 6, 3  # The last batch of an epoch leaves some ranks without a sample.


def make_state(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 1)).double()
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    sampler = Sampler(SAMPLES, BATCH)
    return State(model=module, optimizer=optimizer, schedule=schedule, sampler=sampler, step=0)


def take_step(state, model, mine, scale, before_backward=lambda: None):
    inputs = torch.arange(3.0 * SAMPLES).sin().double().view(-1, 3)[mine]
    loss = (model(inputs) - inputs[:, :1]).square().sum() * scale
    before_backward()
    loss.backward()
    state.optimizer.step()
    state.optimizer.zero_grad()  # Here, so that gradients from a failed step would be noticed.
    state.schedule.step()
    state.step += 1


def alone():
    state = make_state(0)
    for epoch in range(EPOCHS):
        state.sampler.epoch = epoch
        order = state.sampler._order()
        for start in range(0, SAMPLES, BATCH):
            batch = order[start : start + BATCH]
            take_step(state, state.model, batch, 1 / len(batch))
    return list(state.model.parameters())


def hooked(module):
    def hook(group, bucket):
        model.calls += 1
        return default_hooks.allreduce_hook(group, bucket)

    model = DDP(module, bucket_cap_mb=0.0002, gradient_as_bucket_view=True)
    model.calls = 0
    model.register_comm_hook(dist.group.WORLD, hook)
    return model


def with_builtin_hook(module):
    model = DDP(module, find_unused_parameters=True)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    return model


PATTERNS = {
    "inside": None,
    "before": lambda module: DDP(module, bucket_cap_mb=0.0002),
    "hooked": hooked,
    "static": lambda module: DDP(module, static_graph=True),
    "builtin": with_builtin_hook,
}


def train_through_changes(job, pattern, newcomer, **options):
    """Rank 0 dies in step 2, and a newcomer is let in at step 5."""

    def body(number):
        state, entries = make_state(number), []
        module = state.model
        if wrap := PATTERNS[pattern]:
            state.model = wrap(module)

        @run
        def train(state):
            entries.append((state.step, dist.get_world_size()))
            model = state.model if wrap else DDP(state.model, bucket_cap_mb=0.0002)
            model.calls = 0
            if options.get("native"):
                assert (rw.get_rank(), rw.all_reduce(1)) == (dist.get_rank(), entries[-1][1])
            while state.sampler.epoch < EPOCHS:
                for mine in state.sampler:
                    doomed = number == 0 and state.step == 2
                    scale = dist.get_world_size() / state.sampler.batch_length
                    take_step(state, model, mine, scale, die if doomed else lambda: None)
                    if state.step == 5 and dist.get_world_size() == 2:
                        newcomer.admit(state)
                    state.commit()
            assert model.calls > 0 or pattern != "hooked"
            if pattern == "builtin":
                assert "ALLREDUCE" in model._get_ddp_logging_data()["comm_hook"]

        train(state)
        assert entries == ([(0, 3), (2, 2), (5, 3)] if number < 3 else [(5, 3)])
        torch.testing.assert_close(list(module.parameters()), alone(), rtol=0, atol=1e-10)
        return dist.get_rank()

    assert launch(job, body, [newcomer], killed=[0], **options)[1:] == [0, 1, 2]


@pytest.mark.parametrize(
    ("pattern", "backend", "options"),
    [
        ("inside", "shm", {}),
        ("before", "tcp", {"name": "gloo"}),
        ("hooked", "shm+tcp", {"native": True}),
        pytest.param("static", "shm", {}, marks=pytest.mark.slow),
        pytest.param("builtin", "shm", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ddp_reaches_the_weights_of_one_process_through_a_loss_and_a_join(
    pattern, backend, options
):
    train_through_changes(Job(3, backend), pattern, Newcomer(), **options)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
def test_ddp_reaches_those_weights_with_deaths_at_random_moments(seed):
    chance = random.Random(seed)
    delays = {victim: chance.uniform(0, 0.15) for victim in chance.sample(range(3), 2)}
    wrap, newcomers = PATTERNS[chance.choice(list(PATTERNS))], [Newcomer(), Newcomer()]

    def body(number):
        state = make_state(0)
        module, state.model = state.model, wrap(state.model) if wrap else state.model
        timer = threading.Timer(delays.get(number, 0), die)

        @run
        def train(state):
            if number in delays and timer.ident is None:
                newcomers[list(delays).index(number)].call()
                timer.start()
            model = state.model if wrap else DDP(state.model)
            assert total(1, dist.new_group()) == dist.get_world_size()
            while state.sampler.epoch < EPOCHS:
                for mine in state.sampler:
                    take_step(
                        state, model, mine, dist.get_world_size() / state.sampler.batch_length
                    )
                    time.sleep(0.01)
                    state.commit()
            while (total(int(number in delays)), dist.get_world_size()) != (0, 3):
                state.commit()

        train(state)
        torch.testing.assert_close(list(module.parameters()), alone(), rtol=0, atol=1e-10)

    job = Job(3, chance.choice(["shm", "tcp", "shm+tcp"]))
    launch(job, body, newcomers, killed=delays, native=chance.random() < 0.3)


def test_a_newcomer_on_another_host_finds_the_world_and_its_store(network):
    job, newcomer = Spread(network, "ab+a"), Newcomer()

    def body(number):
        @run
        def train(state):
            if number == 0:
                die()
            if dist.get_world_size() == 1:
                newcomer.admit(state)
            return dist.get_rank(), total(number, dist.new_group())

        return train(State())

    variables = job.variables
    job.variables = lambda n: variables(n) | ({"MASTER_ADDR": "node-a,node-b"} if n == 2 else {})
    assert launch(job, body, [newcomer], killed=[0])[1:] == [(0, 3), (1, 3)]


@pytest.mark.parametrize("native", [False, True])
def test_a_member_dies_while_the_world_is_made_with_a_newcomer(native):
    newcomer = Newcomer()

    def body(number):
        @run
        def train(state):
            if not state.has_called:
                state.has_called = True
                if number == 0:
                    rankwise._torch.world.GroupStore = lambda group: die()
                newcomer.admit(state)
            return dist.get_rank(), total(number)

        return train(State(has_called=False))

    assert launch(Job(2), body, [newcomer], killed=[0], native=native)[1:] == [(0, 3), (1, 3)]


def test_a_newcomer_ignores_the_rank_that_the_script_passes_and_needs_an_address():
    job, newcomer = Job(1, newcomers=1), Newcomer()

    def main(number):
        address = f"tcp://127.0.0.1:{job.port}"
        del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        if number:
            newcomer.wait()
            _rankwise_torch.register()
            with raises(ValueError, "set MASTER_ADDR"):
                dist.init_process_group("rankwise")
        dist.init_process_group("rankwise", address, rank=0, world_size=1)
        place = dist.get_rank(), dist.get_world_size()
        run(lambda state: dist.get_world_size() == 2 or newcomer.admit(state))(State())
        return place

    assert job.spawn(main) == [(0, 1), (1, 2)]


def test_a_rank_leaves_torchs_world_on_sigterm():
    def body(number):
        begun = []

        @run
        def train(state):
            while state.step < 4:
                begun.append(state.step)
                if number == 0 and state.step == 1:
                    signal.raise_signal(signal.SIGTERM)
                state.step, state.sum = state.step + 1, state.sum + total(1)
                state.commit()
            return state.sum

        try:
            return train(State(step=0, sum=0)), begun
        except SystemExit as leaving:
            return leaving.code, begun

    assert launch(Job(3), body) == [(143, [0, 1]), *[(10, [0, 1, 2, 3])] * 2]


def test_a_loss_that_a_future_has_turned_into_a_runtime_error():
    def body(number):
        @run
        def train(state):
            group = dist.new_group()
            if number == 1:
                die()
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0].item()).wait()

        return train(State())

    assert launch(Job(3), body, killed=[1])[::2] == [2, 2]


def test_a_loss_that_torchs_own_gloo_sees_first():
    def body(number):
        @run
        def train(state):
            gloo = dist.new_group(backend="gloo")
            dist.barrier()
            if number == 1:
                # Gloo's connections close now, and ours only when the process ends.
                dist.destroy_process_group(gloo)
                del gloo
                time.sleep(0.2)
                die()
            return total(1, gloo)

        return train(State())

    assert launch(Job(2, GLOO_SOCKET_IFNAME="lo"), body, killed=[1])[0] == 1


def test_groups_and_meshes_made_in_the_function_follow_the_members():
    def body(number):
        @run
        def train(state):
            size = dist.get_world_size()
            ends, mesh = dist.new_group([0, size - 1]), dist.init_device_mesh("cpu", (1, size))
            if number == 1:
                die()
            sums = [total(number, mesh.get_group(at)) for at in (0, 1)]
            return sums, None if number == 2 else total(number, ends)

        return train(State())

    results = launch(Job(4), body, killed=[1])
    assert results == [([0, 5], 3), None, ([2, 5], None), ([3, 5], 3)]


def test_a_ddp_object_outside_the_state_raises_after_a_change():
    def body(number):
        model = DDP(nn.Linear(1, 1))

        @run
        def train(state):
            die() if number else model(torch.ones(1)).backward()

        with raises(rw.Error, "put it in the State"):
            train(State(module=model.module))

    launch(Job(2), body, killed=[1])


def test_tensors_of_every_kind_reach_another_rank_and_come_back(tmp_path):
    def make(rank):
        image = torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last) + rank
        return {
            "image": image,
            "half": torch.full((3,), rank + 1.5, dtype=torch.bfloat16),
            "flag": torch.tensor(bool(rank)),
            "empty": torch.empty(0, 2),
            "expanded": torch.tensor([rank]).expand(3),
            "sparse": (torch.eye(2) + rank).to_sparse(),
            "parameter": nn.Parameter(torch.full((2,), float(rank))),
        }

    def body(rank, size):
        own, generator = make(rank), torch.Generator().manual_seed(rank)
        extra = {"late": copy.deepcopy(own)} if rank == 0 else {}

        @run
        def train(state):
            same(state.tensors, make(0)), same(state.late, make(0))
            assert all(state.tensors[name] is own[name] for name in ("image", "parameter"))
            assert state.late["image"].is_contiguous(memory_format=torch.channels_last)
            assert type(state.late["parameter"]) is nn.Parameter and own["parameter"].grad is None
            same(torch.rand(2, generator=generator), torch.rand(2, generator=torch.manual_seed(0)))
            own["parameter"].sum().backward()
            own["image"].zero_()
            die() if rank == 0 else dist.barrier()
            return dist.get_world_size()

        return train(State(tensors=dict(own), generator=generator, **extra))

    assert TorchJob(2, tmp_path).run(body, killed=[0])[1] == 1


def test_what_the_loop_refuses(tmp_path):
    def body(rank, size):
        from torch.distributed.tensor import Shard, distribute_tensor

        enter = run(lambda state: None)
        with raises(ValueError, "other than the default one", "inside the elastic function"):
            enter(State(model=DDP(nn.Linear(1, 1), process_group=dist.new_group())))
        sharded = distribute_tensor(torch.ones(2), dist.init_device_mesh("cpu", (1,)), [Shard(0)])
        with raises(TypeError, "state.x cannot be saved", "DTensor is sharded"):
            enter(State(x=sharded))
        rw.init_process_group()
        with raises(rw.Error, "rw.init_process_group() comes before"):
            enter(State())

    TorchJob(1, tmp_path).run(body)


def test_a_data_loader_reads_ahead_of_the_sampler_but_cannot_advance_it(tmp_path):
    def body(rank, size):
        sampler, data = Sampler(10, 4), torch.arange(10) * 2
        with raises(TypeError, "sampler.remaining()"):
            next(iter(torch.utils.data.DataLoader(data, batch_sampler=sampler)))
        loader = torch.utils.data.DataLoader(data, batch_sampler=sampler.remaining(), num_workers=1)
        positions = []
        for mine, batch in zip(sampler, loader, strict=True):
            same(batch, data[mine])
            positions.append((sampler.position, len(mine)))
        return positions, sampler.epoch

    assert TorchJob(2, tmp_path).run(body) == [([(4, 2), (8, 2), (10, 1)], 1)] * 2
