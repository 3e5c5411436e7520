import pytest

from command_line import prepare_for_forking

# Ranks are forked from this process, so it must stay free of threads: no BLAS pool, torch or JAX.
prepare_for_forking()

from jobs import BACKENDS, Job  # noqa: E402
from ports import release_ports  # noqa: E402, F401


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of the doubles")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[1, 2, 3, 5], ids="{}ranks".format)
def job(request, backend):
    """Every backend at every rank count of the conformance suite."""
    return Job(request.param, backend)
