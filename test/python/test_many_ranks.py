"""More ranks than read each other's flags, so that their steps go through the tree."""

import re
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import rankwise
from jobs import Job, Launched, die, raises

MANY = 19


def shared_bytes():
    [(start, end)] = re.findall(
        r"^(\w+)-(\w+) .*memfd:rankwise", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    return int(end, 16) - int(start, 16)


def test_every_call_on_64_ranks():
    flags = ["-C", "all", "-b", "4", "-e", "1M", "-f", "8", "-n", "2", "-w", "0", "--batches", "1"]
    stdout = rankwise("bench", "--ranks", 64, *flags).stdout
    assert "64 ranks" in stdout
    assert "Wrong values: 0 OK" in stdout


@pytest.mark.parametrize("size", [2, 64])
def test_shared_memory_is_bounded_and_sums_go_in_rank_order(size):
    def body(group):
        before = shared_bytes()
        for count in (1, 40, 3000, 200_000):
            rows = np.random.default_rng(count).normal(size=(size, min(count, 1000)))
            rows = rows.astype(np.float32)
            total = group.all_reduce(np.resize(rows[group.rank], count))
            assert total.tobytes() == np.resize(np.cumsum(rows, axis=0)[-1], count).tobytes()
        assert shared_bytes() == before <= size * 3.5 * 2**20

    Job(size).run(body)


@pytest.mark.parametrize(("backend", "size", "odd"), [("shm", MANY, 18), ("shm+tcp", 36, 2)])
def test_a_mismatch_is_found(backend, size, odd):
    def body(group):
        group.barrier()
        x = np.ones(5 if group.rank == odd else 4)
        with raises(rw.MismatchError, "float64[5]", ranks=[odd]):
            group.all_reduce(x)
        assert x.sum() == len(x)

    Launched(size, backend).run(body)


def test_a_death_is_named_and_the_rest_go_on():
    def body(group):
        group.barrier()
        if group.rank == 9:
            die()
        with raises(rw.PeerLostError, ranks=[9]):
            while True:
                group.barrier()
        with group.shrink() as rest:
            assert rest.all_reduce(1) == MANY - 1

    Launched(MANY).run(body, killed=[9])
