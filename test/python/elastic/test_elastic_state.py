"""What a state can hold, and how it comes back after a loss and reaches another rank."""

import collections
import copy
import dataclasses
import pickle
import random
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import rankwise as rw
from jobs import Job, die, raises
from rankwise.elastic import State, run


class Counter:
    """Like an optimizer of torch's, it hands out its own array and keeps the one that it gets."""

    def __init__(self, start=0):
        self.counts = np.full(2, start)
        self.lock = threading.Lock()  # So the object itself cannot be pickled.

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, saved):
        self.counts = saved["counts"]


@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    steps: int = 0


def after_losses(state, spoil, check, losses=1):
    """Rank 0 spoils its state and loses a peer, that many times, and checks it after each."""

    def body(group):
        @run
        def train(state):
            if rw.get_world_size() <= losses:
                check(state)
            if rw.get_world_size() > 1:
                spoil(state)
                rw.barrier()
                if group.rank == rw.get_world_size() - 1:
                    die()
                rw.barrier()
            return "checked"

        return train(state)

    assert Job(losses + 1).run(body, killed=range(1, losses + 1))[0] == "checked"


def test_everything_comes_back_in_place_and_more_than_once():
    flat = np.arange(6.0)
    held = {
        "flat": flat,
        "strided": flat[::2],
        "nested": {"layers": [Layer(np.ones(2))], "counter": Counter(7)},
        "log": [1],
        "seen": {1},
        "window": collections.deque([1], maxlen=2),
        "tally": collections.Counter("aab"),
        "raw": bytearray(b"ab"),
        "layer": Layer(np.zeros(1), 3),
        "generator": np.random.default_rng(1),
        "legacy": np.random.RandomState(1),
        "python": random.Random(1),
    }
    inner, counter = held["nested"]["layers"][0].weights, held["nested"]["counter"]
    draws = [copy.deepcopy(held[name]).random() for name in ("generator", "legacy", "python")]

    def spoil(state):
        for array in (flat, inner, counter.counts, state.layer.weights):
            array += 100
        state.nested["layers"].clear()
        state.log.append(2), state.seen.add(2), state.window.append(2), state.raw.append(0)
        state.tally.update("bc")
        state.layer.steps, state.step, state.added, state.flat = 9, 9, 9, flat * 2
        del state.name

    def check(state):
        assert all(getattr(state, name) is value for name, value in held.items())
        assert (state.step, state.name, hasattr(state, "added")) == (1, "a", False)
        assert flat.tolist() == [0, 1, 2, 3, 4, 5] and counter.counts.tolist() == [7, 7]
        assert state.nested["layers"][0].weights is inner and inner.tolist() == [1, 1]
        assert state.nested["counter"] is counter
        assert (state.log, state.seen, list(state.window), state.raw) == ([1], {1}, [1], b"ab")
        assert state.tally == {"a": 2, "b": 1}
        assert (state.layer.steps, state.layer.weights.tolist()) == (3, [0])
        assert [each.random() for each in (state.generator, state.legacy, state.python)] == draws

    after_losses(State(step=1, name="a", **held), spoil, check, losses=2)


def test_values_that_became_one_object_after_the_commit_come_apart_again():
    def spoil(state):
        state.best, state.old = state.weights, state.new

    def check(state):
        assert (state.best.tolist(), state.weights.tolist()) == ([1], [2])
        assert (state.old, state.new) == ([3], [4]) and state.same is state.new

    new = [4]
    state = State(best=np.array([1]), weights=np.array([2]), old=[3], new=new, same=new)
    after_losses(state, spoil, check)


def test_jax_arrays_come_back_after_a_jitted_function_has_deleted_them():
    def body(group):
        import jax

        step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)

        @run
        def train(state):
            if rw.get_world_size() == 2:
                state.tree = step(state.tree)
                state.commit()
                old, state.tree = state.tree, step(state.tree)
                assert old["w"].is_deleted()
                die() if group.rank == 1 else rw.barrier()
            return isinstance(state.tree["w"], jax.Array), state.tree["w"].tolist()

        return train(State(tree={"w": jax.numpy.zeros(2) + group.rank}, key=jax.random.key(0)))

    assert Job(2).run(body, killed=[1])[0] == (True, [1, 1])


