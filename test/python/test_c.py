"""The C interface, from a program of our own and from LightGBM."""

import importlib.util
import re
from pathlib import Path

import pytest

import rankwise as rw
from command_line import BUILD, environment, rankwise
from ports import reserved_port


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_every_call(backend):
    program = BUILD / "test" / "cpp" / "rankwise-c-calls"
    result = rankwise("run", "-n", 3, program, env=environment(RANKWISE_BACKEND=backend))
    assert result.stdout.count(f"{rw.__version__} on {backend}\n") == 3


def test_lightgbm_gets_the_model_of_its_own_sockets(tmp_path):
    package = Path(importlib.util.find_spec("lightgbm").origin).parent
    train = [
        "run",
        "-n",
        2,
        BUILD / "examples" / "rankwise-lightgbm",
        package / "lib" / "lib_lightgbm.so",
    ]
    sockets = ",".join(f"127.0.0.1:{reserved_port()}" for _ in range(2))
    assert "over rankwise" in rankwise(*train, tmp_path / "ours").stdout
    assert "over LightGBM's sockets" in rankwise(*train, tmp_path / "theirs", sockets).stdout
    model = (tmp_path / "ours").read_text()
    assert model == (tmp_path / "theirs").read_text()
    assert re.findall(r"^internal_count=(\d+)", model, re.MULTILINE) == ["40000"] * 100
