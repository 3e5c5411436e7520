"""./dev test-gpu, rehearsed on the doubles."""

import os
import subprocess
import sys

import pytest

import accept
from command_line import PATIENCE, REPO, environment
from gpus import only_doubles

pytestmark = only_doubles


def run_command(*arguments, cwd, **variables):
    command = [REPO / "dev", "test-gpu", *arguments]
    # The command takes the python3 on the PATH, as in a user's activated environment.
    variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(command, cwd=cwd, env=environment(**variables), **options)


def test_stages_leave_their_logs_and_figures_in_one_folder(tmp_path):
    flags = ["--doubles", "--results", "my results", "--only", "nccl-speed", "doctor"]
    result = run_command(*flags, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    folder = tmp_path / "my results"
    names = ["1-doctor.log", "8-nccl-speed.log", "nccl.json", "summary.txt"]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert "more than plain NCCL's" in (folder / "summary.txt").read_text()
    assert "is not empty" in run_command(*flags, cwd=tmp_path).stderr


def test_without_a_gpu_it_says_so(tmp_path):
    result = run_command("--results", "out", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "there is no GPU" in result.stderr


def test_the_limits_add_up_to_less_than_8_minutes():
    assert sum(stage.seconds for stage in accept.STAGES.values()) < 8 * 60


@pytest.mark.parametrize(
    ("first", "outcome", "goes_on"),
    [("pass", "passed", True), ("exit(3)", "FAILED", True), ("signal.pause()", "TIMED OUT", False)],
)
def test_a_stage_goes_on_after_a_failure_and_ends_at_its_limit(first, outcome, goes_on, tmp_path):
    commands = [[sys.executable, "-c", f"import signal; {each}"] for each in (first, "print(6*7)")]
    stage = accept.Stage(accept.TIME_TO_REPORT + (PATIENCE if goes_on else 1), lambda _: commands)
    assert accept.run_stage(stage, None, tmp_path / "log") == outcome
    assert ("42" in (tmp_path / "log").read_text().splitlines()) == goes_on
