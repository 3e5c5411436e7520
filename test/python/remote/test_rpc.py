import builtins
import concurrent.futures
import dataclasses
import subprocess
import threading
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE, compiled
from jobs import Job, eventually, raises
from rankwise import rpc


def run(size, body, backend="auto", **options):
    """`body(rank)` on workers "w0", "w1" and so on, whose `builtins.here` their handlers share."""

    def as_worker(group):
        builtins.here = {"gate": threading.Event(), "seen": [], "group": group}
        with rpc.init_rpc(f"w{group.rank}", **options):
            return body(group.rank)

    return Job(size, backend).run(as_worker)


def same(value):
    return value


def note(value):
    builtins.here["seen"].append(value)


def wait_at_gate(*_):
    return builtins.here["gate"].wait(60)


def open_gate():
    builtins.here["gate"].set()


@pytest.mark.parametrize("size", [1, 3])
def test_everyone_calls_everyone(size, backend):
    def body(rank):
        names = rpc.worker_names()
        assert names == [f"w{each}" for each in range(size)]
        assert [rpc.rpc_sync(to, rw.get_rank) for to in names] == list(range(size))
        futures = [rpc.rpc_async(to, lambda a, *, b: a + b + rank, [1], {"b": 2}) for to in names]
        assert isinstance(futures[0], concurrent.futures.Future) and not futures[0].cancel()
        assert len(concurrent.futures.wait(futures).done) == size
        assert [each.result() for each in futures] == [3 + rank] * size

    run(size, body, backend)


def test_names():
    names = ["ünï 名前 😀", "a\0b", " \ud800"]

    def body(group):
        with raises(ValueError, "ranks 0, 2", 'duplicate name "a"'):
            rpc.init_rpc("aba"[group.rank])
        with raises(ValueError, "rank 1 gave an empty name"):
            rpc.init_rpc(["a", "", "b"][group.rank])
        with raises(rw.Error, "call init_rpc() first"):
            rpc.worker_names()
        for _ in range(2):
            rpc.init_rpc(names[group.rank])
            assert [rpc.rpc_sync(to, rw.get_rank) for to in rpc.worker_names()] == [0, 1, 2]
            assert rpc.worker_names() == names
            with raises(ValueError, 'no worker "c"', names[0]):
                rpc.rpc_async("c", print)
            with raises(rw.Error, "running already"):
                rpc.init_rpc("again")
            rpc.join_rpc()

    Job(3).run(body)


@pytest.mark.parametrize(
    ("bad", "kind"),
    [({"name": 1}, TypeError), ({"threads": 0}, ValueError), ({"timeout": -1}, ValueError)],
)
def test_the_others_are_told_when_one_rank_cannot_start(bad, kind):
    def body(group):
        with raises(kind):
            rpc.init_rpc(**{"name": "w", **bad})
        assert group.all_reduce(1) == 2
        if group.rank == 1:
            with raises(kind):
                rpc.init_rpc(**{"name": "w1", **bad})
        with raises(rw.MismatchError, *bad, ranks=[1]):
            group.all_gather_object("something else") if group.rank else rpc.init_rpc("w0")

    Job(2).run(body)


def test_handlers_whose_collectives_overlap_get_an_error():
    def add_up(value):
        return {rw.all_reduce(value) for _ in range(2000)}

    def body(rank):
        futures = [rpc.rpc_async(f"w{rank}", add_up, (value,)) for value in (1.0, 1000.0)]
        for future in futures:
            with raises(rw.MismatchError):
                future.result()

    run(2, body)


def test_bad_arguments_send_nothing():
    def body(_):
        with raises(TypeError, "args must be a tuple"):
            rpc.rpc_sync("w0", note, np.ones(1))
        with raises(TypeError, "fn must be callable"):
            rpc.rpc_async("w0", 3)
        with raises(TypeError, "pickle"):
            rpc.rpc_async("w0", note, (threading.Lock(),))
        with raises(ValueError, "timeout"):
            rpc.rpc_async("w0", note, (1,), timeout=-1)
        rpc.sync_rpc()
        assert builtins.here["seen"] == []

    run(1, body)


