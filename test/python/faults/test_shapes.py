"""Arrays with equal counts and different shapes never meet, unless one is flat."""

import numpy as np
import pytest

import rankwise as rw
from jobs import BACKENDS, Job, raises

SIZE = 3

CALLS = {
    "all_reduce": lambda g, x: g.all_reduce(x),
    "all_reduce into out": lambda g, x: g.all_reduce(x.ravel(), out=x.copy()),
    "broadcast": lambda g, x: g.broadcast(x),
    "reduce": lambda g, x: g.reduce(x),
    "all_gather": lambda g, x: g.all_gather(x),
    "gather": lambda g, x: g.gather(x),
    "scatter": lambda g, x: g.scatter(np.stack([x] * SIZE), out=x),
    "reduce_scatter": lambda g, x: g.reduce_scatter(x),
    "all_to_all": lambda g, x: g.all_to_all(x),
    "all_gather_v": lambda g, x: g.all_gather_v(x[None]),
    "all_to_all_v": lambda g, x: g.all_to_all_v([x[None]] * SIZE),
    "async": lambda g, x: g.all_reduce(x, async_op=True).wait(),
}


def test_a_transposed_array(backend):
    def body(world):
        for call in CALLS.values():
            with world.split(0) as group:
                x = np.full((3, 6), 7.0)
                with raises(rw.MismatchError, "(3, 6)", "(6, 3)", ranks=[1]):
                    call(group, x.T if group.rank == 1 else x)
                assert (x == 7).all()

    Job(SIZE, backend).run(body)


def test_rows_are_compared_as_parts_of_their_array():
    def body(group):
        alone = group.all_gather_v(np.ones((2, 3, 2) if group.rank else (1, 6)))
        assert [len(part) for part in alone] == [1, 2, 2]
        with raises(rw.MismatchError, "(6,)", "(3, 2)", ranks=[1]):
            group.all_gather_v(np.ones((4, 3, 2) if group.rank == 1 else (5, 6)))

    Job(SIZE).run(body)


@pytest.mark.parametrize("count", [6, 600_000])
def test_a_flat_array_meets_any_shape_and_short_dimensions_do_not_count(backend, count):
    shapes = [(count,), (2, count // 2), (1, 2, 1, count // 2), (count, 1)]

    def body(group):
        values = np.arange(count, dtype=float)
        x = values.reshape(shapes[group.rank]).copy()
        assert (group.all_reduce(x).ravel() == 4 * values).all()
        assert (group.all_gather(x).reshape(4, -1) == 4 * values).all()

    Job(4, backend).run(body)


@pytest.mark.parametrize(("size", "backend"), [*((6, each) for each in BACKENDS), (18, "shm")])
def test_flat_arrays_do_not_hide_two_shapes_from_each_other(size, backend):
    """The first rank of each host, and of each branch of the tree, has a flat array."""

    def body(group):
        shape = {2: (2, 3), size - 1: (2, 3), 4: (3, 2)}.get(group.rank, (6,))
        with raises(rw.MismatchError, "(2, 3)", "(3, 2)", ranks=[4]):
            group.all_reduce(np.ones(shape))

    Job(size, backend).run(body)


@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_message_and_its_receive(backend, rows):
    def body(group):
        x = np.full((rows, 3), float(group.rank))
        (group.send, group.recv)[group.rank](x.ravel() if group.rank else x, 1 - group.rank)
        assert not x.any()
        x += group.rank
        with raises(rw.MismatchError, f"({rows}, 3)", f"(3, {rows})", ranks=[1]):
            group.recv(x.reshape(3, rows), 0) if group.rank else group.send(x, 1)
            group.barrier()
        assert (x == group.rank).all()

    Job(2, backend).run(body)


def test_shapes_too_long_to_show_are_still_compared():
    def body(group):
        group.all_reduce(np.ones((2,) * 11 + (3,), np.int8))
        with raises(rw.MismatchError, "checksum", ranks=[1]):
            x = np.ones((2,) * 11 + (3,), np.int8)
            group.all_reduce(x.T if group.rank else x)

    Job(2).run(body)


def test_the_shape_of_out():
    cases = [
        ("all_reduce", (4, 3), [(12,), (4, 1, 3)], [(3, 4), (2, 2, 3)]),
        ("broadcast", (4, 3), [(12,)], [(3, 4)]),
        ("all_to_all", (4, 3), [(12,)], [(3, 4), (2, 6)]),
        ("all_gather", (3,), [(6,), (2, 3), (2, 1, 3)], [(3, 2)]),
        ("all_gather", (4, 3), [(24,), (2, 4, 3), (8, 3), (2, 12)], [(4, 6), (2, 3, 4), (4, 3, 2)]),
        ("all_gather", (2, 3), [(4, 3), (2, 2, 3)], [(2, 6), (3, 4)]),
        ("reduce_scatter", (4, 6), [(12,), (2, 6)], [(4, 3), (6, 2)]),
        ("reduce_scatter", (2, 3, 4), [(12,), (3, 4), (1, 3, 4)], [(4, 3), (2, 3, 2)]),
        ("reduce_scatter", (3, 4), [(6,)], [(3, 2), (2, 3)]),
    ]

    def body(group):
        for name, shape, good, bad in cases:
            call, x = getattr(group, name), np.arange(np.prod(shape)).reshape(shape)
            flat = call(x.flatten())
            for each in good:
                assert (call(x, out=np.zeros(each, int)).ravel() == flat.ravel()).all()
            for each in bad:
                with raises(ValueError, name, f"the output has shape {each}"):
                    call(x, out=np.zeros(each, int))

    Job(2).run(body)
