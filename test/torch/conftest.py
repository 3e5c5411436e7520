"""These tests have a pytest process of their own, because it holds torch for its ranks to inherit.

It must start no threads and run no backward pass, so references are computed in the ranks too.
"""

import os

import pytest

from command_line import prepare_for_forking

prepare_for_forking()
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from hosts import Network, may_make_hosts  # noqa: E402
from ports import release_ports  # noqa: E402, F401
from torch_jobs import TorchJob  # noqa: E402


@pytest.fixture
def network():
    if not may_make_hosts():
        pytest.skip("needs root, to make namespaces")
    with Network(2) as made:
        yield made


@pytest.fixture
def hosts(network):
    return network.hosts


@pytest.fixture
def pair(tmp_path):
    return TorchJob(2, tmp_path)


@pytest.fixture(params=[(1, "shm"), (2, "shm"), (3, "tcp"), (4, "shm+tcp")], ids=str)
def job(request, tmp_path):
    size, backend = request.param
    return TorchJob(size, tmp_path, backend)
