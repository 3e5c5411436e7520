"""rankwise.testing, as a user's tests use it."""

import os
import time

import pytest

import rankwise as rw
from jobs import raises
from rankwise.testing import Delay, Job, JobFailed, Kill


def mean_of_ranks(group):
    return rw.all_reduce(group.rank, "avg"), os.getpid()


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_results_and_tracebacks(start_method):
    job = Job(3, start_method=start_method, environment={"FLAVOUR": "plain"})
    means, pids = zip(*job.run(mean_of_ranks), strict=True)
    assert means == (1, 1, 1) and len({*pids, os.getpid()}) == 4

    def fails_on_one(group):
        assert (os.environ["FLAVOUR"], group.rank) != ("plain", 1)
        return group.rank

    with raises(
        JobFailed, "rank 1 raised", "in fails_on_one", "('plain', 1) != ('plain', 1)"
    ) as caught:
        job.run(fails_on_one)
    assert f'File "{__file__}"' in str(caught.value)
    assert [each.value for each in caught.value.outcomes] == [0, None, 2]
    assert isinstance(caught.value.outcomes[1].error, AssertionError)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_is_killed_at_a_chosen_call(victim):
    def count_sums(group):
        for done in range(10):
            try:
                rw.all_reduce(1.0)
            except rw.PeerLostError as error:
                return done, error.ranks, rw.shrink().size

    results = Job(3, faults=[Kill(victim, at_call=4)], start_method="fork").run(count_sums)
    assert results.pop(victim) is None
    # The loss may also end the call before, which the victim had finished.
    assert all(result in [(2, [victim], 2), (3, [victim], 2)] for result in results)
    with raises(JobFailed, "was to be killed"):
        Job(1, faults=[Kill(0, at_call=11)], start_method="fork").run(count_sums)


def test_a_rank_is_delayed_at_a_chosen_call():
    def two_barriers(group):
        group.barrier()
        group.timeout = 0.2 if group.rank == 0 else 60
        group.barrier()

    first, _ = Job(2, faults=[Delay(1, 2, seconds=2)], start_method="fork").outcomes(two_barriers)
    assert isinstance(first.error, rw.TimeoutError) and first.error.ranks == [1]
    assert "call #2" in first.traceback


def test_the_time_limit_shows_where_each_rank_was():
    def sleeps(rank):
        time.sleep(60 * rank)
        os._exit(0)

    left, late = Job(2, timeout=1, start_method="fork").launch(sleeps)
    assert "exited before" in str(left) and not left.ok
    assert late.timed_out and "in sleeps" in str(late)


def test_bad_arguments():
    with raises(ValueError, "Kill(rank=2, at_call=1)", "from 0 to 1"):
        Job(2, faults=[Kill(2, 1)])
    with raises(ValueError, "start_method"):
        Job(2, start_method="thread")


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_pytests_own_exceptions_pass_from_a_rank(start_method):
    job = Job(2, start_method=start_method)
    with raises(pytest.skip.Exception, "no_such_module"):
        job.run(lambda _: pytest.importorskip("no_such_module"))
    with raises(JobFailed, "it is wrong"):
        job.run(lambda _: pytest.fail("it is wrong"))
