import pytest

from hosts import Network, may_make_hosts
from programs import Program


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path)


@pytest.fixture(scope="module")
def network():
    if not may_make_hosts():
        pytest.skip("needs root, to make namespaces")
    with Network(2) as made:
        yield made
