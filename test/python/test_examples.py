"""The examples learn, and learn the same whatever the number of ranks."""

import re
import subprocess

import numpy as np
import pytest

from command_line import BUILD, PATIENCE, REPO, environment, rankwise


def accuracy(stdout: str) -> float:
    [percent] = re.findall(r"^Test accuracy: ([\d.]+)%", stdout, re.MULTILINE)
    return float(percent)


def check_rank_counts(program, load, directory, counts=(1, 2, 3, 4)):
    weights = {}
    for ranks in counts:
        path = directory / f"weights{ranks}"
        stdout = rankwise("run", "-n", ranks, program, "--save", path).stdout
        assert f"over {ranks} rank" in stdout
        losses = [float(loss) for loss in re.findall(r"^epoch.*loss (\S+)", stdout, re.MULTILINE)]
        assert losses[-1] < losses[0] / 2
        assert accuracy(stdout) > 95
        weights[ranks] = load(path)
        np.testing.assert_allclose(weights[ranks], weights[1], rtol=0, atol=1e-9, equal_nan=False)


def test_digits(tmp_path):
    check_rank_counts(REPO / "examples" / "digits.py", np.load, tmp_path)


@pytest.mark.slow
def test_digits_with_jax(tmp_path):
    check_rank_counts(REPO / "examples" / "jax_digits.py", np.load, tmp_path, (1, 3))


@pytest.mark.parametrize(
    ("victims", "rest"), [([0], [1, 2, 3]), pytest.param([1, 3], [0, 2], marks=pytest.mark.slow)]
)
def test_survivors_reach_the_weights_of_a_job_that_lost_nobody(victims, rest, tmp_path):
    script = [REPO / "examples" / "survivor.py", "--save"]
    rankwise("run", "-n", 1, *script, tmp_path / "one", "--kill")
    result = rankwise(
        "run", "-n", 4, "--min-ranks", 2, *script, tmp_path / "few", "--kill", *victims
    )
    assert f"finished by ranks {rest}" in result.stdout
    assert result.stderr.count("killed by SIGKILL; the job goes on") == len(victims)
    assert accuracy(result.stdout) > 95
    np.testing.assert_allclose(np.load(tmp_path / "few"), np.load(tmp_path / "one"), atol=1e-9)


@pytest.mark.slow
def test_a_pipeline_with_data_parallelism_matches_one_process(tmp_path):
    def train(*flags):
        path = tmp_path / "weights"
        stdout = rankwise("run", *flags, REPO / "examples" / "pipeline.py", "--save", path).stdout
        assert accuracy(stdout) > 95
        return stdout, np.load(path)

    _, alone = train("-n", 1)
    for ranks, mesh, shape in [(4, "2,-2", {"pp": 2, "dp": 2}), (3, "pp=3", {"dp": 1, "pp": 3})]:
        stdout, weights = train("-n", ranks, "--mesh", mesh)
        assert str(shape) in stdout
        np.testing.assert_allclose(weights, alone, rtol=0, atol=1e-9, equal_nan=False)


@pytest.mark.slow
def test_a_parameter_server_reaches_the_same_weights_with_any_number_of_trainers(tmp_path):
    def train(ranks):
        script = REPO / "examples" / "parameter_server.py"
        assert accuracy(rankwise("run", "-n", ranks, script, "--save", tmp_path / "w").stdout) > 95
        return np.load(tmp_path / "w")

    np.testing.assert_allclose(train(4), train(2), rtol=0, atol=1e-9, equal_nan=False)


def test_cpp_trainer(tmp_path):
    check_rank_counts(BUILD / "examples" / "rankwise-trainer", np.loadtxt, tmp_path)


def test_outside_project_uses_the_installed_package(tmp_path):
    def call(*command):
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment(), timeout=3 * PATIENCE
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    prefix, build = tmp_path / "prefix", tmp_path / "build"
    call("cmake", "--install", BUILD, "--prefix", tmp_path / "staged")
    # An installation must not remember where it was put.
    (tmp_path / "staged").rename(prefix)
    assert not (prefix / "include" / "rankwise" / "detail").exists()
    call("cmake", "-S", REPO / "examples", "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)

    trainer = build / "rankwise-trainer"
    assert re.search(rf"librankwise\S* => {re.escape(str(prefix))}", call("ldd", trainer))
    assert accuracy(call(trainer)) > 95
    assert accuracy(rankwise("run", "-n", 2, trainer).stdout) > 95


def test_the_tasks_of_mpi4pys_tutorial():
    assert rankwise("run", "-n", 3, REPO / "examples" / "from_mpi4py.py").stdout.count("done") == 6
