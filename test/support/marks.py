"""Marks for tests that need a privilege."""

import pytest

from hosts import may_make_hosts

needs_hosts = pytest.mark.skipif(not may_make_hosts(), reason="needs root, to make namespaces")