def test_on_a_subgroup():
    def body(group):
        with rpc.init_rpc(f"w{group.rank}", group=group.split(group.rank % 2)):
            return [rpc.rpc_sync(to, rw.get_rank) for to in rpc.worker_names()]

    assert Job(4).run(body) == [[0, 2], [1, 3]] * 2


def test_calls_are_served_while_the_callee_computes_or_waits_in_a_collective():
    def body(rank):
        if rank == 1:
            while not builtins.here["gate"].is_set():
                sum(range(1000))
        else:
            rpc.rpc_sync("w1", open_gate)
            history = lambda: builtins.here["group"].history()[-1].state  # noqa: E731
            eventually(lambda: rpc.rpc_sync("w1", history) == "running")
        assert rw.all_reduce(1) == 2

    run(2, body)


def test_many_threads_each_get_their_own_answers():
    def body(rank):
        def calls(start):
            numbers = range(start, start + 100)
            return [rpc.rpc_sync(f"w{n % 2}", same, (n,)) for n in numbers] == list(numbers)

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert all(pool.map(calls, range(rank, 8000, 1000)))

    run(2, body)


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


def test_a_call_that_times_out_runs_once_and_sync_waits_for_it():
    def body(rank):
        if rank == 0:
            late = lambda: note(wait_at_gate() and time.sleep(0.1))  # noqa: E731
            with raises(rw.TimeoutError, '"w1"', "0.05 s", ranks=[1]):
                rpc.rpc_sync("w1", late, timeout=0.05)
            future = rpc.rpc_async("w1", late)
            with raises(concurrent.futures.TimeoutError):
                future.result(0.01)
            assert isinstance(future.exception(), rw.TimeoutError)
            rpc.rpc_sync("w1", open_gate, timeout=60)
        rpc.sync_rpc()
        return builtins.here["seen"]

    assert run(2, body, timeout=0.2) == [[], [None, None]]


def bounce(left):
    if left == 0:
        return 0
    other = f"w{1 - rw.get_rank()}"
    # A wait that the library cannot see.
    done, _ = concurrent.futures.wait([rpc.rpc_async(other, bounce, (left - 1,))])
    return 1 + done.pop().result()


def test_nested_calls_do_not_starve_one_thread():
    def body(_):
        futures = [rpc.rpc_async("w0", bounce, (20,)) for _ in range(10)]
        assert [each.result() for each in futures] == [20] * 10

    run(2, body, threads=1)


def test_endless_recursion_and_a_handler_that_syncs_are_errors():
    def recurse():
        return rpc.rpc_sync("w0", recurse)

    def descend(left):
        return rpc.rpc_sync("w0", descend, (left - 1,)) if left else 1 / 0

    def body(_):
        with raises(ValueError, "nested more than 256 deep"):
            rpc.rpc_sync("w0", recurse)
        assert str(rpc.rpc_async("w0", descend, (5,)).exception()).count("Traceback") == 6
        with raises(rw.Error, "a handler cannot wait for all calls"):
            rpc.rpc_sync("w0", rpc.join_rpc)

    run(1, body)


@pytest.mark.parametrize(("size", "accepted"), [(0, 4096), (64 << 20, 4)])
def test_queues_and_threads_are_bounded(size, accepted):
    def body(rank):
        if rank == 0:
            x = np.zeros(size, np.uint8)
            futures = [rpc.rpc_async("w1", wait_at_gate, (x,)) for _ in range(accepted)]
            with raises(rw.TimeoutError, "was not sent", f"{accepted} earlier", ranks=[1]):
                rpc.rpc_sync("w1", note, (1,), timeout=0.1)
        rw.barrier()
        if rank == 1:
            assert threading.active_count() <= 1 + 3 + 1
            open_gate()
        else:
            assert all(each.result() for each in futures)
        rpc.sync_rpc()
        assert builtins.here["seen"] == []

    run(2, body, threads=3)


