"""The elastic loop after the loss of a rank, and after errors that are no loss."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, die, eventually, raises
from processes import context
from rankwise._core.group import handle_of
from rankwise._elastic import commits, loop, transfer
from rankwise.elastic import State, run


def counting(steps, before_sum=None):
    """Returns the state's total, and the step and size with which the function was entered."""
    entries = []

    @run
    def train(state):
        entries.append((state.step, rw.get_world_size()))
        while state.step < steps:
            state.total += 1000  # A step that is cut short leaves this behind.
            if before_sum:
                before_sum(state)
            state.total += rw.all_reduce(1.0, "avg") - 1000
            state.step += 1
            state.commit()
        return state.total.item()

    return train(State(step=0, total=np.zeros(1))), entries


def at_step(step, action, where=True):
    return lambda state: where and state.step == step and action()


@pytest.mark.parametrize(("victim", "backend"), [(0, "shm"), (1, "tcp"), (2, "shm+tcp")])
def test_the_survivors_go_back_to_the_last_commit(victim, backend):
    def body(group):
        return counting(6, before_sum=at_step(3, die, group.rank == victim))

    results = Job(3, backend).run(body, killed=[victim])
    assert [each for each in results if each] == [(6, [(0, 3), (3, 2)])] * 2


def test_a_commit_that_has_returned_on_the_dead_rank_is_kept_even_if_it_failed_elsewhere():
    def body(group):
        exchange, calls = loop.Loop._exchange, []

        def fail_on_rank_1(self, word):
            calls.append(words := exchange(self, word))
            if group.rank == 1 and len(calls) == 3:
                rw.barrier()
            return words

        loop.Loop._exchange = fail_on_rank_1
        if group.rank == 0:
            # It stays out of the collectives that would meet that barrier.
            replace = commits.Commits.replace

            def wait_for_the_loss(self, snapshot):
                replace(self, snapshot)
                eventually(lambda: len(calls) != 3 or handle_of(group).failed())

            commits.Commits.replace = wait_for_the_loss
        if group.rank == 2:
            commits.Commits.replace = dying(commits.Commits.replace, 3)
        return counting(5)

    assert Job(3).run(body, killed=[2])[:2] == [(5, [(0, 3), (3, 2)])] * 2


def dying(function, call=1):
    calls = []

    def wrapper(*arguments):
        calls.append(None)
        return die() if len(calls) == call else function(*arguments)

    return wrapper


def test_a_commit_that_a_rank_never_reached_is_dropped():
    def body(group):
        if group.rank == 2:
            loop.Loop._exchange = dying(loop.Loop._exchange, 3)
        if group.rank == 1:
            commit = State.commit

            def come_late(state):
                eventually(lambda: state.step != 3 or rw.get_world_size() < 3 or failed())
                commit(state)

            def failed():
                return handle_of(group).failed()

            State.commit = come_late
        return counting(5)

    assert Job(3).run(body, killed=[2])[:2] == [(5, [(0, 3), (2, 2)])] * 2


@pytest.mark.parametrize("where", ["_change_members", "_synchronise", "_require_same_call"])
def test_a_death_inside_the_recovery(where):
    def body(group):
        if group.rank == 1:
            setattr(loop.Loop, where, dying(getattr(loop.Loop, where), 2))
        return counting(5, before_sum=at_step(2, die, group.rank == 3))

    results = Job(4).run(body, killed=[1, 3])
    assert results[0] == results[2] == (5, [(0, 4), (2, 2)])


def test_when_rank_0_dies_while_it_sends_the_first_values_the_next_rank_has_its_own():
    def body(group):
        if group.rank == 0:
            transfer.send = lambda _, group, source: (group.broadcast_object([8], source), die())
        return run(lambda state: state.x.tolist())(State(x=np.full(2, group.rank)))

    assert Job(3).run(body, killed=[0])[1:] == [[1, 1]] * 2


def test_a_loss_before_the_first_commit_goes_back_to_the_start():
    def body(group):
        return counting(2, before_sum=at_step(0, die, group.rank == 1))

    assert Job(2).run(body, killed=[1])[0] == (2, [(0, 2), (0, 1)])


