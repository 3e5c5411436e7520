"""What the comparisons share: rounds, sweeps, the description of the machine, and errors."""

import contextlib
import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import hosts
from processes import Command, ProcessError, run

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RANKWISE_BUILD_DIR", ROOT / "build" / "release"))
MPI_FOLDER = ROOT / "build" / "peers"
RANKWISE = [sys.executable, "-m", "rankwise"]
SWEEP = str(Path(__file__).resolve().with_name("sweep.py"))
MACHINE = "{cpu}, {cores} cores, Linux {kernel}, Python {python}, load {load:.1f} at the start"


def positive(text: str) -> int:
    """The argparse type of a count."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def take_turns(contenders: Iterable[T], rounds: int, announce: bool = True) -> Iterator[T]:
    """Every other round is reversed, so that a drift in the machine's speed favours nobody."""
    order = list(contenders)
    for number in range(rounds):
        for contender in reversed(order) if number % 2 else order:
            if announce:
                print(f"round {number + 1} of {rounds}: {contender}", file=sys.stderr)
            yield contender


def run_sweep(commands: Iterable[Command], flags: list[str], timeout: float) -> dict[str, Any]:
    """Runs the commands of one sweep side by side, and returns the JSON that rank 0 writes."""
    with tempfile.NamedTemporaryFile("r") as output:
        ranks = (
            Command([*words, *flags, "--json", output.name], {"OMP_NUM_THREADS": "1", **variables})
            for words, variables in commands
        )
        run(*ranks, timeout=timeout)
        return dict(json.load(output))


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "load": os.getloadavg()[0],
    }


@contextlib.contextmanager
def isolated_host() -> Iterator[None]:
    """Moves this thread into a network namespace, where others may listen on every interface."""
    with hosts.Network(1) as network:
        host = network.hosts[0]
        host.know({host.name: host.address, "localhost": "::ffff:127.0.0.1"})
        host.enter()
        yield


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Makes a failed process end the program with a message, and without a traceback."""
    try:
        yield
    except (ProcessError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
