"""Kinds and layouts of arrays. A backend sees only bytes, so one backend is enough."""

import array
import ctypes
import itertools

import ml_dtypes
import numpy as np
import pytest

import rankwise as rw
from jobs import Job, raises
from reference import assert_same, inputs, reduced

VIEWS = {
    "column": lambda base: base[:, 3, 2],
    "transposed": lambda base: base.T,
    "reversed": lambda base: base[::-1, :, ::-2],
    "block": lambda base: base[1:5, 2:6],
    "new axis": lambda base: base[::3, None, 1],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", ">f4", ">c16", ">i8"])
def test_views_mean_their_logical_values(name, dtype):
    """Rank 0 passes views, and rank 1 plain arrays."""
    native = np.dtype(dtype).newbyteorder("=")
    view_of = VIEWS[name]

    def body(group):
        bases = inputs(2, (6, 8, 10), native)
        xs = [view_of(base) for base in bases]

        def check(call, expected):
            base = bases[group.rank].astype(dtype)
            x = view_of(base) if group.rank == 0 else xs[1].copy()
            call(x)
            assert_same(x.astype(native), expected)
            view_of(base)[...] = xs[group.rank]
            assert_same(base.astype(native), bases[group.rank])

        check(group.all_reduce, reduced(xs))
        check(lambda x: group.all_reduce(x, async_op=True).wait(), reduced(xs))
        check(lambda x: group.all_reduce(xs[group.rank], out=x), reduced(xs))
        for root in (0, 1):
            check(lambda x, root=root: group.broadcast(x, root), xs[root])
            message = (
                (lambda x: group.send(x, 1 - group.rank)) if group.rank == root else group.recv
            )
            check(message, xs[root])
        mine = view_of(bases[group.rank].astype(dtype))
        assert_same(group.all_gather(mine).astype(native), np.stack(xs))
        for parts in (group.all_gather_v(mine), group.all_to_all_v([mine, mine])):
            assert_same(np.stack(parts), np.stack(xs))
        part = group.scatter(mine if group.rank == 0 else None)
        assert_same(part.astype(native).ravel(), np.split(xs[0], 2)[group.rank].ravel())

    Job(2).run(body)


def test_a_view_is_read_at_its_turn():
    def body(group):
        x = np.ones((50, 2))[:, 0]
        works = [group.all_reduce(x, async_op=True) for _ in range(5)]
        assert works[-1].wait().tolist() == [32] * 50

    Job(2).run(body)


def test_unaligned_arrays():
    def body(group):
        x = np.frombuffer(bytearray(8 * 5000 + 1), np.float64, offset=1)
        x[:] = group.rank + 1
        assert (group.all_reduce(x) == 3).all()

    Job(2).run(body)


def test_numbers_and_scalars_give_new_values():
    def body(group):
        r = group.rank
        cases = [
            (group.all_reduce(r + 1), 3),
            (group.all_reduce(r + 1, "avg"), 1.5),
            (group.all_reduce(r + 0.25, "max"), 1.25),
            (group.all_reduce(r == 0, "band"), False),
            (group.all_reduce(1j, "prod", async_op=True).wait(), -1 + 0j),
            (group.broadcast(2**62 + r, 1), 2**62 + 1),
            (group.all_reduce(np.float32(r)), np.float32(1)),
            (group.all_reduce(np.float64(r)), np.float64(1)),
            (group.reduce(5, 1), 10 if r else None),
        ]
        for result, expected in cases:
            assert (type(result), result) == (type(expected), expected)
        assert_same(group.all_gather(float(r)), np.array([0.0, 1.0]))

    Job(2).run(body)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def test_buffer_protocol_and_dlpack_work_in_place():
    def body(group):
        for x in (array.array("i", [1, 2]), bytearray([1, 2]), (ctypes.c_double * 2)(1, 2)):
            assert group.all_reduce(x) is x
            assert list(x) == [2, 4]
        assert group.all_gather(b"ab").tobytes() == b"abab"
        for producer in (OnlyDLPack, OldDLPack):
            base = np.ones((3, 4), np.int16)
            group.all_reduce(producer(base[:, 1]))
            assert base.tolist() == [[1, 2, 1, 1]] * 3
        base.flags.writeable = False
        with raises(ValueError, "read-only"):
            group.all_reduce(OnlyDLPack(base))

    Job(2).run(body)


def test_ml_dtypes():
    def body(group):
        for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn):
            everyone = group.all_gather(np.full(3, group.rank, dtype))
            assert_same(everyone, np.array([[0] * 3, [1] * 3], dtype))
            assert_same(group.scatter(None if group.rank else everyone), everyone[group.rank])
        with raises(TypeError, "does not apply"):
            group.all_reduce(np.zeros(2, ml_dtypes.float8_e5m2))

    Job(2).run(body)


