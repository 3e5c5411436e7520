"""A group's record of its calls, and the trace that merges the ranks."""

import json
import threading
import time

import numpy as np

import rankwise as rw
from jobs import Job, Launched, context, die, eventually, raises


def test_calls_are_recorded_with_their_times(backend):
    def body(group):
        before = time.time()
        group.all_reduce(np.zeros(3, np.float32), "max")
        if group.rank == 0:
            group.recv(np.zeros(2), 1, tag=7)
        else:
            time.sleep(0.3)
            group.send(np.zeros(2), 0, tag=7)
        group.broadcast(np.zeros(5, np.int8), 1, async_op=True).wait()
        after = time.time()
        history = group.history()
        assert {call.state for call in history} == {"done"}
        assert before - 0.05 < history[0].start < history[-1].start < after + 0.05
        assert 0.25 < history[2].start - history[0].start < after - before + 0.05
        return [(call.number, call.call) for call in history]

    first, last = (1, "all_reduce(float32[3], max)"), (2, "broadcast(int8[5], src=1)")
    assert Job(2, backend).run(body) == [
        [first, (None, "recv(float64[2], src=1, tag=7)"), last],
        [first, (None, "send(float64[2], dst=0, tag=7)"), last],
    ]


def test_it_is_bounded_and_keeps_a_message_that_hangs():
    with rw.Group() as group:
        group.irecv(np.zeros(1), tag=99)
        for _ in range(3000):
            group.barrier()
            group.send(np.zeros(1), 0)
            group.recv(np.zeros(1), 0)
        history = group.history()
        assert len(history) == 2048
        assert [call.number for call in history if call.number] == list(range(1977, 3001))
        assert ("tag=99" in history[0].call, history[0].state) == (True, "running")


def test_it_shows_the_running_call_and_outlasts_a_failure(backend):
    def body(group):
        def abort_once_it_runs():
            eventually(lambda: [call.state for call in group.history()] == ["done", "running"])
            group.abort()

        with raises(rw.AbortedError):
            group.barrier()
            if group.rank == 1:
                group.recv(np.zeros(1))
            threading.Thread(target=abort_once_it_runs).start()
            group.all_gather(1)
        group.close()
        return [call.state for call in group.history()]

    assert Job(2, backend).run(body)[0] == ["done", "failed"]


def test_a_trace_merges_the_ranks_while_they_are_blocked(backend, tmp_path):
    def body(world):
        pair = world.new_group([1, 2])
        if pair is not None:
            pair.all_reduce(np.zeros(4))
            pair.send_object("hello", 1) if pair.rank == 0 else pair.recv_object()
        world.barrier()
        if world.rank == 0:
            world.export_trace(tmp_path / "trace.json")
        world.barrier()
        return pair and pair.id

    pair = Job(3, backend).run(body)[1]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [names[rank].split(" (")[0] for rank in range(3)] == ["rank 0", "rank 1", "rank 2"]
    sums = [e for e in events if e["name"] == "all_reduce(float64[4], sum)"]
    assert [(e["ph"], e["pid"], e["cat"]) for e in sums] == [("X", 1, pair), ("X", 2, pair)]
    # A collective cannot end on one rank before it has begun on the other.
    assert max(e["ts"] for e in sums) < min(e["ts"] + e["dur"] for e in sums) + 1000
    assert sum(e["ph"] == "b" for e in events) == sum(e["ph"] == "e" for e in events) > 0


def check_trace_format(events):
    """The rules of the Trace Event Format for the four kinds of event that a trace has."""
    open_slices, free_from = {}, {}
    for event in events:
        assert type(event["name"]) is str and type(event["pid"]) is type(event["tid"]) is int
        if event["ph"] == "M":
            assert event["name"] in ("process_name", "thread_name") and event["args"]["name"]
            continue
        assert event["ts"] >= 0 and event["cat"]
        if event["ph"] == "X":  # Slices of one track must nest or lie apart. Times are rounded.
            track = event["pid"], event["tid"]
            assert event["dur"] >= 0 and event["ts"] >= free_from.get(track, 0) - 0.002
            free_from[track] = event["ts"] + event["dur"]
            continue
        key = event["pid"], event["cat"], event["id2"]["local"], event["name"]
        if event["ph"] == "b":
            assert open_slices.setdefault(key, event) is event
        else:
            assert event["ph"] == "e" and open_slices.pop(key)["ts"] <= event["ts"]
    assert not open_slices


def test_a_trace_follows_its_format_and_keeps_names_whole(tmp_path):
    dtype = np.dtype([('größe "😀"\\', "f4")])

    def body(group):
        for _ in range(50):
            works = [group.irecv(np.zeros(1), 1 - group.rank), group.barrier(async_op=True)]
            group.all_gather(np.zeros(2, dtype))
            group.send(np.zeros(1), 1 - group.rank)
            assert [work.wait() for work in works] == [1 - group.rank, None]
        if group.rank == 0:
            group.export_trace(tmp_path / "trace.json")
        group.barrier()

    Job(2).run(body)
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    check_trace_format(events)
    assert sum(event["name"] == f"all_gather({dtype}[2])" for event in events) == 100


def test_a_trace_after_a_loss(tmp_path):
    written = context.Event()

    def body(group):
        with raises(rw.PeerLostError):
            group.barrier()
            die() if group.rank == 1 else group.barrier()
        if group.rank == 0:
            with raises(OSError, "missing"):
                group.export_trace(tmp_path / "missing" / "trace.json")
            group.export_trace(str(tmp_path / "trace.json"))
            written.set()
        assert written.wait(60)

    Launched(3).run(body, killed=[1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {e["pid"] for e in events if e["ph"] == "X"} >= {0}
    [lost] = [e["pid"] for e in events if "was lost" in e["args"].get("name", "")]
    assert lost == 1
