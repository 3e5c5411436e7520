"""The C interface, from a program of our own and from LightGBM."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

import rankwise as rw
from command_line import BUILD, PATIENCE, RANKWISE, environment, rankwise
from hosts import Network
from marks import needs_hosts


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_every_call(backend):
    program = BUILD / "test" / "cpp" / "rankwise-c-calls"
    result = rankwise("run", "-n", 3, program, env=environment(RANKWISE_BACKEND=backend))
    assert result.stdout.count(f"{rw.__version__} on {backend}\n") == 3


@needs_hosts
def test_lightgbm_gets_the_model_of_its_own_sockets(tmp_path):
    package = Path(importlib.util.find_spec("lightgbm").origin).parent
    program = [BUILD / "examples" / "rankwise-lightgbm", package / "lib" / "lib_lightgbm.so"]
    assert "over rankwise" in rankwise("run", "-n", 2, *program, tmp_path / "ours").stdout
    # LightGBM cannot take over a port that is being held for it, so it gets a host of its own.
    with Network(1) as network:
        theirs = [*program, tmp_path / "theirs", "127.0.0.1:12400,127.0.0.1:12401"]
        command = [*network.hosts[0].prefix(), *RANKWISE, "run", "-n", "2", *theirs]
        output = subprocess.check_output(command, env=environment(), text=True, timeout=PATIENCE)
    assert "over LightGBM's sockets" in output
    model = (tmp_path / "ours").read_text()
    assert model == (tmp_path / "theirs").read_text()
    assert re.findall(r"^internal_count=(\d+)", model, re.MULTILINE) == ["40000"] * 100
