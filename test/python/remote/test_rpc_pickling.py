"""What an RPC carries: arrays, tensors, functions and exceptions, up to the size limit."""

import dataclasses
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from jobs import Job, raises
from rankwise import rpc
from rpc_workers import run, same


def test_arrays_of_every_kind():
    grid = np.arange(120_000).reshape(300, 400)
    frozen = grid.copy()
    frozen.flags.writeable = False
    arrays = [grid, grid.T, grid[::2, ::-3], grid[:0], grid[0, 0, ...], frozen, grid[0, ::2]]
    arrays += [grid.astype(each) for each in (">i2", "M8[s]", "U3", ml_dtypes.bfloat16, object)]
    arrays += [np.ones(3, "i1,f8"), np.broadcast_to(1.5, (4, 5)), np.ma.masked_equal([1, 2], 1)]

    def body(rank):
        for sent, got in zip(arrays, rpc.rpc_sync(f"w{1 - rank}", same, (arrays,)), strict=True):
            assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
            assert got.flags.writeable and got.flags.aligned and got.tolist() == sent.tolist()
        many = [np.full(40, n) for n in range(3000)]
        assert np.array_equal(rpc.rpc_sync("w0", same, (many,)), many)
        assert rpc.rpc_sync("w0", lambda a, b: a is b, (grid, grid))

    run(2, body)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_an_array_is_not_copied_into_the_pickle(dtype):
    def body(_):
        x = np.ones(8 << 20, dtype)
        tracemalloc.start()
        back = rpc.rpc_sync("w0", same, (x,))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20 and np.array_equal(back, x)

    run(1, body)


def test_arguments_may_be_changed_as_soon_as_the_call_has_started():
    def body(rank):
        for size in (10, 4 << 20):
            x, futures = np.zeros(size), []
            for _ in range(4):
                futures.append(rpc.rpc_async(f"w{1 - rank}", lambda x: (x.min(), x.max()), (x,)))
                x += 1
            assert [each.result() for each in futures] == [(n, n) for n in range(4)]

    run(2, body)


@pytest.mark.slow
def test_a_message_of_over_2_gib():
    def body(rank):
        if rank == 0:
            x = np.zeros((2 << 30) + 4096, np.uint8)
            x[-1] = 7
            assert rpc.rpc_sync("w1", lambda x: (x.size, x[-1]), (x,)) == (x.size, 7)

    run(2, body)


def test_the_least_limit_holds_for_requests_and_replies():
    def body(group):
        with rpc.init_rpc(f"w{group.rank}", max_message_bytes=[1000, 1 << 30][group.rank]):
            with raises(ValueError, "max_message_bytes is 1000"):
                rpc.rpc_async("w1", same, (np.ones(200),))
            with raises(ValueError, "max_message_bytes is 1000", '"w1"'):
                rpc.rpc_sync("w1", bytes, (2000,))
            assert rpc.rpc_sync("w1", bytes, (900,)) == bytes(900)

    Job(2).run(body)


class Coded(Exception):
    def __init__(self, code, *, detail=None):
        super().__init__(f"code {code}")
        self.code, self.detail = code, detail


@dataclasses.dataclass
class Worded(Exception):
    word: str

    def __str__(self):
        return f"<{self.word}>"


def test_an_exception_keeps_its_type_and_says_where_it_was_raised():
    def raised(make):
        def deep_in_the_handler():
            raise make()

        error = rpc.rpc_async("w1", deep_in_the_handler).exception()
        told = f"{error}{error.__cause__ or ''}"
        assert told.count('On worker "w1"') == 1 and "in deep_in_the_handler" in told
        return error

    def body(_):
        error = raised(lambda: ValueError("no good"))
        assert type(error) is ValueError and str(error).startswith("no good\n")
        assert raised(lambda: KeyError("key")).args == ("key",)
        error = raised(lambda: FileNotFoundError(2, "gone", "x.txt"))
        assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "x.txt")
        error = raised(lambda: Coded(5))
        assert (type(error), error.code, str(error)[:7]) == (Coded, 5, "code 5\n")
        assert type(raised(lambda: Coded(5, detail=threading.Lock()))) is Coded
        assert str(raised(lambda: Worded("a"))) == "<a>"
        assert type(raised(lambda: ValueError("x" * 5_000_000))) is ValueError
        assert type(raised(SystemExit)) is rpc.RemoteError
        with raises(TypeError, "pickle", '"w1"'):
            rpc.rpc_sync("w1", threading.Lock)
        with raises(ZeroDivisionError, '"w0"', '"w1"'):
            rpc.rpc_sync("w0", rpc.rpc_sync, ("w1", lambda: 1 / 0))

    run(2, body)


