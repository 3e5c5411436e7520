"""`rankwise run`, with real processes."""

import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from command_line import PATIENCE, environment, rankwise, started
from programs import SLEEP_WITH_CHILD, Program, all_in_state, state, wait_until


def test_version():
    assert rankwise("--version").stdout.startswith("rankwise 0.")


@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_form_a_group(program, ranks):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        note("sum", rw.all_reduce(RANK + 1))
    """)
    assert rankwise("run", "-n", ranks, script).stderr == ""
    assert program.notes("sum", ranks) == [ranks * (ranks + 1) // 2] * ranks


def test_variables(program):
    script = program.write("""
        launcher = pathlib.Path(f"/proc/{os.getppid()}/cmdline").read_text()
        note("seen", {**os.environ, "command lines": launcher + " ".join(sys.orig_argv)})
    """)
    rankwise("run", "-n", 3, script, env=environment(RANK="7", MASTER_ADDR="stale"))
    seen = program.notes("seen", 3)
    for rank, variables in enumerate(seen):
        assert variables["RANK"] == variables["LOCAL_RANK"] == str(rank)
        assert variables["WORLD_SIZE"] == variables["LOCAL_WORLD_SIZE"] == "3"
        assert variables["MASTER_ADDR"] == "127.0.0.1"
        assert variables["MASTER_PORT"] == seen[0]["MASTER_PORT"] != "0"
        assert variables["RANKWISE_TOKEN"] == seen[0]["RANKWISE_TOKEN"]
        assert variables["RANKWISE_TOKEN"] not in variables["command lines"]
        assert int(variables["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 3)

    rankwise("run", "-n", 1, script, env=environment(OMP_NUM_THREADS="7"))
    [again] = program.notes("seen", 1)
    assert again["OMP_NUM_THREADS"] == "7"
    assert again["RANKWISE_JOB_TOKEN"] == again["RANKWISE_TOKEN"] != seen[0]["RANKWISE_TOKEN"]

    rankwise("run", "-n", 1, "--replace-gloo", script, env=environment(RANKWISE_TOKEN="mine"))
    [own] = program.notes("seen", 1)
    assert own["RANKWISE_TOKEN"] == "mine" and "RANKWISE_JOB_TOKEN" not in own
    assert own["RANKWISE_REPLACE_GLOO"] == "1" and "RANKWISE_REPLACE_GLOO" not in again


def test_store_needs_the_token(program):
    script = program.write("""
        import rankwise as rw
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        rw.TCPStore(*address).set("key", b"value")
        try:
            rw.TCPStore(*address, token="wrong", timeout=30)
        except rw.RendezvousError as error:
            note("refusal", str(error))
        else:
            sys.exit("let in")
    """)
    rankwise("run", "-n", 1, script)
    assert "token" in program.notes("refusal", 1)[0].lower()


@pytest.mark.parametrize(
    ("ending", "code", "how"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("raise KeyError(5)", 1, "exited with code 1\nrankwise:   KeyError: 5"),
        ("signal.raise_signal(signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_failure_stops_the_others_and_their_children(program, ending, code, how):
    script = program.write(f"""
        child = subprocess.Popen(["sleep", "300"])
        note("pids", [os.getpid(), child.pid])
        if RANK == 1:
            await_file("pids.0")
            await_file("pids.2")
            {ending}
        time.sleep(300)
    """)
    stderr = rankwise("run", "-n", 3, script, code=code).stderr
    assert stderr.endswith(f"job failed: rank 1 (pid {program.notes('pids', 3)[1][0]}) {how}\n")
    assert "stopping ranks 0, 2" in stderr
    assert all_in_state(program.pids(3), "Z")


def test_survivors_report_their_own_error(program):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        rw.barrier()
        if RANK == 2:
            os._exit(9)
        rw.barrier()
    """)
    stderr = rankwise("run", "-n", 3, script, code=9).stderr
    assert "PeerLostError" in stderr
    assert "the job failed: rank 2" in stderr


def exit_in_turn(program: Program, turns: list[tuple[int, int]]) -> int:
    """Has ranks exit with codes, in the order given and all before the launcher can look."""
    script = program.write(f"""
        note("pids", [os.getpid()])
        await_file(f"go{{RANK}}")
        os._exit({dict(turns)}[RANK])
    """)
    with started("run", "-n", len(turns), script) as launcher:
        pids = program.pids(len(turns))
        # It passes on signals only once it has started all the ranks and is watching them.
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: all_in_state([launcher.pid, *pids], "T"))
        for rank, _ in turns:
            program.touch(f"go{rank}")
            os.kill(pids[rank], signal.SIGCONT)
            wait_until(lambda pid=pids[rank]: state(pid) == "Z")
        launcher.send_signal(signal.SIGCONT)
        return launcher.wait(PATIENCE)


