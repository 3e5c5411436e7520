"""spin checks the model of a moving coordinator, and finds the faults that are planted in it."""

import re
import subprocess

import pytest

from command_line import REPO

pytestmark = pytest.mark.slow


def check(folder, **settings):
    """Searches every state, or up to the first error. Returns spin's report."""

    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)

    defines = [f"-D{name}={value}" for name, value in settings.items()]
    run("spin", "-a", *defines, REPO / "test/model/failover.pml")
    run("gcc", "-O1", "-w", "-DSAFETY", "-DNOREDUCE", "-DCOLLAPSE", "pan.c", "-o", "pan")
    return run("./pan", "-m10000", "-w24").stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"RANKS": 4, "ROSTERS": 4, "DEATHS": 1},
        {"RANKS": 4, "FIRST": 3, "ROSTERS": 4, "DEATHS": 1},
        {"RANKS": 4, "ROSTERS": 3, "DEATHS": 3},
        {"RANKS": 3, "FIRST": 2, "ROSTERS": 7, "DEATHS": 2},
    ],
    ids=lambda settings: "-".join(f"{name}{value}" for name, value in settings.items()),
)
def test_there_are_never_two_jobs(tmp_path, settings):
    report = check(tmp_path, **settings)
    assert "errors: 0" in report, report
    assert "too small" not in report and "not completed" not in report
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 10_000


@pytest.mark.parametrize("bug", [1, 2, 3, 4])
def test_a_planted_fault_is_found(tmp_path, bug):
    assert "assertion violated" in check(tmp_path, BUG=bug)
