"""`rankwise run --min-ranks`, with real processes."""

import textwrap

import pytest

from command_line import environment, rankwise


@pytest.fixture
def run(tmp_path):
    """Four ranks, of which the first `victims` send themselves a signal."""

    def start(victims, fate, least, code):
        script = tmp_path / "program.py"
        script.write_text(
            textwrap.dedent(f"""
                import os, signal, rankwise as rw
                group = rw.init_process_group()
                if group.rank < {victims}:
                    os.kill(os.getpid(), signal.{fate})
                group = rw.shrink()
                if group.rank == 0:
                    print(group.global_ranks, flush=True)
                rw.barrier()
            """)
        )
        env = environment(RANKWISE_HEARTBEAT_TIMEOUT="2")
        return rankwise("run", "-n", 4, "--min-ranks", least, script, code=code, env=env)

    return start


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_the_job_succeeds_without_rank_0(run, fate):
    result = run(victims=1, fate=fate, least=3, code=0)
    assert result.stdout == "[1, 2, 3]\n"
    assert "rank 0 (pid" in result.stderr
    assert "the job goes on without it" in result.stderr


def test_a_lost_rank_shows_its_error_and_takes_its_children_along(program):
    script = program.write("""
        if RANK == 1:
            note("pids", subprocess.Popen(["sleep", "300"]).pid)
            raise KeyError(7)
        await_file("pids.1")
        while os.path.exists("/proc/" + (HERE / "pids.1").read_text()):
            time.sleep(0.01)
    """)
    stderr = rankwise("run", "-n", 2, "--min-ranks", 1, "--show-ranks", 0, script).stderr
    assert stderr.endswith("goes on without it\nrankwise:   KeyError: 7\n")


@pytest.mark.parametrize("code", [0, 5])
@pytest.mark.parametrize("when", ["first", "last", "between groups"])
def test_a_rank_that_exits_before_it_joins_is_named(program, code, when):
    script = program.write(f"""
        import rankwise as rw
        when = {when!r}
        if when == "between groups":
            rw.init_process_group().close()
        if RANK == 2:
            master = os.environ["MASTER_ADDR"] + ":" + os.environ["MASTER_PORT"]
            status = [sys.executable, "-m", "rankwise", "status", master]
            shown = b""
            while when == "last" and b"joining" not in shown:
                shown = subprocess.run(status, capture_output=True).stdout
            note("pid", os.getpid())
            sys.exit({code})
        await_file("pid.2" if when == "first" else "")
        try:
            rw.init_process_group()
        except rw.PeerLostError as error:
            note("error", [error.ranks, str(error)])
    """)
    rankwise("run", "-n", 3, "--min-ranks", 2, script)
    pid = (program.directory / "pid.2").read_text()
    for ranks, text in program.notes("error", 2):
        assert ranks == [2]
        assert f"rank 2 (pid {pid}) exited with code {code}" in text


def test_the_others_may_form_a_smaller_group_without_it(program):
    script = program.write("""
        import rankwise as rw
        if RANK < 2:
            try:
                rw.init_process_group()
            except rw.PeerLostError:
                note("sum", rw.init_process_group(world_size=2).all_reduce(1))
    """)
    rankwise("run", "-n", 3, script)
    assert program.notes("sum", 2) == [2, 2]


def test_one_loss_too_many_fails_the_job(run):
    assert "the job failed: rank" in run(victims=2, fate="SIGKILL", least=3, code=137).stderr


@pytest.mark.parametrize("least", [0, 5, "some"])
def test_a_bad_count_is_refused(run, least):
    assert "--min-ranks" in run(victims=0, fate="SIGKILL", least=least, code=2).stderr
