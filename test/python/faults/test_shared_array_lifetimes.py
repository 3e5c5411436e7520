"""Who can read and write an array from Group.empty, for how long, and what a failure does to it."""

import gc
import mmap
import os
import pickle
import re
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, Launched, die, raises

SIZE = 8 << 20


def mappings():
    """The permissions, the size and the resident bytes of each mapping of a shared array."""
    pattern = r"^\w+-\w+ (\S+) .*memfd:rankwise-array.*\nSize: +(\d+)(?:.*\n)+?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return [(mode, int(size) << 10, int(resident) << 10) for mode, size, resident in found]


def bytes_read_from_peers():
    return sum(resident for mode, _, resident in mappings() if mode == "r--s")


CALLS = {
    "all_reduce": lambda group, x: group.all_reduce(x),
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "all_gather": lambda group, x: group.all_gather(x),
    "all_to_all": lambda group, x: group.all_to_all(x),
    "broadcast": lambda group, x: group.broadcast(x, 0),
    "send": lambda group, x: (
        group.rank in (0, 2) and (group.recv if group.rank else group.send)(x, 2 - group.rank)
    ),
}


@pytest.mark.parametrize("backend", ["shm", "shm+tcp"])
@pytest.mark.parametrize("name", CALLS)
def test_a_peer_reads_a_slice_where_it_lies_and_cannot_write_it(backend, name):
    def body(group):
        x = group.empty((5, SIZE // 4), np.uint8)
        x[...] = 1
        assert bytes_read_from_peers() == 0
        group.barrier()
        CALLS[name](group, x[1:])
        assert sum(size for mode, size, _ in mappings() if "w" in mode) == x.nbytes + mmap.PAGESIZE
        return group.all_gather(bytes_read_from_peers())

    assert Job(4, backend).run(body)[0][2] >= SIZE // 8  # Ranks 0 and 2 share a host.


def test_the_memory_goes_with_its_last_view():
    def body(group):
        descriptors = len(os.listdir("/proc/self/fd"))
        x = group.empty(SIZE, np.uint8)
        x[...] = group.rank
        view = x[1:]
        del x
        assert (group.broadcast(view, 0) == 0).all()
        if group.rank == 0:
            del view
        group.barrier()
        # The peer's mapping has lost the pages that it read, and its own are whole.
        assert bytes_read_from_peers() == 0
        assert group.rank == 0 or not view.any()
        for _ in range(50):
            group.empty(SIZE // 8, np.uint8)
        assert len(mappings()) <= 4 * 4
        assert len(os.listdir("/proc/self/fd")) == descriptors

    Job(2).run(body)


def test_it_outlives_its_group_and_serves_any_other():
    def body(world):
        with world.new_group([0, 1]) as group:
            x = group.empty(SIZE // 8)
            x[...] = 1
            assert (world.all_reduce(x) == 2).all()
        assert (world.all_reduce(x) == 4).all()
        assert (pickle.loads(pickle.dumps(x)) == 4).all()
        del x
        gc.collect()
        assert mappings() == []

    Job(2).run(body)


def test_neither_a_forked_child_nor_its_parent_frees_it_for_the_other():
    def body(group):
        arrays = [group.empty(SIZE, np.uint8) for _ in range(2)]
        for each in range(2):
            arrays[each][...] = 7
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            del arrays[0]
            os._exit(int(arrays[0].min()))
        del arrays[1]
        os.write(writer, b".")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == arrays[0].min() == 7

    Job(2).run(body)


def test_a_peers_death_is_named_and_leaves_the_array_usable():
    def body(group):
        x = group.empty(SIZE // 8)
        if group.rank == 1:
            signal.signal(signal.SIGALRM, lambda *_: die())
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        with raises(rw.PeerLostError, ranks=[1]):
            while True:
                x[...] = 1
                assert (group.all_reduce(x) == 3).all()
        with group.shrink() as rest:
            x[...] = 1
            assert (rest.all_reduce(x) == 2).all()

    Launched(3).run(body, killed=[1])


@pytest.mark.parametrize("name", ["broadcast", "send"])
def test_a_reader_fails_if_the_owner_has_given_up_and_rewritten_the_array(name):
    """The reader is stopped in mid-copy. It may go on before it has heard of the failure."""

    def body(group):
        pid = group.all_gather_object(os.getpid())[1]
        x = group.empty(256 << 20, np.uint8) if group.rank == 0 else group.empty(0)
        if group.rank == 1:
            out = np.zeros(256 << 20, np.uint8)
            with raises(rw.TimeoutError):
                group.broadcast(out, 0) if name == "broadcast" else group.recv(out, 0)
            return
        x[...] = 1
        before = Path(f"/proc/{pid}/statm").read_text().split()[2]
        group.timeout = 0.3
        work = group.broadcast(x, 0, async_op=True) if name == "broadcast" else group.isend(x, 1)
        while int(Path(f"/proc/{pid}/statm").read_text().split()[2]) < int(before) + 1024:
            pass
        os.kill(pid, signal.SIGSTOP)
        try:
            with raises(rw.TimeoutError, ranks=[1]):
                work.wait()
            x[...] = 2
        finally:
            os.kill(pid, signal.SIGCONT)

    Launched(2).run(body)


@pytest.mark.parametrize("backend", ["shm", "shm+tcp"])
def test_a_rank_that_makes_another_call_is_named(backend):
    def body(group):
        x = group.empty(SIZE // 8)
        with raises(rw.MismatchError, "empty()", "all_reduce", ranks=[1]):
            group.all_reduce(x) if group.rank == 1 else group.empty(4)

    Job(3, backend).run(body)


def test_arrays_of_different_lengths_are_a_mismatch_and_stay_untouched():
    def body(group):
        x = group.empty(SIZE // 8 if group.rank else 10)
        x[...] = 1
        with raises(rw.MismatchError, ranks=[0]):
            group.all_reduce(x)
        assert (x == 1).all()

    Job(3).run(body)


@pytest.mark.parametrize("backend", ["shm", "shm+tcp"])
def test_a_rank_without_room_fails_the_call_everywhere(backend):
    def body(group):
        group.barrier()
        if group.rank == 2:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
            resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
        with raises(rw.Error, "shared memory", "ulimit -v"):
            group.empty(256 << 20 if group.rank == 2 else 1, np.uint8)

    Launched(3, backend).run(body)


def test_ranks_that_together_ask_for_more_than_the_host_has_get_an_error():
    text = Path("/proc/meminfo").read_text()
    free = sum(map(int, re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", text))) << 10

    def body(group):
        with raises(rw.Error, "bytes together"):
            group.empty(free // 2, np.uint8)

    Launched(4).run(body)
