"""Python's numbers keep Python's arithmetic, and records keep the fields outside a view."""

import math

import numpy as np

from jobs import Job, raises


def test_sums_and_products_of_python_integers_are_exact(job):
    def body(group):
        for value in (2**62, -(2**63), 2**63 - 1, True, False, 3):
            terms = [value] * group.size
            for op, expected in [("sum", sum(terms)), ("prod", math.prod(terms))]:
                results = [
                    group.all_reduce(value, op),
                    group.all_reduce(value, op.upper(), async_op=True).wait(),
                    group.broadcast_object(group.reduce(value, group.size - 1, op), group.size - 1),
                ]
                assert [(type(each), each) for each in results] == [(int, expected)] * 3
        assert group.all_reduce(group.rank == 0, "max") is True
        assert group.all_reduce(group.rank > 0, "band") is False

    job.run(body)


def test_an_integer_meets_an_array_of_one(backend):
    def body(group):
        for dtype, value, total in [(np.int64, 5, 10), (np.bool_, True, 2)]:
            result = group.all_reduce(np.full(1, value, dtype) if group.rank else value)
            assert result == (dtype(total) if group.rank else total)

    Job(2, backend).run(body)


def test_an_integer_that_does_not_fit():
    def body(group):
        out = np.zeros(1, np.int64)
        assert group.all_reduce(2**61, out=out) is out
        assert out[0] == 2**62
        with raises(OverflowError, str(2**63)):
            group.all_reduce(2**62, out=out)
        with raises(OverflowError, "64 bits"):
            group.all_reduce(2**63)

    Job(2).run(body)


def test_a_field_that_hides_in_the_padding_of_the_others():
    def body(group):
        table = np.zeros(3, np.dtype([("a", "i1"), ("b", "i1"), ("c", "f8")], align=True))
        table["a"], table["b"] = group.rank + 1, group.rank + 10
        group.broadcast(table[["a", "c"]])
        assert table[["a", "b"]].tolist() == [(1, group.rank + 10)] * 3
        assert not group.all_gather(table[["a", "c"]]).view(table.dtype)["b"].any()

    Job(2).run(body)


def test_fields_outside_a_view_are_neither_written_nor_sent():
    inner = np.dtype({"names": ["a"], "formats": ["i2"], "offsets": [2], "itemsize": 4})
    record = np.dtype([("x", "f8"), ("id", "i8"), ("v", "f4", 3), ("nested", inner, 2)])
    shown = ["x", "v", "nested"]

    def filled(byte, shape=(4,)):
        return np.frombuffer(bytes([byte]) * record.itemsize * math.prod(shape), record).reshape(
            shape
        )

    def fresh(byte, shape=(4,)):
        return filled(byte, shape).view(np.uint8).copy().view(record)

    def body(group):
        def exchange(x):
            work = group.isend(fresh(1)[shown], group.rank)
            group.recv(x, group.rank)
            work.wait()

        source = fresh(1)[shown]
        for call in (
            lambda x: group.broadcast(source, out=x),
            lambda x: group.all_gather(source[:2], out=x, async_op=True).wait(),
            lambda x: group.scatter(fresh(1, (2, 4))[shown], out=x),
            lambda x: group.all_to_all(source, out=x),
            exchange,
        ):
            for step in (1, 2):
                actual, expected = fresh(9, (4 * step,)), fresh(9, (4 * step,))
                call(actual[shown][::step])
                expected["x"][::step] = source["x"]
                expected["v"][::step] = source["v"]
                expected["nested"]["a"][::step] = source["nested"]["a"]
                assert actual.view(np.uint8).tolist() == expected.view(np.uint8).tolist()

        received = group.all_gather_v(source)[0]
        assert not received.base.view(np.uint8).reshape(4, -1)[:, 8:16].any()

    Job(2).run(body)
