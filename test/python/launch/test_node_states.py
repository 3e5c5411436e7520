"""What the launchers of an elastic job conclude from orders of events that are hard to provoke."""

import signal

from rankwise._launch import events
from rankwise._launch.elastic_state import ElasticState
from rankwise._launch.failures import Failure, first_cause
from rankwise._launch.job_spec import JobSpec


def arrived(key, asked=-1):
    return events.NodeArrived(key, asked, f"host{key}", 2, f"10.0.0.{key}", 1, key == 0)


def after(*happened, state=None, least=1, most=3, **flags):
    state = state or ElasticState(JobSpec(["true"], 2, most, least, **flags), {})
    for event in happened:
        state.apply(event)
    return state


def started(count, **flags):
    return after(*map(arrived, range(count)), events.StoreReady(0, 1), **flags)


def died(rank):
    return Failure([rank], f"rank {rank} died", 137)


def test_the_leader_has_the_first_ranks_and_node_ranks_order_the_rest():
    state = after(arrived(0), arrived(1), arrived(2, 5), arrived(3, 4), events.NodeLost(0))
    after(events.StoreReady(state.leader, 1), state=state)
    assert [state.ranks_of(key).start for key in (1, 3, 2)] == [0, 2, 4]


def test_a_start_is_void_if_a_node_has_left_just_before_it():
    state = after(arrived(0), arrived(1), events.NodeLost(1), events.StoreReady(0, 1), least=2)
    assert state.store is None and not state.failed and not state.complete
    assert after(arrived(2), events.StoreReady(0, 1), state=state).world_size == 4


def test_a_spare_keeps_the_job_at_min():
    for gone in (events.NodeLost(1), events.NodeSignalled(1, signal.SIGTERM)):
        state = started(4, least=3)
        assert 3 not in state.nodes
        after(gone, state=state)
        assert state.waiting == {6, 7} and not state.failed and not state.ended_by


def test_a_spare_takes_the_place_of_a_node_whose_ranks_have_all_failed():
    assert after(died(2), died(3), state=started(3, most=2)).waiting == {4, 5}


def test_nobody_is_started_or_replaced_once_a_rank_has_finished():
    state = after(events.RankSucceeded([0], ""), arrived(2), died(1), state=started(2, respawn=1))
    assert not state.waiting and not state.failed


def test_a_late_node_does_not_revive_a_failed_attempt_but_is_in_the_next():
    state = after(events.NodeLost(0), arrived(2), state=started(2, least=2, max_restarts=1))
    assert state.failed and not state.complete and not state.waiting
    assert after(events.NodeDone(1), state=state).complete and state.may_restart
    assert list(after(events.StoreReady(1, 1), state=state.next_attempt()).nodes) == [1, 2]


def test_sigterm_below_min_ends_the_job_unless_it_may_restart():
    leaves = events.NodeSignalled(1, signal.SIGTERM)
    assert after(leaves, state=started(2, least=2)).ended_by == leaves
    state = after(leaves, state=started(2, least=2, max_restarts=1))
    assert state.failed and state.may_restart


def test_the_ranks_of_a_leaving_node_are_members_until_they_have_ended():
    state = after(arrived(1), events.NodeSignalled(0, signal.SIGTERM), state=started(1))
    assert state.members == {0, 1}
    assert not after(events.NodeDone(0), state=state).members


def test_min_ranks_counts_across_the_nodes_that_are_left():
    state = after(events.NodeLost(2), died(0), state=started(3, min_ranks=3))
    assert not state.failed
    assert after(died(3), state=state).too_few == "--min-ranks is 3, and the job has 2"


def test_a_failure_that_was_healed_is_not_the_cause_of_a_later_one():
    state = after(died(0), events.RankAdmitted(0), died(1), died(0), state=started(1, respawn=1))
    assert first_cause(state.failures) == died(1)


def test_a_launcher_that_is_cut_off_never_replaces_and_stops_if_the_others_may_restart():
    cut = events.CutOff(1, "no majority")
    state = after(cut, died(2), state=started(3, least=2, respawn=1))
    assert state.members == {3} and not state.waiting and not state.failed
    state = after(cut, state=started(3, max_restarts=1))
    assert state.failed and not state.may_restart