def test_code_is_that_of_the_first_failure(program):
    assert exit_in_turn(program, [(3, 0), (1, 11), (2, 12), (0, 10)]) == 11


def test_uncaught_errors_do_not_hide_a_cause_that_exits_later(program):
    assert exit_in_turn(program, [(0, 1), (2, 1), (1, 5)]) == 5


def test_rank_that_ignores_sigterm_is_killed(program):
    script = program.write("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "300"])
        note("pids", [os.getpid(), child.pid])
        if RANK == 0:
            await_file("pids.1")
            sys.exit(3)
        time.sleep(300)
    """)
    assert "killing rank 1" in rankwise("run", "-n", 2, "--grace", 0.2, script, code=3).stderr
    assert all_in_state(program.pids(2), "Z")


def test_success_waits_for_every_rank_and_leaves_nothing(program):
    script = program.write("""
        note("pids", [subprocess.Popen(["sleep", "300"]).pid])
        if RANK == 1:
            time.sleep(3)
            print("late")
    """)
    assert rankwise("run", "-n", 2, script).stdout == "late\n"
    assert all_in_state(program.pids(2), "Z")


_COUNT_SIGNALS = """
    wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    note("ready")
    received = [signal.sigwait(wanted)]
    while extra := signal.sigtimedwait(wanted, 0.5):
        received.append(extra.si_signo)
    note("received", received)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_signal_reaches_each_rank_once(program, number):
    script = program.write(_COUNT_SIGNALS)

    def lead_a_group():
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with started("run", "-n", 2, "--grace", PATIENCE, script, preexec_fn=lead_a_group) as launcher:
        program.notes("ready", 2)
        os.killpg(launcher.pid, number)
        assert launcher.wait(PATIENCE) == (0 if number == signal.SIGUSR1 else 128 + number)
    assert program.notes("received", 2) == [[number]] * 2


def test_second_ctrl_c_kills(program):
    script = program.write("""
        signal.signal(signal.SIGINT, lambda *_: note("interrupted"))
        note("pids", [os.getpid()])
        time.sleep(300)
    """)
    with started("run", "-n", 2, "--grace", "inf", script) as launcher:
        pids = program.pids(2)
        launcher.send_signal(signal.SIGINT)
        program.notes("interrupted", 2)
        time.sleep(0.6)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(PATIENCE) == 130
    assert all_in_state(pids, "Z")


def test_nohup_job_survives_a_hangup(program):
    script = program.write('note("ready"); await_file("go")')
    with started(
        "run", "-n", 2, script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ) as launcher:
        program.notes("ready", 2)
        launcher.send_signal(signal.SIGHUP)
        program.touch("go")
        assert launcher.wait(PATIENCE) == 0


def test_killed_launcher_leaves_no_process(program):
    with started("run", "-n", 3, program.write(SLEEP_WITH_CHILD)) as launcher:
        pids = program.pids(3)
        # Once it has passed on a signal, it has finished starting the ranks.
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: all_in_state([launcher.pid, *pids], "T"))
        launcher.send_signal(signal.SIGCONT)
        wait_until(lambda: all_in_state(pids, "S"))
        launcher.kill()
        wait_until(lambda: all_in_state(pids, "Z"), seconds=20)
        # The pipes end only when no process of the job holds them.
        launcher.communicate(timeout=PATIENCE)


_START_A_DAEMON = """
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    note("pids", [daemon.pid])
    await_file("go")
"""


def test_killed_launcher_leaves_no_child_in_a_session_of_its_own(program):
    with started("run", "-n", 2, program.write(_START_A_DAEMON)) as launcher:
        pids = program.pids(2)
        launcher.kill()
        wait_until(lambda: all_in_state(pids, "Z"), seconds=20)


@pytest.mark.parametrize("code", [0, 3])
def test_a_daemon_outlives_only_a_job_that_succeeds(program, code):
    program.touch("go")
    rankwise("run", "-n", 2, program.write(_START_A_DAEMON, f"sys.exit({code})"), code=code)
    pids = program.pids(2)
    if code == 0:
        wait_until(lambda: all_in_state(pids, "S"), seconds=20)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all_in_state(pids, "Z"), seconds=20)


