"""Newcomers in the elastic loop."""

import contextlib
import random
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE
from elastic_jobs import Newcomer
from jobs import Job, die, raises
from processes import context
from rankwise._elastic import transfer
from rankwise.elastic import Sampler, State, run


def with_newcomers(job, newcomers, body, killed=()):
    """The newcomers are the last processes. `body` gets the number of its process."""

    def main(number):
        if number >= job.size:
            newcomers[number - job.size].wait()
        rw.init_process_group()
        try:
            return body(number)
        finally:
            rw.destroy_process_group()

    job.newcomers = len(newcomers)
    return job.spawn(main, killed=killed)


@pytest.mark.parametrize(("size", "backend"), [(1, "shm"), (2, "tcp"), (3, "shm+tcp")])
def test_a_newcomer_gets_the_state_and_the_function_is_entered_again(size, backend):
    newcomer = Newcomer()

    def body(number):
        weights, entries = np.full(100_000, -1.0 if number >= size else 0.0), []
        first = rw.get_world_size()

        @run
        def train(state):
            entries.append((state.step, rw.get_world_size()))
            while state.step < 5:
                if state.step == 2 and rw.get_world_size() == size:
                    with contextlib.suppress(Exception):
                        newcomer.admit(state)
                state.weights += rw.all_reduce(1)
                state.step += 1
                state.commit()

        train(State(step=0, weights=weights))
        assert entries == [(0, size), (2, size + 1)][first > size :]
        return rw.get_rank(), set(weights)

    results = with_newcomers(Job(size, backend), [newcomer], body)
    assert results == [(rank, {2 * size + 3 * (size + 1)}) for rank in range(size + 1)]


def test_a_function_that_catches_everything_still_takes_the_newcomer_in_at_that_commit():
    newcomer = Newcomer()

    def body(number):
        @run
        def train(state):
            if rw.get_world_size() == 1:
                with contextlib.suppress(BaseException):
                    newcomer.admit(state)
                state.step = -1
            return state.step, rw.get_world_size()

        return train(State(step=5 - number))

    assert with_newcomers(Job(1), [newcomer], body) == [(5, 2)] * 2


def test_the_group_from_before_a_join_cannot_be_used():
    newcomer = Newcomer()

    def body(number):
        old = rw._native.default_group()
        run(lambda state: rw.get_world_size() == 2 or newcomer.admit(state))(State())
        if number == 0:
            with raises(rw.AbortedError, "closed"):
                old.barrier()

    with_newcomers(Job(1), [newcomer], body)


@pytest.mark.parametrize("fault", ["dies early", "dies receiving", "other call", "other function"])
def test_a_newcomer_that_fails_harms_nobody(fault):
    newcomer = Newcomer()

    def body(number):
        @run
        def train(state):
            if not state.has_called:
                state.has_called = True
                newcomer.admit(state)
            return rw.all_reduce(state.x).tolist()

        state = State(has_called=False, x=np.ones(1))
        if number < 2:
            return train(state)
        if fault == "other call":
            with raises(rw.MismatchError):
                rw.all_reduce(1)
        elif fault == "other function":
            with raises(rw.Error, "of <lambda>()", "job is in call #1, of train()"):
                run(lambda state: None)(state)
        else:
            transfer.receive = lambda _, group, source: (
                group.broadcast_object(None, source),
                die(),
            )
            die() if fault == "dies early" else train(state)

    killed = [2] if "dies" in fault else []
    assert with_newcomers(Job(2), [newcomer], body, killed)[:2] == [[2], [2]]


def test_a_newcomer_is_refused_in_a_later_call_of_the_same_function():
    newcomer = Newcomer()

    def body(number):
        @run
        def train(state, admits):
            if admits and not state.has_called:
                state.has_called = True
                newcomer.admit(state)
            return rw.get_world_size()

        if number == 0:
            return [train(State(has_called=False), admits) for admits in (False, True)]
        with raises(rw.Error, "call #1", "job is in call #2"):
            train(State(has_called=False), False)

    assert with_newcomers(Job(1), [newcomer], body)[0] == [1, 1]


@pytest.mark.parametrize("size", [1, 2])
def test_when_the_source_dies_another_member_sends_and_a_newcomer_never_does(size):
    newcomer = Newcomer()

    def body(number):
        @run
        def train(state):
            if state.step == 0 and number < size:
                if number == 0:
                    transfer.send = lambda *_: die()
                state.step = 7
                newcomer.admit(state)
            return state.step

        if size == 2:
            return train(State(step=0))
        with raises(rw.Error, "state is lost", "only just joined"):
            train(State(step=0))

    results = with_newcomers(Job(size), [newcomer], body, killed=[0])
    assert results[1:] == ([7, 7] if size == 2 else [None])


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))]
)
def test_every_sample_counts_once_while_all_processes_are_killed_at_random_moments(seed):
    chance = random.Random(seed)
    victims = chance.sample(range(3), 3)
    delays = [chance.uniform(0, 0.01) for _ in victims]
    newcomers = [Newcomer() for _ in victims]
    has_state = [context.Semaphore(0) for _ in victims]

    def kill_in_turn(turn):
        # Each death meets the next newcomer's arrival, but an earlier one has the state by then.
        assert turn == 0 or has_state[turn - 1].acquire(timeout=PATIENCE)
        newcomers[turn].call()
        time.sleep(delays[turn])
        die()

    def body(number):
        killer = threading.Thread(target=kill_in_turn, args=[victims.index(number % 3)])

        @run
        def train(state):
            if number >= 3:
                has_state[number - 3].release()
            elif killer.ident is None:
                killer.start()
            while not state.is_done:
                for mine in state.sampler:
                    state.counts += rw.all_reduce(np.bincount(mine, minlength=23))
                    state.commit()
                state.is_done = rw.all_gather_object(number >= 3) == [True] * 3
            return state.sampler.epoch, set(state.counts)

        return train(State(sampler=Sampler(23, 7), counts=np.zeros(23, int), is_done=False))

    job = Job(3, chance.choice(["shm", "tcp", "shm+tcp"]))
    results = with_newcomers(job, newcomers, body, killed=range(3))
    epochs = results[3][0]
    assert epochs > 0 and results[3:] == [(epochs, {epochs})] * 3