def test_the_end_of_the_function_runs_again_if_a_rank_dies_in_it(tmp_path):
    def body(group):
        @run
        def train(state, name, *, text):
            while state.step < 2:
                state.step += 1
                state.commit()
            if group.rank == 0:
                die()
            if rw.get_rank() == 0:
                (tmp_path / name).write_text(text)
            return rw.get_rank()

        return train(State(step=0), "result", text="saved")

    assert Job(3).run(body, killed=[0])[1:] == [0, 1]
    assert (tmp_path / "result").read_text() == "saved"


def test_a_death_just_after_the_call_has_returned_sends_nobody_back():
    def body(group):
        result = counting(2)
        return die() if group.rank == 1 else result

    assert Job(3).run(body, killed=[1])[::2] == [(2, [(0, 3)])] * 2


def test_ranks_that_a_last_loss_has_left_in_different_calls_meet_in_the_later_one():
    def body(group):
        exchange = loop.Loop._exchange

        def at_the_end(self, word):
            loop.Loop._exchange = exchange
            words = exchange(self, word)
            if group.rank == 2:
                die()
            if group.rank == 1:
                rw.barrier()  # For this rank alone, the exchange fails.
            return words

        loop.Loop._exchange = at_the_end
        return run(lambda state: "first")(State()), counting(2)

    assert Job(3).run(body, killed=[2])[:2] == [("first", (2, [(0, 2)]))] * 2


def test_a_function_that_catches_the_loss_cannot_commit_what_it_has_spoilt():
    def body(group):
        @run
        def train(state):
            while state.step < 3:
                if group.rank == 1 and state.step == 1:
                    die()
                try:
                    state.step += 1
                    state.total += rw.all_reduce(1.0, "avg")
                except Exception:
                    state.total = -100
                try:
                    state.commit()
                except Exception:
                    state.total = -200
            return state.total

        return train(State(step=0, total=0))

    assert Job(2).run(body, killed=[1])[0] == 3


@pytest.mark.parametrize("how", ["cause", "text"])
def test_a_loss_inside_another_exception(how):
    def body(group):
        def wrap(state):
            if group.rank == 1:
                die()
            try:
                return rw.barrier()
            except rw.PeerLostError as error:
                if how == "cause":
                    raise KeyError("wrapped") from error
                text = str(error)
            raise RuntimeError(f"a callback failed: {text}")

        return counting(1, before_sum=wrap)

    assert Job(2).run(body, killed=[1])[0] == (1, [(0, 2), (0, 1)])


