"""all_reduce and broadcast of nested dicts, lists and tuples."""

import collections
import random

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, started
from jobs import Job, raises
from reference import DTYPES, assert_same, inputs, reduced

Point = collections.namedtuple("Point", "x y")


def random_tree(shapes, order, leaf_of, depth=0):
    """`shapes` is seeded alike on all ranks, and `order`, which shuffles the dicts, is not."""
    if depth == 3 or (depth > 0 and shapes.random() < 0.4):
        shape = shapes.choice([(), 0, 1, 5, (2, 3), 9000, 70_000])
        return leaf_of(shape, shapes.choice(DTYPES), shapes.randrange(1000))
    items = [random_tree(shapes, order, leaf_of, depth + 1) for _ in range(shapes.randrange(6))]
    kind = shapes.choice([dict, dict, list, tuple])
    if kind is not dict:
        return kind(items)
    pairs = list(zip(["a", "a rather long key", 7, ("t", 1), "7"], items, strict=False))
    order.shuffle(pairs)
    return dict(pairs)


def assert_same_tree(actual, expected):
    if isinstance(expected, np.ndarray):
        return assert_same(actual, expected)
    assert (type(actual), len(actual)) == (type(expected), len(expected))
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        assert_same_tree(actual[key], expected[key])


@pytest.mark.parametrize("make", [blocking, started])
def test_random_trees(job, make):
    def body(group):
        def tree(seed, pick):
            def leaf_of(shape, dtype, leaf_seed):
                return pick(inputs(group.size, shape, dtype, leaf_seed)).copy()

            return random_tree(random.Random(seed), random.Random(group.rank), leaf_of)

        for seed in range(8):
            mine, root = tree(seed, lambda xs: xs[group.rank]), seed % group.size
            before = len(group.history())
            assert make(group.all_reduce, mine) is mine
            assert len(group.history()) == before + 1
            assert_same_tree(mine, tree(seed, reduced))
            mine = tree(seed, lambda xs: xs[group.rank])
            assert_same_tree(
                make(group.broadcast, mine, root), tree(seed, lambda xs, at=root: xs[at])
            )

    job.run(body)


def test_numbers_come_back_in_new_containers():
    def body(group):
        array = np.ones(2)
        given = collections.OrderedDict(
            loss=0.5, seen=2**62, ok=[True, None], at=Point(np.float32(1), array)
        )
        given.move_to_end("loss")
        total = rw.all_reduce(given)
        assert list(total) == list(given) and type(total) is collections.OrderedDict
        assert total == {"loss": 1.5, "seen": 3 * 2**62, "ok": [3, None], "at": Point(3, array)}
        assert type(total["at"]) is Point and type(total["at"].x) is np.float32
        assert given["loss"] == 0.5 and given["ok"] == [True, None] and array.tolist() == [3, 3]
        assert rw.all_reduce([group.rank, 1.0], "avg") == [1.0, 1.0]
        assert rw.all_reduce((group.rank, 2**40), "prod") == (0, 2**120)
        assert rw.all_reduce({"top": group.rank}, "max") == {"top": 2}
        assert rw.broadcast({"step": group.rank}, 1) == {"step": 1}
        assert rw.all_reduce({}) == {}

    Job(3).run(body)


@pytest.mark.parametrize("length", [4, 100_000])
def test_an_array_at_several_paths_is_reduced_once(length):
    def body(group):
        tied, matrix = np.ones(length), np.ones((length, 3))
        group.all_reduce({"in": tied, "out": tied, "end": tied[2:], "column": matrix[:, 1]})
        assert (tied == 2).all() and (matrix == [1, 2, 1]).all()
        if group.rank == 0:
            tied.flags.writeable = False
        else:
            tied[:] = 0
        assert (group.broadcast([tied, tied])[0] == 2).all()

    Job(2).run(body)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"w": [np.ones(2)], "bias": 1.0}, ["at x['b']", "at x['bias']", "nothing"]),
        ({"w": [np.ones(3)], "b": 1.0}, ["at x['w'][0]", "float64[2]", "float64[3]"]),
        ({"w": [np.ones(2)] * 2, "b": 1.0}, ["at x['w'][1]"]),
        ({"w": {0: np.ones(2)}, "b": 1.0}, ["at x['w']\n", "a list", "a dict"]),
        ({"w": [np.ones(2)], "b": 1}, ["at x['b']", "an int", "float64[1]"]),
        ({"w": [None], "b": 1.0}, ["at x['w'][0]", "None"]),
        (np.ones(3), ["all_reduce(a tree, sum)", "all_reduce(float64[3], sum)"]),
    ],
)
def test_a_difference_names_its_path(other, words):
    def body(group):
        usual = {"b": 1.0, "w": [np.ones(2)]}
        with raises(rw.MismatchError, *words, ranks=[1]):
            group.all_reduce(other if group.rank == 1 else usual)
        assert usual["w"][0].tolist() == [1, 1]

    Job(3).run(body)


def test_bad_trees_are_refused_with_their_path():
    class Unnamed:
        def __repr__(self):
            return "same"

    def body(group):
        frozen, endless = np.broadcast_to(1.0, 2), []
        endless.append(endless)
        with raises(TypeError, "at x['a'][1]", "not str"):
            group.all_reduce({"a": [1, "text"]})
        with raises(ValueError, "at x[0]", "read-only"):
            group.all_reduce([frozen])
        with raises(TypeError, "avg does not apply to int32 at x['n']"):
            group.all_reduce({"n": np.ones(1, np.int32)}, "avg")
        with raises(ValueError, "two keys", "x[same]"):
            group.all_reduce({Unnamed(): 1.0, Unnamed(): 2.0})
        with raises(RecursionError, "hold itself"):
            group.all_reduce(endless)
        with raises(TypeError, "no `out`"):
            group.all_reduce([1.0], out=[np.ones(1)])
        with raises(TypeError, "not list"):
            group.all_gather([1.0])
        assert group.all_reduce([1.0]) == [2.0]

    Job(2).run(body)
