import pytest

from command_line import prepare_for_forking

# Ranks are forked from this process, so it must stay free of threads: no BLAS pool, torch or JAX.
prepare_for_forking()

from jobs import BACKENDS, Job  # noqa: E402
from ports import release_ports  # noqa: E402, F401

# The quick run has every rank count and every transport. The full run has all their pairs.
_QUICK_JOBS = {
    "shm": (1, 2, 3, 5),
    "tcp": (2, 3),
    "shm+tcp": (5,),
    "gloo": (3,),
    "shm+gloo": (),
    "ucx": (2,),
    "shm+ucx": (),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        sizes = _QUICK_JOBS.get(chosen.get("backend"))
        if sizes == () or (sizes and "job" in chosen and chosen["job"] not in sizes):
            item.add_marker("slow")
        # Most faults are handled above the transport, so only losses are tried on every one.
        is_fault = item.path.parent.name == "faults" and item.path.name != "test_loss.py"
        if is_fault and chosen.get("backend") in ("gloo", "ucx"):
            item.add_marker("slow")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs in place of the doubles")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[1, 2, 3, 5], ids="{}ranks".format)
def job(request, backend):
    """Every backend at every rank count of the conformance suite."""
    return Job(request.param, backend)
