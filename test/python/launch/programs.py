"""Scripts for launchers to start, and ways to watch their processes."""

import json
import subprocess
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import processes
from command_line import PATIENCE, environment

_PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
RANK = int(os.environ.get("RANK", -1))
HERE = pathlib.Path(__file__).parent

def note(name, value=None):
    draft = HERE / f"draft{RANK}"
    draft.write_text(json.dumps(value))
    draft.rename(HERE / f"{name}.{RANK}")

def await_file(name):
    while not (HERE / name).exists():
        time.sleep(0.01)
"""

SLEEP_WITH_CHILD = """
child = subprocess.Popen(["sleep", "300"])
note("pids", [os.getpid(), child.pid])
time.sleep(300)
"""


class Program:
    """A script whose ranks leave notes for the test, and can wait for files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write(self, *bodies: str) -> Path:
        path = self.directory / "program.py"
        path.write_text(_PRELUDE + "".join(map(textwrap.dedent, bodies)))
        return path

    def notes(self, name: str, ranks: int) -> list:
        paths = [self.directory / f"{name}.{rank}" for rank in range(ranks)]
        wait_until(lambda: all(path.exists() for path in paths))
        return [json.loads(path.read_text()) for path in paths]

    def pids(self, ranks: int) -> list[int]:
        return [pid for pids in self.notes("pids", ranks) for pid in pids]

    def touch(self, name: str) -> None:
        (self.directory / name).touch()


def wait_until(condition: Callable[[], bool], seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def state(pid: int) -> str:
    """The kernel's letter for a process, and "Z" also for one that is gone altogether."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def all_in_state(pids: list[int], letter: str) -> bool:
    return all(state(pid) == letter for pid in pids)


def running(command, **options):
    """Starts any command with its output on one pipe, and ends it on the way out."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"env": environment(), "text": True, **streams, **options}
    # Other launchers end their ranks only if they get SIGTERM first.
    return processes.running(command, grace=10, **options)


def ended(launchers, *codes):
    """Waits for their exit codes, and returns what each wrote."""
    texts = [launcher.communicate(timeout=PATIENCE)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == list(codes), "\n".join(texts)
    return texts
