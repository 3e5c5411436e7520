"""Ranks in debuggers."""

import ctypes
import os
import pty
import select
import subprocess
import time

import pytest

from command_line import PATIENCE, environment, rankwise, started
from jobs import Job, context

_SECRET = """
    import rankwise as rw
    rw.init_process_group()
    secret = 41 + RANK
    breakpoint()
    rw.barrier()
    note("past")
"""


def test_any_rank_can_have_standard_input(program):
    script = program.write('note("read", [sys.stdin.read(), os.environ.get("RANKWISE_TIMEOUT")])')
    rankwise("run", "-n", 3, "--stdin-rank", 2, script, text_in="data")
    assert program.notes("read", 3) == [["", None], ["", None], ["data", None]]
    assert (
        "the last rank is 2" in rankwise("run", "-n", 3, "--stdin-rank", 3, script, code=2).stderr
    )


def test_breakpoint_stops_one_rank_and_the_others_say_how_to_get_there(program):
    result = rankwise("run", "-n", 2, program.write(_SECRET), text_in="p secret\nc\n")
    assert "(Pdb) 41" in result.stdout
    assert "skipping the breakpoint at " in result.stderr and "--stdin-rank 1" in result.stderr


def test_a_debugger_without_input_names_the_flag(program):
    script = program.write("import pdb; pdb.set_trace() if RANK == 1 else None; done = True\npass")
    assert "--stdin-rank 1" in rankwise("run", "-n", 2, script, code=1).stderr


def test_a_rank_at_a_terminals_prompt_has_all_the_time_it_needs(program):
    limits = 'note("limits", [os.environ[f"RANKWISE{n}_TIMEOUT"] for n in ("", "_HEARTBEAT")])'
    script = program.write(_SECRET, limits)
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.STDOUT}
    variables = environment(RANKWISE_HEARTBEAT_TIMEOUT="30", TERM="dumb")
    with started("run", "-n", 2, "--stdin-rank", 1, script, env=variables, **streams) as launcher:
        for awaited, typed in [(b"(Pdb) ", b"p secret * 1000\n"), (b"42000", b"c\n")]:
            screen = b""
            while awaited not in screen:
                assert select.select([keyboard], [], [], PATIENCE)[0]
                screen += os.read(keyboard, 1024)
            os.write(keyboard, typed)
        assert launcher.wait(PATIENCE) == 0
    os.close(keyboard)
    os.close(terminal)
    assert program.notes("limits", 2) == [["86400", "30"]] * 2


@pytest.mark.slow
def test_torchs_breakpoint(program):
    script = program.write("""
        import torch.distributed as dist
        dist.init_process_group("rankwise")
        secret = 41 + RANK
        dist.breakpoint(rank=1)
        note("past")
    """)
    result = rankwise("run", "-n", 2, "--stdin-rank", 1, script, text_in="up\np secret\nc\n")
    assert "(Pdb) 42" in result.stdout and program.notes("past", 2) == [None, None]


_PTRACE_ATTACH, _PTRACE_DETACH, _PR_SET_PTRACER, _WAIT_FOR_THREADS = 16, 17, 0x59616D61, 0x40000000


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_rank_that_a_native_debugger_has_stopped_is_not_lost(stopped):
    """Rank 0 hosts the store, so its silence is judged by the other end."""
    libc, resumed = ctypes.CDLL(None, use_errno=True), context.Event()

    def body(group):
        libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)
        pid = group.all_gather_object(os.getpid())[stopped]
        if group.rank != stopped:
            threads = list(map(int, os.listdir(f"/proc/{pid}/task")))
            for thread in threads:
                assert libc.ptrace(_PTRACE_ATTACH, thread, None, None) == 0, ctypes.get_errno()
                os.waitpid(thread, _WAIT_FOR_THREADS)
            time.sleep(4)
            for thread in threads:
                assert libc.ptrace(_PTRACE_DETACH, thread, None, None) == 0
            resumed.set()
        assert resumed.wait(PATIENCE)
        return group.all_reduce(1)

    assert Job(2, RANKWISE_HEARTBEAT_TIMEOUT="2").run(body) == [2, 2]
