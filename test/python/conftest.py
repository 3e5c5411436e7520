import os
import sys

import pytest

from command_line import BUILD, LAUNCH_VARIABLES

# Ranks are forked from this process, so it must stay free of threads: no BLAS pool, torch or JAX.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
for name in [name for name in os.environ if name.startswith(LAUNCH_VARIABLES)]:
    del os.environ[name]
sys.path.insert(0, str(BUILD / "python"))
pytest.register_assert_rewrite("checks", "jobs", "reference")

from jobs import BACKENDS, Job  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of the doubles")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[1, 2, 3, 5], ids="{}ranks".format)
def job(request, backend):
    """Every backend at every rank count of the conformance suite."""
    return Job(request.param, backend)