def relay(left):
    time.sleep(0.002)
    note(left)
    to = f"w{(rw.get_rank() + 1) % 3}"
    if left % 2:
        rpc.rpc_async(to, relay, (left - 1,))
    elif left:
        later = lambda _: (time.sleep(0.002), rpc.rpc_async(to, relay, (left - 1,)))  # noqa: E731
        rpc.rpc_async(to, time.sleep, (0.002,)).add_done_callback(later)


def test_sync_and_join_wait_for_the_calls_of_handlers_and_callbacks():
    def body(rank):
        for wait in (rpc.sync_rpc, rpc.join_rpc):
            rw.barrier()
            if rank == 0:
                rpc.rpc_async("w0", relay, (29,))
            wait()
            assert len(builtins.here["seen"]) == 10
            builtins.here["seen"].clear()

    run(3, body)


def test_a_server_waits_in_join_beyond_the_groups_timeout():
    def body(group):
        with rpc.init_rpc(f"w{group.rank}", timeout=60):
            group.timeout = 0.1
            if group.rank == 1:
                time.sleep(0.5)
                assert rpc.rpc_sync("w0", same, (1,)) == 1

    Job(2).run(body)


def test_a_callback_may_wait_for_another_call():
    def body(_):
        results = []
        first = rpc.rpc_async("w0", wait_at_gate)
        first.add_done_callback(lambda _: results.append(rpc.rpc_async("w0", same, (2,)).result()))
        open_gate()
        rpc.sync_rpc()
        assert results == [2]

    run(1, body)


def test_named_handlers():
    def body(group):
        rpc.register_handler("upper", bytes.upper)
        rpc.register_handler("size", len)
        with rpc.init_rpc("only"):
            assert rpc.rpc_sync("only", "upper", (bytearray(b"ab"),)) == b"AB"
            with raises(LookupError, 'no handler "lower"'):
                rpc.rpc_sync("only", "lower")
            with raises(TypeError, "result must be bytes"):
                rpc.rpc_sync("only", "size")
            with raises(TypeError, "argument must be bytes"):
                rpc.rpc_sync("only", "upper", ("ab",))

    Job(1).run(body)


IN_CPP = """
#include <rankwise/rankwise.h>
namespace rpc = rankwise::rpc;
int main() {
  rankwise::init_process_group();
  rpc::register_handler("relay", [](auto bytes) { return rpc::rpc_sync("py", "decode", bytes); });
  rpc::init_rpc("c++");
  rpc::join_rpc();
}
"""


def test_cpp_and_python_workers_share_a_job(tmp_path):
    def body(rank):
        if rank == 1:
            return subprocess.run([program], timeout=PATIENCE).returncode
        rpc.register_handler("decode", lambda data: data.decode().upper().encode())
        with rw.init_process_group(), rpc.init_rpc("py"):
            with raises(rpc.RemoteError, 'on worker "c++"', 'On worker "py"', "UnicodeDecodeError"):
                rpc.rpc_sync("c++", "relay", (b"\xff",))
            with raises(rpc.RemoteError, "no Python function"):
                rpc.rpc_sync("c++", print)
            return rpc.rpc_sync("c++", "relay", (b"a\0b",))

    program = compiled(IN_CPP, tmp_path)
    assert Job(2).spawn(body) == [b"A\0B", 0]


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


def test_idle_handler_threads_end():
    def body(_):
        meeting = builtins.here["meeting"] = threading.Barrier(40)
        futures = [rpc.rpc_async("w0", lambda: builtins.here["meeting"].wait()) for _ in range(40)]
        assert sorted(each.result() for each in futures) == list(range(meeting.parties))
        eventually(lambda: threading.active_count() <= 2 + 16)
        rpc.join_rpc()
        eventually(lambda: threading.active_count() == 2)

    run(1, body)