def test_what_the_script_has_defined_on_both_workers_runs_on_the_callees_globals():
    outcomes = Job(2).scripts("""
        from rankwise import rpc
        rank = rw.init_process_group().rank
        table = {}
        def store(key): table[key] = rank
        class Box:
            def rank(self): return rank
        if rank == 0:
            def differs(): return "caller's"
        else:
            def differs(): return "callee's"
        with rpc.init_rpc(f"w{rank}"):
            if rank == 0:
                def late(): return rank
                class Late:
                    def rank(self): return rank
                rpc.rpc_sync("w1", store, ("a",))
                rpc.rpc_sync("w1", lambda: store("b"))
                print([rpc.rpc_sync("w1", f) for f in (Box().rank, late, lambda: rank, differs)])
                def store(): return "redefined"
                assert rpc.rpc_sync("w1", store) == "redefined"
                back = rpc.rpc_sync("w1", Late)
                rank = 7
                print(type(back) is Late, back.rank())
        print(table)
    """)
    assert outcomes == [
        (0, '[1, 0, 0, "caller\'s"]\nTrue 7\n{}\n', ""),
        (0, "{'a': 1, 'b': 1}\n", ""),
    ]


def test_functions_that_differ_only_in_a_nested_constant_are_not_taken_for_the_same():
    outcomes = Job(2).scripts("""
        from rankwise import rpc
        rank = rw.init_process_group().rank
        exec(f"def in_a_tuple(): return (0, {rank})")
        exec(f"def in_a_lambda(): return (lambda: {rank})()")
        exec(f"def in_bytes(): return b'{rank}'")
        with rpc.init_rpc(f"w{rank}"):
            print([rpc.rpc_sync("w1", f) for f in (in_a_tuple, in_a_lambda, in_bytes)])
    """)
    assert outcomes[0] == (0, "[(0, 0), 0, b'0']\n", "")


def test_tensors_and_jax_arrays():
    (outcome,) = Job(1).scripts("""
        import tracemalloc, jax.numpy as jnp, torch
        from rankwise import rpc
        rw.init_process_group()
        rpc.init_rpc("w")
        echo = lambda x: rpc.rpc_sync("w", lambda x: x, (x,))
        grid = torch.arange(24.0).reshape(4, 6)
        for x in [grid, grid.T, grid[1, 2], grid[:0], grid[:1, ::6], grid.bfloat16(), grid > 5,
                  (grid * 1j).conj(), torch.nn.Parameter(grid), grid.clone().requires_grad_() * 2,
                  grid.to_sparse(), grid.to(torch.float8_e4m3fn)]:
            y = echo(x)
            assert (type(y), y.dtype, y.requires_grad) == (type(x), x.dtype, x.requires_grad)
            assert y.is_leaf and y.to_dense().tolist() == x.to_dense().tolist()
        grid.resize_(100)
        (freed := torch.ones(9)).untyped_storage().resize_(0)
        try: sys.exit(f"a tensor without memory arrived as {echo(freed)}")
        except TypeError as error: assert "freed" in str(error)
        image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        assert echo(image).stride() == image.stride() and torch.equal(echo(image), image)
        assert torch.equal(echo(model := torch.nn.Linear(3, 2)).weight, model.weight)
        for big in (torch.ones(8 << 20), jnp.ones(8 << 20)):
            echo(big[:1])
            tracemalloc.start()
            back = echo(big)
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
            tracemalloc.stop()
            assert type(back) is type(big) and (back == big).all()
    """)
    assert outcome[0] == 0, outcome[2]
