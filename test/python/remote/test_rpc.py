"""How RPC workers start, serve calls and wait for them."""

import builtins
import concurrent.futures
import subprocess
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE, compiled
from jobs import Job, eventually, raises
from rankwise import rpc
from rpc_workers import run, same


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


def test_idle_handler_threads_end():
    def body(_):
        meeting = builtins.here["meeting"] = threading.Barrier(40)
        futures = [rpc.rpc_async("w0", lambda: builtins.here["meeting"].wait()) for _ in range(40)]
        assert sorted(each.result() for each in futures) == list(range(meeting.parties))
        eventually(lambda: threading.active_count() <= 2 + 16)
        rpc.join_rpc()
        eventually(lambda: threading.active_count() == 2)

    run(1, body)
