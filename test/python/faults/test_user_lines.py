"""Errors say which line of the user's program each rank is at."""

import inspect
import os
import signal

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, hold_the_gil, raises


def line_in(function, offset=1):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset} in {function.__name__}"


def größe_zwei(group, async_op):
    return group.all_reduce(np.ones(2), async_op=async_op)


def size_three(group, async_op):
    return group.all_reduce(np.ones(3), async_op=async_op)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_mismatch_has_the_line_of_each_side(backend, async_op):
    def body(group):
        sides = [
            f"all_reduce(float64[2], sum) at {line_in(größe_zwei)}",
            f"all_reduce(float64[3], sum) at {line_in(size_three)}",
        ]
        with raises(rw.MismatchError, *sides, ranks=[2]):
            (size_three if group.rank == 2 else größe_zwei)(group, async_op).wait()

    Job(3, backend).run(body)


def test_a_timeout_has_the_line_of_a_late_rank_that_holds_the_gil():
    warned = context.Event()

    def body(group):
        group.barrier()
        if group.rank == 1:
            hold_the_gil(3)
            return warned.wait(60)
        group.timeout = 0.3
        with raises(rw.TimeoutError, "Right now rank 1 is at ", "jobs.py:", "in hold_the_gil"):
            group.barrier()
        warned.set()

    Job(2).run(body)


def test_reading_a_stack_leaves_no_trace_in_the_program():
    def body(group):
        children = []
        signal.signal(signal.SIGCHLD, lambda *_: children.append(1))
        with raises(rw.MismatchError, line_in(size_three)):
            (größe_zwei, size_three)[group.rank](group, False)
        with raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        assert children == []

    Job(2).run(body)
