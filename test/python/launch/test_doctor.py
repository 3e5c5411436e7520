"""`rankwise doctor`. Other launchers' tests run it too."""

import contextlib
import os
import re

import pytest

import rankwise as rw
from command_line import RANKWISE, environment, rankwise
from hosts import Network
from programs import ended, running


def report(code=0, **variables):
    stdout = rankwise("doctor", code=code, env=environment(**variables)).stdout
    return dict(line.split(maxsplit=1) for line in stdout.splitlines())


def test_alone():
    rows = report(CUDA_VISIBLE_DEVICES="")
    assert rows["rankwise"].startswith(rw.__version__)
    assert all(rows[backend].startswith("usable") for backend in ("shm", "tcp", "gloo"))
    assert rows["secret"] == f"the key file {os.environ['XDG_CONFIG_HOME']}/rankwise/key"
    assert rows["encryption"].startswith("TLS 1.3 for all that leaves")
    assert re.match(r"usable.*UCX 1\.\d+.* has .*tcp \(.*lo", rows["ucx"])
    assert re.match(r"not usable: .*(driver|GPU)", rows["nccl"])
    assert rows["simd"] in ("sse2", "avx2", "avx512", "neon")
    assert rows["launcher"].startswith("none")
    assert rows["address"].startswith("127.0.0.1")


def test_it_says_what_the_variables_have_changed():
    rows = report(RANKWISE_TOKEN="hush", RANKWISE_ENCRYPT="0")
    assert rows["secret"] == "RANKWISE_TOKEN"
    assert "all but arrays" in rows["encryption"]


def test_bad_settings_are_named():
    assert "WORLD_SIZE, MASTER_ADDR, MASTER_PORT are not set" in report(1, RANK="1")["launcher"]
    assert "absent0" in report(1, GLOO_SOCKET_IFNAME="absent0")["address"]


def doctors(network, *arguments):
    stack = contextlib.ExitStack()
    flags = ["run", "-n", 2, "--nnodes", 2, "--master-addr", "node-a"]
    program = ["-m", "rankwise", "doctor", *arguments]
    commands = [
        [*host.prefix(), *RANKWISE, *flags, "--node-rank", node, *program]
        for node, host in enumerate(network.hosts)
    ]
    return stack, [stack.enter_context(running(command)) for command in commands]


def test_a_job_on_two_hosts(network):
    stack, launchers = doctors(network)
    with stack:
        text, rest = ended(launchers, 0, 0)
    assert re.search(r"3 +node-b +10\.77\.0\.2 ", text)
    assert text.endswith("All 4 ranks reach each other, over shm+tcp.\n")
    assert rest == ""


@pytest.mark.usefixtures("network")  # For its check of the privilege.
def test_a_link_that_drops_large_packets_is_found():
    with Network(2) as own:
        rule = "type filter hook input priority 0; iifname eth0 meta length > 1400 drop;"
        own.hosts[1].run("nft", f"table inet mtu {{ chain large {{ {rule} }}; }}")
        stack, launchers = doctors(own, "--timeout", 2)
        with stack:
            texts = ended(launchers, 1, 1)
    assert "reach each other" not in texts[0]
    assert re.search(r"TimeoutError: .*rank", "".join(texts))