def test_ranks_that_wait_in_a_subgroup_without_the_dead_rank_are_woken():
    def body(group):
        @run
        def train(state):
            pair = rw.split(rw.get_rank() // 2)
            if rw.get_world_size() == 4:
                rw.barrier()
                die() if group.rank == 3 else (pair if group.rank == 1 else group).barrier()
            return pair.all_reduce(1)

        return train(State())

    assert Job(4).run(body, killed=[3])[:3] == [2, 2, 1]


def test_an_exception_of_the_program_ends_the_call_and_leaves_the_group_alone():
    def body(group):
        entries = []

        @run
        def train(state):
            entries.append(state.commit())
            raise RuntimeError("stop")

        with raises(RuntimeError, "stop"):
            train(State())
        return len(entries), group.all_reduce(1)

    assert Job(2).run(body) == [(1, 2)] * 2


def test_the_others_go_on_without_a_rank_that_an_exception_has_ended():
    def body(group):
        if group.rank == 0:
            return counting(4)
        with raises(ZeroDivisionError):
            counting(4, before_sum=at_step(2, lambda: 1 / 0))

    assert Job(2).run(body)[0] == (4, [(0, 2), (2, 1)])


def test_a_mismatch_ends_the_call_even_while_an_old_loss_is_being_handled():
    def body(group):
        entries = []
        train = run(lambda state: (entries.append(1), rw.all_reduce(np.ones(1 + group.rank))))
        try:
            raise rw.PeerLostError("an old one")
        except rw.PeerLostError:
            with raises(rw.MismatchError):
                train(State())
        return len(entries)

    assert Job(2).run(body) == [1, 1]


def test_ranks_that_commit_a_different_number_of_times_are_named():
    def body(group):
        with raises(rw.MismatchError, "has returned on ranks [1]", ranks=[1]):
            run(lambda state: group.rank == 1 or state.commit())(State())

    Job(2).run(body)


def test_a_failure_that_no_shrink_cures_ends_the_call():
    def body(group):
        entries = []

        @run
        def train(state):
            entries.append(None)
            state.commit()
            raise rw.PeerLostError("some other job's rank")

        with raises(rw.Error, "although no rank is lost"):
            train(State())
        return len(entries)

    assert Job(2).run(body) == [3, 3]


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("leavers", [[0], [1, 2], [0, 1, 2]], ids=str)
def test_on_sigterm_a_rank_leaves_at_its_next_commit_and_no_step_is_done_twice(leavers):
    def body(group):
        begun = []

        def begin(state):
            begun.append(state.step)
            if state.step == 2 and group.rank in leavers:
                terminate()

        try:
            outcome = counting(5, before_sum=begin)
        except SystemExit as leaving:
            outcome = leaving.code
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        return begun, outcome

    stays = [0, 1, 2, 3, 4], (5, [(0, 3), (3, 3 - len(leavers))])
    assert Job(3).run(body) == [([0, 1, 2], 143) if rank in leavers else stays for rank in range(3)]


def test_the_coordinator_that_has_left_ends_without_a_second_change():
    has_ended = context.Event()

    def body(group):
        entries = []

        @run
        def train(state):
            entries.append(rw.get_world_size())
            if group.rank == 0:
                terminate()
            while not rw.all_reduce(has_ended.is_set(), "min"):
                state.commit()
            time.sleep(0.1)
            state.commit()

        try:
            train(State())
        except SystemExit:
            has_ended.set()
        return entries

    assert Job(3).run(body) == [[3], [3, 2], [3, 2]]


def test_a_sigterm_after_the_last_commit_is_not_forgotten():
    def body(group):
        try:
            return run(lambda state: terminate() if group.rank else "done")(State())
        except SystemExit as leaving:
            return leaving.code

    assert Job(2).run(body) == ["done", 143]


def test_the_programs_own_handler_keeps_sigterm():
    def body(group):
        caught = []
        signal.signal(signal.SIGTERM, handler := lambda *_: caught.append(1))
        result = counting(2, before_sum=at_step(0, terminate))
        return result, caught, signal.getsignal(signal.SIGTERM) is handler

    assert Job(1).run(body) == [((2, [(0, 1)]), [1], True)]


def test_sigterm_still_ends_a_child_that_the_function_has_forked():
    def train(state):
        child = context.Process(target=lambda: (terminate(), time.sleep(5)))
        child.start()
        child.join()
        return child.exitcode

    assert Job(1).run(lambda _: run(train)(State())) == [-signal.SIGTERM]


def test_it_runs_on_another_thread_and_in_a_process_without_a_launcher():
    def body(rank):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        with raises(rw.Error, "call rw.init_process_group()"):
            counting(1)
        results = []
        with rw.init_process_group():
            thread = threading.Thread(target=lambda: results.append(counting(3)))
            thread.start()
            thread.join()
        return results

    assert Job(1).spawn(body) == [[(3, [(0, 1)])]]


def test_it_runs_in_the_tasks_of_a_session():
    def body(rank):
        @run
        def train(state):
            while state.step < 3:
                state.step += 1
                state.total += rw.all_reduce(1)
                state.commit()
            return state.total

        with rw.Session.threads(2) as session:
            return [session.submit_sync(train, State(step=0, total=total)) for total in (0, 1)]

    assert Job(1).spawn(body) == [[[6, 6], [7, 7]]]


def test_in_a_session_the_survivors_finish_the_task_that_the_session_has_failed():
    def body(rank):
        @run
        def train(state):
            me = rw.worker()
            if me.id == 1:
                os._exit(1)
            me.state["size"] = rw.all_reduce(1)

        with rw.Session.processes(2) as session:
            with raises(rw.PeerLostError):
                session.submit_sync(train, State())
            assert session.replace_workers() == [1]
            return session.submit_sync(lambda: (rw.worker().state.get("size"), rw.all_reduce(1)))

    assert Job(1).spawn(body) == [[(1, 2), (None, 2)]]


def test_wrong_uses_of_the_decorator():
    def body(group):
        with raises(TypeError, "plain function"):
            run(lambda state: (yield))
        with raises(TypeError, "must be a rankwise.elastic.State, not dict"):
            run(lambda state: None)({})
        with raises(rw.Error, "inside an elastic function"):
            run(run(lambda state: None))(State())

    Job(1).run(body)