_FAIL_TWICE = """
    import rankwise as rw
    count = int(os.environ["RANKWISE_RESTART_COUNT"])
    store = rw.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assert store.add(f"visits of {RANK}", 1) == 1
    rw.init_process_group()
    note(f"sum{count}", rw.all_reduce(RANK + 1))
    if RANK == 1 and count < 2:
        os._exit(10 + count)
    rw.barrier()
"""


@pytest.mark.parametrize(("restarts", "code"), [(1, 11), (5, 0)])
def test_a_restart_has_a_fresh_store(program, restarts, code):
    script = program.write(_FAIL_TWICE)
    stderr = rankwise("run", "-n", 2, "--max-restarts", restarts, script, code=code).stderr
    assert stderr.count("the attempt failed: rank 1") == min(restarts, 2)
    assert f"restart 1 of {restarts}" in stderr
    assert program.notes(f"sum{min(restarts, 2)}", 2) == [3, 3]
    assert not (program.directory / "sum3.0").exists()


def test_a_signal_causes_no_restart(program):
    with started("run", "-n", 2, "--max-restarts", 3, program.write(SLEEP_WITH_CHILD)) as launcher:
        program.pids(2)
        launcher.terminate()
        assert "restart" not in launcher.communicate(timeout=PATIENCE)[1]
        assert launcher.returncode == 143


def test_an_error_that_exits_last_is_still_the_cause(program):
    script = program.write("""
        import atexit
        if RANK == 2:  # It runs after the group has closed.
            atexit.register(lambda: [await_file(f"failed.{r}") for r in (0, 1)] and time.sleep(0.5))
        else:
            atexit.register(note, "failed")
        import rankwise as rw
        rw.init_process_group()
        if RANK == 2:
            sys.stderr.write("last time it was a PeerLostError\\n\\r 20%|##   |")
            raise ValueError("no such shard")
        rw.barrier()
    """)
    cause, quote, rest = rankwise("run", "-n", 3, script, code=1).stderr.splitlines()[-3:]
    assert cause.startswith("rankwise: the job failed: rank 2 (pid ")
    assert (quote, rest) == (
        "rankwise:   ValueError: no such shard",
        "rankwise:   ranks 0-1 also failed",
    )


def test_status_finds_the_store_by_the_master_port(program):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        note("seen", dict(os.environ))
        await_file("go")
    """)
    with started("run", "-n", 2, script):
        seen = program.notes("seen", 2)[0]
        variables = environment(RANKWISE_TOKEN=seen["RANKWISE_TOKEN"])
        assert (
            "Verdict"
            in rankwise("status", f"localhost:{seen['MASTER_PORT']}", env=variables).stdout
        )


def test_only_rank_0_reads_stdin(program):
    script = program.write("""
        if RANK == 0:
            await_file("read.1")
        note("read", sys.stdin.read())
    """)
    rankwise("run", "-n", 2, script, text_in="one\ntwo\n")
    assert program.notes("read", 2) == ["one\ntwo\n", ""]


def test_terminal_input_and_ctrl_c(program):
    script = program.write('note("typed", input("name? ") if RANK == 0 else None)', _COUNT_SIGNALS)
    keyboard, terminal = pty.openpty()
    try:
        with started(
            *("run", "-n", 2, "--grace", PATIENCE, script),
            stdin=terminal,
            stdout=terminal,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        ) as launcher:
            screen = b""
            while b"name? " not in screen:
                assert select.select([keyboard], [], [], PATIENCE)[0]
                screen += os.read(keyboard, 1024)
            os.write(keyboard, b"Ada\n")
            assert program.notes("typed", 2) == ["Ada", None]
            program.notes("ready", 2)
            os.write(keyboard, b"\x03")
            assert launcher.wait(PATIENCE) == 130
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert program.notes("received", 2) == [[signal.SIGINT]] * 2


def test_the_summary_of_a_timeout_names_the_late_rank():
    program = (
        "import time, rankwise as rw; g = rw.init_process_group(); g.timeout = 0.2\n"
        "time.sleep(60) if g.rank == 1 else g.barrier()"
    )
    result = rankwise("run", "-n", 2, sys.executable, "-c", program, code=1)
    assert "barrier(), for rank 1 (" in result.stderr.splitlines()[-1]