def test_all_ranks_begin_with_the_values_of_rank_0_in_their_own_objects():
    def body(group):
        class Local(collections.UserList):
            pass

        rank = group.rank
        a, b, shared, counter = np.full(2, rank), np.full(2, rank + 10), np.zeros(1), Counter(rank)
        state = State(
            named={"a": a, "b": b} if rank == 0 else {"b": b, "a": a},
            counters=[counter],
            longer=np.arange(3 - rank),
            x=np.ones(1) if rank == 0 else shared,
            y=np.full(1, 2.0) if rank == 0 else shared,
            odd=[np.full((2, 3), rank, ml_dtypes.bfloat16).T, np.empty((0, 2)), np.array(rank)],
            objects=np.array([{"rank": rank}]),
            frozen=np.broadcast_to(rank, (2,)),
            local=(Local([rank]), collections.defaultdict(lambda: rank)),
            **{f"only_on_{rank}": True},
        )
        run(lambda state: None)(state)
        assert state.named["a"] is a and (a.tolist(), b.tolist()) == ([0, 0], [10, 10])
        assert state.counters[0] is counter and counter.counts.tolist() == [0, 0]
        assert (state.longer.tolist(), state.x.tolist(), state.y.tolist()) == ([0, 1, 2], [1], [2])
        assert [each.shape for each in state.odd] == [(3, 2), (0, 2), ()]
        assert state.odd[0].dtype == ml_dtypes.bfloat16 and not state.odd[0].any()
        assert state.objects[0] == {"rank": 0} and state.frozen.tolist() == [0, 0]
        assert state.local[0] == [0] and state.local[1]["missing"] == 0
        return [name for name in vars(state) if name.startswith("only")]

    assert Job(2).run(body) == [["only_on_0"]] * 2


def test_arrays_that_share_memory_only_on_the_receiver_come_apart():
    class InPlace(Counter):
        def load_state_dict(self, saved):
            self.counts[:] = saved["counts"]

    def body(group):
        model, flat = InPlace(), np.full(4, group.rank)
        best = np.full(2, 5) if group.rank == 0 else model.counts[:]
        state = State(best=best, model=model, flat=flat, half=(half := flat[:2]))
        run(lambda state: None)(state)
        assert state.flat is flat and state.half is half
        return state.best.tolist(), model.counts.tolist(), flat.tolist()

    assert Job(2).run(body) == [([5, 5], [0, 0], [0] * 4)] * 2


def test_a_rank_holds_one_copy_of_its_arrays_and_commits_allocate_none():
    size = 8 << 20

    def body(group):
        @run
        def train(state):
            first = tracemalloc.get_traced_memory()[1]
            for _ in range(3):
                state.commit()
            return first, tracemalloc.get_traced_memory()[1]

        state = State(nested={"weights": np.full(size, group.rank, np.uint8)})
        tracemalloc.start()
        return train(state)

    assert all(size < peak < 1.2 * size for peaks in Job(2).run(body) for peak in peaks)


def test_a_rank_that_has_no_object_to_load_into_says_so_and_the_others_go_on():
    def body(group):
        train = run(lambda state: rw.get_world_size())
        if group.rank == 0:
            return train(State(parts={"counter": Counter()}))
        with raises(rw.Error, "a Counter in state.parts['counter']", "put it in the State"):
            train(State(parts={}))

    assert Job(2).run(body) == [1, None]


def test_a_value_that_cannot_be_saved_is_named():
    def body(group):
        @run
        def train(state):
            state.lock = threading.Lock()
            state.commit()

        with raises(TypeError, "state.lock cannot be saved", "_thread.lock"):
            train(State(step=0))

    Job(1).run(body)


def test_outside_a_loop_a_state_is_a_plain_holder_of_values():
    state = State(step=1, self=2)
    state.commit()
    assert vars(pickle.loads(pickle.dumps(state))) == vars(copy.copy(state)) == vars(state)
    assert repr(state) == "<rankwise.elastic.State of step, self>"
    with pytest.raises(AttributeError, match='no value "steps"'):
        state.steps  # noqa: B018
    with pytest.raises(AttributeError, match='"commit" is a name of State'):
        State(commit=1)