def test_torch():
    def body(group):
        import torch

        r = group.rank
        names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
        for name, transposed in itertools.product(names.split(), [False, True]):
            values = (torch.arange(6).reshape(2, 3) % 4).to(getattr(torch, name))
            x = values.T.contiguous().T if transposed and r == 0 else values.clone()
            assert group.all_reduce(x) is x
            assert torch.equal(x, values + values)
            everyone = group.all_gather(x)
            assert everyone.dtype == x.dtype
            assert torch.equal(everyone, torch.stack([x, x]))
            assert torch.equal(group.scatter(None if r else everyone), x)
            assert torch.equal(torch.cat(group.all_gather_v(x[: r + 1])), x[[0, 0, 1]])
        x.resize_(100)  # Tensor.numpy() would have frozen its storage.

        weight = torch.nn.Parameter(torch.full((3,), float(r), dtype=torch.bfloat16))
        assert group.broadcast(weight, 1) is weight
        assert weight.tolist() == [1, 1, 1]
        assert weight.requires_grad
        assert group.all_reduce(torch.tensor(1.5), async_op=True).wait().item() == 3
        assert group.all_gather(torch.empty(0, 2)).shape == (2, 0, 2)
        eights = torch.full((2,), float(r)).to(torch.float8_e4m3fn)
        assert group.all_gather(eights).float().tolist() == [[0, 0], [1, 1]]
        mixed = weight.detach() if r else np.ones(3, ml_dtypes.bfloat16)
        assert float(group.all_reduce(mixed)[0]) == 2

        for bad, kind, cause in [
            (torch.ones(1).expand(4), ValueError, "overlap"),
            (torch.ones(2, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
            (torch.ones(2).to_sparse(), TypeError, "dense"),
            (torch.ones(2, device="meta"), ValueError, "meta"),
        ]:
            with raises(kind, cause):
                group.all_reduce(bad)
        group.barrier()

    Job(2).run(body)


def test_jax():
    def body(group):
        import jax
        import jax.numpy as jnp

        for dtype in (jnp.float32, jnp.bfloat16, jnp.int32):
            x = jnp.full((2, 3), group.rank + 1, dtype)
            results = [
                (group.all_reduce(x), [[3] * 3] * 2),
                (group.broadcast(x.T, 1, async_op=True).wait(), [[2] * 2] * 3),
                (group.all_gather(x[0]), [[1] * 3, [2] * 3]),
                (group.scatter(None if group.rank else x), [1] * 3),
            ]
            for result, expected in results:
                assert isinstance(result, jax.Array)
                assert (result.dtype, result.tolist()) == (dtype, expected)
            assert (x == group.rank + 1).all()
        with raises(TypeError, "cannot be written"):
            group.recv(x)

    Job(2).run(body)


def test_read_only_arrays_serve_as_inputs():
    def body(group):
        x = np.broadcast_to(np.float32(group.rank + 1), (4,))
        assert group.all_reduce(x, out=np.empty(4, np.float32)).tolist() == [3] * 4
        assert group.broadcast(x.copy() if group.rank else x, 0).tolist() == [1] * 4
        group.reduce(x if group.rank else x.copy(), 0)

    Job(2).run(body)


def test_a_bad_argument_on_all_ranks_sends_nothing():
    x = np.zeros(4)
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(9), (3, 3), (8, 8))
    cases = [
        (lambda: rw.all_gather([1, 2]), TypeError, "not list"),
        (lambda: rw.all_reduce(None), TypeError, "not NoneType"),
        (lambda: rw.broadcast("text"), TypeError, "broadcast_object"),
        (lambda: rw.all_gather(np.array([{}])), TypeError, "object"),
        (lambda: rw.all_gather(np.zeros(1, "f4,O")), TypeError, "pointers"),
        (lambda: rw.all_reduce(np.ma.array([1], mask=[True])), TypeError, "mask"),
        (lambda: rw.all_reduce(np.broadcast_to(1.0, (3,))), ValueError, "read-only"),
        (lambda: rw.all_reduce(overlapping), ValueError, "overlap"),
        (lambda: rw.all_reduce(2**64), ValueError, "64 bits"),
        (lambda: rw.all_reduce(x, "mean"), ValueError, "avg"),
        (lambda: rw.all_reduce(x, np.add), TypeError, "op must be"),
        (lambda: rw.all_reduce(x, out=np.zeros(5)), ValueError, "5"),
        (lambda: rw.all_reduce(x, out=np.zeros(4, int)), TypeError, "int64"),
        (lambda: rw.all_reduce(x, out=1.0), TypeError, "out is a float"),
        (lambda: rw.all_reduce(x, group="world"), TypeError, "group must be"),
        (lambda: rw.all_gather(x, out=np.zeros(4)), ValueError, "needs 8"),
        (lambda: rw.broadcast(x, 2), ValueError, "src is 2"),
        (lambda: rw.broadcast(x, 1.0), TypeError, "src must be an integer"),
        (lambda: rw.broadcast(x, 1, out=np.zeros(5)), ValueError, "5"),
        (lambda: rw.reduce(x, -1), ValueError, "dst is -1"),
        (lambda: rw.gather(x, 2**40), ValueError, "out of range"),
        (lambda: rw.scatter(np.zeros(3), rw.get_rank()), ValueError, "does not divide"),
        (lambda: rw.reduce_scatter(np.zeros((3, 2))), ValueError, "does not divide"),
        (lambda: rw.all_to_all(1.0), ValueError, "does not divide"),
        (lambda: rw.all_gather_v(1.0), ValueError, "dimension"),
        (lambda: rw.all_to_all_v([x]), ValueError, "1 parts for 2 ranks"),
        (lambda: rw.all_to_all_v([x, x[None]]), ValueError, "first dimension only"),
        (lambda: rw.all_to_all_v([x, x.astype(int)]), TypeError, "int64"),
        (lambda: rw.scatter_object([1], rw.get_rank()), ValueError, "2 ranks"),
        (lambda: rw.send(x, 1 - rw.get_rank(), tag="a"), TypeError, "tag"),
        (lambda: rw.recv(x, -1), ValueError, "ANY_SOURCE"),
        (lambda: rw.recv(0.0), TypeError, "cannot be written"),
        (lambda: rw.batch_p2p([("put", x, 1)]), ValueError, "put"),
        (lambda: rw.split("red"), TypeError, "color"),
    ]

    def body(group):
        for call, kind, cause in cases:
            with raises(kind, cause):
                call()
        assert group.all_reduce(1) == 2

    Job(2).run(body)
