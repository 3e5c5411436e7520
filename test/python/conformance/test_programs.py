"""Whole programs: every rank gets NumPy's results, or an error that names the odd rank."""

import numpy as np
import pytest

import rankwise as rw
from jobs import BACKENDS, Job
from random_programs import DEVIATIONS, Program

CASES = [
    (seed, deviation, BACKENDS[seed % len(BACKENDS)] if seed % 2 else "shm")
    for seed, deviation in enumerate([None, *DEVIATIONS] * 10)
]


def assert_equal(actual, expected, where):
    if isinstance(expected, np.ndarray):
        assert actual.dtype.newbyteorder("=") == expected.dtype, where
        assert actual.shape in (expected.shape, (expected.size,)), where
        assert np.array_equal(actual.reshape(expected.shape), expected), where
    elif expected is None:
        assert actual is None, where
    else:
        for one, other in zip(actual, expected, strict=True):
            assert_equal(one, other, where)


def run(program, world):
    """Returns the steps that gave a result, each of them checked, and the error that ended them."""
    finished, started = [], []

    def finish_oldest():
        index, step, rank, result = started.pop(0)
        assert_equal(result(), step.expected(rank), f"step {index}: {step}")
        finished.append(index)

    groups = [world, *(world.new_group(members) for members in program.groups[1:])]
    world.barrier()
    try:
        for index, usual in enumerate(program.steps):
            if world.rank not in usual.takers():
                continue
            deviates = (index, world.rank) == (program.odd, program.deviant)
            if deviates and program.deviation == "leaving":
                break
            step, x, async_op = program.call_of(index, world.rank)
            group = groups[step.group]
            if deviates and program.deviation == "refusal":
                with pytest.raises(TypeError):
                    step.start(group, x, async_op)
                continue
            started.append((index, step, group.rank, step.start(group, x, async_op)))
            while len(started) > (3 if async_op else 1):
                finish_oldest()
        while started:
            finish_oldest()
    except rw.Error as error:
        return finished, (type(error), error.ranks, str(error)), groups
    return finished, None, groups


@pytest.mark.parametrize(("seed", "deviation", "backend"), CASES)
def test_a_program(seed, deviation, backend):
    program = Program(seed, deviation)

    def body(rank):
        world = rw.init_process_group()
        finished, error, _groups = run(program, world)
        world._handle.close(error is None)
        return finished, error

    outcomes = Job(program.size, backend).spawn(body)
    for rank, (finished, error) in enumerate(outcomes):
        if deviation is None:
            assert error is None
            assert finished == [i for i, step in enumerate(program.steps) if rank in step.takers()]
            continue
        odd = program.steps[program.odd]
        sends = odd.kind == "message" and rank == odd.takers()[0]
        if rank in odd.takers() and not sends:
            assert program.odd not in finished
            assert error is not None or rank == program.deviant
        if error is None:
            continue
        kind, ranks, text = error
        assert kind in (rw.MismatchError, rw.PeerLostError), text
        assert f"rank {program.deviant} (" in text
        # Of a message's two ends, nothing tells which one is right.
        suspects = odd.takers() if odd.kind == "message" else [program.deviant]
        assert len(ranks) == 1 and ranks[0] in suspects, text
