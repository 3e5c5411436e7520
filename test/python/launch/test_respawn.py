"""`rankwise run --respawn`, on a fixed number of nodes."""

import os
import signal

import pytest

from command_line import RANKWISE, environment, rankwise
from programs import all_in_state, ended, running, wait_until
from training import Training

JOINS = 'JOINS = "RANKWISE_JOIN" in os.environ\n'


def launcher(*arguments, **variables):
    return running([*RANKWISE, "run", *arguments], env=environment(**variables))


def test_every_rank_is_replaced_in_turn_while_the_others_run_on(program):
    training = Training(program)
    with launcher("-n", 2, "--respawn", 3, training.script) as process:
        for rank in (0, 1, 0):
            before = training.members(2)
            training.kill(before[rank])
            after = training.members(2)
            assert after[1 - rank]["pid"] == before[1 - rank]["pid"]
            assert (after[rank]["RANKWISE_JOIN"], after[rank]["LOCAL_RANK"]) == ("1", str(rank))
            assert training.steps_of(after[rank])[0] >= before[rank]["step"]
        training.finish()
        [text] = ended([process], 0)
    assert "was killed by SIGKILL; starting replacement 3 of 3" in text


@pytest.mark.parametrize(
    ("flags", "code"), [([], 137), pytest.param(["--min-ranks", 1], 0, marks=pytest.mark.slow)]
)
def test_a_failure_after_the_last_replacement_counts(program, flags, code):
    training = Training(program)
    with launcher("-n", 2, "--respawn", 1, *flags, training.script) as process:
        training.kill(training.members(2)[0])
        training.kill(last := training.members(2)[1])
        if code == 0:
            training.members(1)
            training.finish()
        [text] = ended([process], code)
    what = f"rank 1 (pid {last['pid']}) was killed by SIGKILL"
    assert (f"the job failed: {what}" if code else f"{what}; the job goes on without it") in text


@pytest.mark.parametrize("finds_the_job", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_replacement_that_waits_when_the_job_ends_is_no_failure(program, finds_the_job):
    script = program.write(
        JOINS,
        f"""
        import rankwise as rw
        if JOINS:
            note("waits", os.getpid())
            {finds_the_job} or time.sleep(300)
        rw.init_process_group().barrier()
        RANK == 1 and sys.exit(3)
        rw.shrink()
        await_file("waits.1")
        time.sleep(0.3)
        rw.destroy_process_group()
        time.sleep(0.5)
        """,
    )
    stderr = rankwise("run", "-n", 2, "--respawn", 5, script).stderr
    assert stderr.count("starting replacement") == 1
    assert all_in_state([int((program.directory / "waits.1").read_text())], "Z")


def test_a_fault_of_all_ranks_fails_the_attempt_and_a_restart_starts_afresh(program):
    script = program.write(
        JOINS,
        """
        import rankwise as rw
        rw.init_process_group().barrier()
        if os.environ["RANKWISE_RESTART_COUNT"] == "0":
            raise KeyError("everywhere")
        note("joins", JOINS)
        """,
    )
    stderr = rankwise("run", "-n", 2, "--respawn", 9, "--max-restarts", 1, script).stderr
    assert "no job is left to join" in stderr
    assert "KeyError: 'everywhere'" in stderr.partition("the attempt failed: rank")[2]
    assert program.notes("joins", 2) == [False, False]


@pytest.mark.slow
def test_a_rank_that_dies_before_the_job_has_formed_fails_it(program):
    script = program.write(
        JOINS, "import rankwise\nif RANK and not JOINS: sys.exit(7)\nrankwise.init_process_group()"
    )
    stderr = rankwise("run", "-n", 2, "--respawn", 9, script, code=7).stderr
    assert "the job failed: rank 1" in stderr


def test_a_lone_rank_has_no_job_to_join():
    assert "replacement" not in rankwise("run", "-n", 1, "--respawn", 1, "false", code=1).stderr


@pytest.mark.slow
def test_a_replacement_behind_a_wrapper_counts_as_a_member(program):
    training = Training(program, after="time.sleep(2.5)")
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh", RANKWISE[0], training.script]
    with launcher("-n", 2, "--respawn", 1, "--min-ranks", 1, *wrapper) as process:
        training.kill(training.members(2)[0])
        training.kill(training.members(2)[1])
        training.members(1)
        training.finish()
        assert "no job is left" not in ended([process], 0)[0]


@pytest.mark.slow
def test_a_rank_that_stays_stopped_does_not_hold_up_the_end(program):
    training = Training(program)
    flags = "-n", 3, "--respawn", 1, training.script
    with launcher(*flags, RANKWISE_HEARTBEAT_TIMEOUT="1", RANKWISE_TIMEOUT="3") as process:
        os.kill(training.members(3)[2]["pid"], signal.SIGSTOP)
        training.members(2)
        training.finish()
        assert "still stopped at the end" in ended([process], 0)[0]


def test_the_only_rank_of_node_0_is_replaced_through_another_node(network, program):
    training = Training(program)

    def node(number):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-addr", "node-a", "--respawn", 1]
        command = [*RANKWISE, "run", "-n", 1, *flags, training.script]
        return running([*network.hosts[number].prefix(), *command])

    with node(0) as first, node(1) as second:
        for rank in (0, 1):
            training.kill(training.members(2)[rank])
        members = training.members(2).values()
        assert [member["RANKWISE_JOIN"] for member in members] == ["1", "1"]
        training.finish()
        for text in ended([first, second], 0, 0):
            assert text.count("starting replacement 1 of 1") == 2
    wait_until(lambda: all_in_state([member["pid"] for member in members], "Z"))
