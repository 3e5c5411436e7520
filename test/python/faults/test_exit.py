"""Calls that were started, and that the program leaves behind when it ends."""

import pytest

from jobs import Job


@pytest.mark.parametrize("call", ["broadcast", "isend"])
def test_a_plain_exit_finishes_the_started_calls(backend, call):
    outcomes = Job(2, backend).scripts(f"""
        group = rw.init_process_group()
        x = np.full(100_000, 1.0 - group.rank)
        if group.rank == 0:
            group.isend(x, 1) if "{call}" == "isend" else group.broadcast(x, async_op=True)
        else:
            time.sleep(1)
            group.recv(x, 0) if "{call}" == "isend" else group.broadcast(x)
            print(x.sum())
    """)
    assert outcomes == [(0, "", ""), (0, "100000.0\n", "")]


@pytest.mark.parametrize(
    "last_calls",
    [
        "group.isend(np.ones(100_000), (group.rank + 1) % 3)",
        "groups[group.rank].barrier(async_op=True)",
    ],
)
def test_ranks_that_exit_do_not_wait_for_each_other(last_calls):
    outcomes = Job(3).scripts(f"""
        group = rw.init_process_group()
        groups = [group.split(0) for _ in range(3)]
        {last_calls}
    """)
    assert outcomes == [(0, "", "")] * 3
