"""What `rankwise run` does with the ranks' output."""

import contextlib
import fcntl
import os
import pty
import resource
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from command_line import PATIENCE, environment, rankwise, started
from programs import all_in_state, wait_until

_BOTH = 'print("out", RANK); print("err", RANK, file=sys.stderr)\n'


def test_lines_that_are_written_in_pieces_stay_whole(program):
    script = program.write("""
        for line in range(300):
            for piece in (f"{RANK}:{line}:", str(RANK) * 5000, "\\n"):
                os.write(2, piece.encode())
    """)
    lines = rankwise("run", "-n", 4, script).stderr.splitlines()
    for rank in range(4):
        expected = [f"[{rank}] {rank}:{line}:{str(rank) * 5000}" for line in range(300)]
        assert [line for line in lines if line.startswith(f"[{rank}]")] == expected
    assert len(lines) == 1200


@pytest.mark.parametrize(
    ("flags", "out", "err"),
    [([], "", "[1] "), (["--prefix"], "[1] ", "[1] "), (["--no-prefix"], "", "")],
)
def test_the_prefix_and_the_filter(program, flags, out, err):
    result = rankwise("run", "-n", 3, "--show-ranks", " 1, 5-9", *flags, program.write(_BOTH))
    assert (result.stdout, result.stderr) == (f"{out}out 1\n", f"{err}err 1\n")


def test_streams_that_go_to_one_place_stay_in_order(program):
    script = program.write(_BOTH * 50)
    result = rankwise("run", "-n", 2, "--local-ranks-filter", 0, script, stderr=subprocess.STDOUT)
    assert result.stdout == "[0] out 0\n[0] err 0\n" * 50


def test_the_logs_have_every_rank_and_every_run(program):
    logs = program.directory / "new" / "logs"
    script = program.write(_BOTH, 'sys.stderr.write("\\r1%\\r2%")')
    for _ in range(2):
        flags = ["--show-ranks", 0, "--log-dir", logs]
        assert (
            "out 1" not in rankwise("run", "-n", 2, *flags, script, stderr=subprocess.STDOUT).stdout
        )
    for rank in range(2):
        assert (logs / f"rank-{rank}.log").read_text() == f"out {rank}\nerr {rank}\n2%\n" * 2


def test_a_hidden_rank_that_fails_is_shown(program):
    script = program.write(_BOTH, 'assert RANK != 1, "bad batch"')
    stderr = rankwise("run", "-n", 3, "--show-ranks", 0, script, code=1).stderr
    assert "[1] Traceback" in stderr
    assert stderr.endswith("rankwise:   AssertionError: bad batch\n")
    assert "err 2" not in stderr


def test_a_rank_that_is_killed_loses_no_output(program):
    variables = environment()
    variables.pop("PYTHONUNBUFFERED", None)
    script = program.write('print("said"); signal.raise_signal(signal.SIGKILL)')
    assert rankwise("run", "-n", 2, script, code=137, env=variables).stdout == "said\n" * 2


def test_ranks_on_a_terminal_have_one_that_fits(program):
    script = program.write("print(sys.stderr.isatty(), *os.get_terminal_size(1))")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    rankwise("run", "-n", 2, "--show-ranks", 1, script, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while True:
            shown += os.read(screen, 1024)
    os.close(screen)
    assert shown == b"[1] True 76 24\r\n"


def test_a_reader_that_leaves_ends_the_job():
    with started("run", "-n", 2, "--max-restarts", 1, "yes") as launcher:
        assert launcher.stdout.readline() == "y\n"
        launcher.stdout.close()
        assert launcher.wait(PATIENCE) == 141
        assert "restart" not in launcher.stderr.read()


def test_a_reader_that_stalls_holds_up_neither_memory_nor_signals(program):
    script = program.write("""
        note("pids", [os.getpid()])
        os.set_blocking(1, False)
        import select
        sent = 0
        while select.select([], [1], [], 0.5)[1]:
            sent += os.write(1, b"x" * 4095 + b"\\n")
        note("sent", sent)
        time.sleep(300)
    """)
    with started("run", "-n", 2, script) as launcher:
        assert sum(program.notes("sent", 2)) < 8 << 20
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 143
    wait_until(lambda: all_in_state(program.pids(2), "Z"))


def test_output_that_a_signal_cuts_short_is_no_success(program):
    script = program.write('print("x" * 200_000); note("pids", [os.getpid()])')
    with started("run", "-n", 2, script) as launcher:
        pids = program.pids(2)
        wait_until(lambda: all_in_state(pids, "Z"))
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        wait_until(lambda: not children.read_text())
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 143


def test_the_terminal_gets_its_echo_back(program):
    script = program.write("import tty; tty.setraw(0) if RANK == 0 else None; os._exit(3)")
    screen, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)
    own = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    rankwise("run", "-n", 2, script, code=3, stdin=terminal, stdout=terminal, **own)
    assert termios.tcgetattr(terminal) == before
    os.close(terminal)
    os.close(screen)


def test_output_that_cannot_be_written_fails_the_job():
    with open("/dev/full", "w") as full:
        stderr = rankwise("run", "-n", 2, "echo", stdout=full, code=1).stderr
    assert stderr == "rankwise: cannot write the ranks' output: No space left on device\n"


def test_closed_streams_are_no_trouble():
    assert rankwise("run", "-n", 2, "echo", preexec_fn=lambda: os.closerange(0, 2)).stderr == ""


def test_more_ranks_than_the_limit_on_open_files():
    def lower():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    assert (
        rankwise("run", "-n", 50, "sh", "-c", "ulimit -n", preexec_fn=lower).stdout == "64\n" * 50
    )
