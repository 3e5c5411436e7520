"""Jobs on separate hosts: network namespaces with their own names, joined by veth pairs."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import PATIENCE, REPO, environment, rankwise
from hosts import Network
from jobs import Spread, die, raises
from marks import needs_hosts
from reference import assert_same, inputs, reduced

pytestmark = needs_hosts


@pytest.fixture
def network():
    with Network(2) as made:
        yield made


@pytest.fixture(params=["auto", pytest.param("shm+gloo", marks=pytest.mark.slow), "shm+ucx"])
def composed(request):
    return request.param


def bytes_on(interface):
    """Sent and received by this host."""
    [row] = re.findall(rf"{interface}:(.*)", Path("/proc/net/dev").read_text())
    return int(row.split()[0]) + int(row.split()[8])


def work_out(group):
    rank, size = group.rank, group.size
    for length in (3, 300_001):
        xs = inputs(size, (size, length))
        assert_same(group.all_reduce(xs[rank].copy()), reduced(xs))
        assert_same(group.reduce_scatter(xs[rank]), reduced(xs)[rank])
        assert_same(group.all_gather(xs[rank]), np.stack(xs))
        assert_same(group.broadcast(xs[rank].copy(), size - 1), xs[-1])
        assert_same(group.all_to_all(xs[rank]), np.stack([x[rank] for x in xs]))
        sends = [group.isend(xs[rank], peer) for peer in range(size)]
        for peer in range(size):
            group.recv(got := np.empty_like(xs[0]), peer)
            assert_same(got, xs[peer])
        for send in sends:
            send.wait()
    return group.backend, group.local_rank


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6 only"])
@pytest.mark.parametrize("places", ["aabb", "aaab", "abba"])
def test_shared_memory_is_composed_with_the_network(composed, places, ipv6):
    name = "shm+tcp" if composed == "auto" else composed
    with Network(2, ipv6=ipv6) as network:
        expected = [(name, places[:rank].count(host)) for rank, host in enumerate(places)]
        assert Spread(network, places, composed).run(work_out) == expected


@pytest.mark.parametrize("backend", ["tcp", "gloo", "ucx"])
def test_the_network_alone(network, backend):
    assert {name for name, _ in Spread(network, "aabb", backend).run(work_out)} == {backend}


def test_shm_alone_is_refused(network):
    def body(_):
        with raises(rw.RendezvousError, "rank 2 cannot share memory", ranks=[2]):
            rw.init_process_group()

    Spread(network, "aab", "shm").spawn(body)


@pytest.mark.parametrize(
    ("places", "ipv6"),
    [
        ("aabc", False),
        *(pytest.param("aabb", ipv6, marks=pytest.mark.slow) for ipv6 in (False, True)),
    ],
)
def test_digits_learns_as_on_one_host_and_shows_nothing_on_the_wire(places, ipv6, tmp_path):
    script = [REPO / "examples" / "digits.py", "--save"]
    alone = rankwise("run", "-n", 1, *script, tmp_path / "one").stdout
    with Network(len(set(places)), ipv6=ipv6) as network, contextlib.ExitStack() as stack:
        job = Spread(network, places)
        ranks = []
        with network.hosts[0].capture() as frames:
            for rank, host in enumerate(job.hosts):
                command = [*host.prefix(), sys.executable, *script, tmp_path / "many"]
                env = environment(**job.variables(rank), OMP_NUM_THREADS="1")
                process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
                ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            spread = ranks[0].communicate(timeout=PATIENCE)[0]
            assert [process.wait(PATIENCE) for process in ranks] == [0] * 4
    assert spread.splitlines()[-1] == alone.splitlines()[-1]
    np.testing.assert_allclose(np.load(tmp_path / "many"), np.load(tmp_path / "one"), atol=1e-9)

    key = Path(os.environ["XDG_CONFIG_HOME"], "rankwise", "key").read_text().strip()
    assert len(frames) > 1 << 20
    assert not any(text in frames for text in (key.encode(), bytes.fromhex(key), b"world"))
    # Gradients in the clear repeat a few bytes, in their exponents and in their runs of zeros.
    counts = np.bincount(np.frombuffer(frames, np.uint8))
    assert bytes(64) not in frames and counts[0x3F] < 1.2 * np.median(counts)


@pytest.mark.parametrize("places", ["aabb", "abab", "aaab"])
def test_a_hosts_contribution_crosses_once(network, places):
    x = np.ones(1 << 20, np.float32)

    def body(world):
        here = world.split(ord(places[world.rank]))
        assert here.backend == "shm"
        calls = [
            lambda: world.all_reduce(x),
            lambda: world.broadcast(x, 3),
            lambda: world.all_gather(x),
            lambda: world.reduce_scatter(x),
            lambda: here.all_reduce(x),
        ]
        crossings = []
        for call in calls:
            before = bytes_on("eth0")
            world.barrier()
            call()
            world.barrier()
            crossings.append(round((bytes_on("eth0") - before) / x.nbytes))
        return crossings

    assert Spread(network, places).run(body)[0] == [2, 1, 4, 1, 0]


@pytest.mark.parametrize(("places", "times"), [("aabb", 3), ("aab", 2.33), ("ab", 2)])
def test_only_the_partial_sums_of_several_ranks_cross_as_float32(network, places, times):
    x = np.ones(1 << 22, np.float16)

    def body(world):
        before = bytes_on("eth0")
        world.barrier()
        assert (world.all_reduce(x) == world.size).all()
        world.barrier()
        return (bytes_on("eth0") - before) / x.nbytes

    assert Spread(network, places).run(body)[0] == pytest.approx(times, 0.05)


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "broadcast", "all_gather"])
def test_the_ranks_of_a_host_share_its_traffic(network, name):
    x = np.ones((4, 1 << 19), np.float32)

    def body(world):
        getattr(world, name)(x)
        world.barrier()
        sockets = subprocess.check_output(["ss", "-tipnHO"], text=True).splitlines()
        own = " ".join(line for line in sockets if f"pid={os.getpid()}," in line)
        return world.all_gather(sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", own))))

    traffic = Spread(network, "abab").run(body)[0]
    assert x.nbytes / 4 <= min(traffic) <= max(traffic) < 1.1 * min(traffic)


@pytest.mark.parametrize("own_name", ["127.0.1.1", None])
@pytest.mark.parametrize("backend", ["auto", "gloo", "ucx"])
def test_a_host_need_not_know_its_own_address(network, own_name, backend):
    a, b = network.hosts
    a.know({"node-a": own_name} if own_name else {})
    b.know({"node-a": a.address} | ({"node-b": own_name} if own_name else {}))
    for host in (a, b):  # An interface that leads nowhere, and comes first by name.
        host.ip("link add dead0 type bridge", "address add 10.1.1.1/24 dev dead0")
        host.ip("link set dead0 up")
    Spread(network, "aabb", backend).run(work_out)


@pytest.mark.parametrize(
    ("backend", "variables"),
    [
        ("auto", {"GLOO_SOCKET_IFNAME": " ib0, eth1"}),
        ("ucx", {"GLOO_SOCKET_IFNAME": "eth1"}),
        ("ucx", {"UCX_NET_DEVICES": "eth1"}),
    ],
)
def test_a_variable_chooses_the_interface(network, backend, variables):
    for number, host in enumerate(network.hosts, 1):
        host.run("sysctl", "-q", "net.ipv4.conf.all.arp_ignore=1")
        host.plug(network.switch, "eth1", f"10.78.0.{number}")

    def body(group):
        group.all_reduce(np.ones(1 << 20))
        group.barrier()
        return bytes_on("eth0") < 1 << 20 < bytes_on("eth1")

    assert all(Spread(network, "ab", backend, **variables).run(body))


def test_an_unknown_interface_is_named_with_the_choices(network):
    def body(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "eth7" if rank == 2 else "eth0"
        parts = ["rank 2 (node-b", 'GLOO_SOCKET_IFNAME="eth7"', "eth0 (10.77.0.2)"]
        with raises(rw.RendezvousError, *parts, ranks=[2]):
            rw.init_process_group()

    Spread(network, "aab").spawn(body)


def test_an_interface_that_ucx_cannot_find_is_named(network):
    network.hosts[1].run("mount", "-t", "tmpfs", "none", "/sys/class/net")

    def body(_):
        with raises(rw.RendezvousError, "rank 1 (node-b", "eth0", "/sys/class/net", ranks=[1]):
            rw.init_process_group()

    Spread(network, "ab", "ucx").spawn(body)


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_an_unreachable_peer_is_named_with_the_addresses(network, composed, verdict):
    job = Spread(network, "aabb", composed)
    for host in network.hosts:
        only_the_store = f"iifname eth0 tcp dport != {job.port} tcp flags == syn {verdict}"
        chain = f"chain c {{ type filter hook input priority 0; {only_the_store}; }}"
        host.run("nft", f"table inet t {{ {chain}; }}")

    def body(_):
        parts = ["rank 0 (node-a", "rank 2 (node-b", "cannot connect", "10.77.0.1", "10.77.0.2"]
        with raises(rw.RendezvousError, *parts, ranks=[0, 2]):
            rw.init_process_group(timeout=8)

    job.spawn(body)


@pytest.mark.parametrize("victim", [1, 2])
def test_a_death_is_named_with_its_host(network, composed, victim):
    def body(group):
        with raises(rw.PeerLostError, f"rank {victim} (node-{'aabb'[victim]}", ranks=[victim]):
            group.barrier()
            if group.rank == victim:
                die()
            group.all_reduce(np.ones(1 << 20))

    Spread(network, "aabb", composed).run(body, killed=[victim])


def test_a_cut_link_is_noticed_on_both_sides(network, composed):
    def body(group):
        with raises(rw.PeerLostError) as caught:
            group.barrier()
            if group.rank == 3:
                network.switch.ip("link set eth0-node-b down")
            while True:
                group.all_reduce(np.ones(1 << 18))
        return caught.value.ranks[0] // 2

    job = Spread(network, "aabb", composed, RANKWISE_HEARTBEAT_TIMEOUT="3")
    assert job.run(body) == [1, 1, 0, 0]


@pytest.mark.parametrize("backend", ["auto", "tcp", "gloo", "ucx", "shm+ucx"])
def test_after_a_partition_of_equal_halves_the_side_with_the_store_goes_on(network, backend):
    def body(group):
        with raises(rw.PeerLostError, "no heartbeat"):
            group.barrier()
            if group.rank == 3:
                network.hosts[1].cut_off()
            while True:
                group.all_reduce(np.ones(1 << 18))
        if group.rank >= 2:
            with raises(rw.PeerLostError, "no majority", ranks=[0, 1]):
                group.shrink()
            return None
        with group.shrink() as rest:
            return rest.all_gather_object(group.rank)

    job = Spread(network, "aabb", backend, RANKWISE_HEARTBEAT_TIMEOUT="2")
    assert job.run(body) == [[0, 1], [0, 1], None, None]


def test_a_connection_that_is_reset_between_live_ranks_is_named(network, composed):
    job = Spread(network, "ab", composed)

    def body(group):
        with raises(rw.PeerLostError, "lost its connection with", "node-a", "node-b", ranks=[0, 1]):
            group.barrier()
            rule = f"iifname eth0 tcp sport != {job.port} reject with tcp reset"
            chain = f"chain c {{ type filter hook input priority 0; {rule}; }}"
            if group.rank == 1:
                network.hosts[1].run("nft", f"table inet t {{ {chain}; }}")
            while True:
                group.all_reduce(np.ones(10))

    job.run(body)


def test_ranks_meet_through_a_store_that_goes_by_name(network):
    job = Spread(network, "aab")
    network.hosts[0].know({"node-a": "127.0.1.1"})

    def body(rank):
        store = rw.TCPStore("node-a", job.port, is_server=rank == 0)
        with rw.Group(store=store) as group:
            return group.all_reduce(1), socket.gethostname()

    assert job.spawn(body) == [(3, "node-a"), (3, "node-a"), (3, "node-b")]


@pytest.mark.slow
def test_the_network_benchmark_runs():
    command = [
        sys.executable,
        REPO / "benchmarks/compare/network.py",
        "--layout",
        "2+1",
        "--no-mpi",
    ]
    flags = ["--rounds", "1", "--largest", "8", "--transport", "ucx", "--delay", "1"]
    text = subprocess.check_output([*command, *flags], env=environment(), text=True)
    assert "(shm+ucx)" in text
    assert float(re.search(r"8 B +([\d.]+)", text)[1]) > 900  # No call can outrun the link.
    assert re.search(r"all cells +torch Gloo [\d.]+", text)


@pytest.mark.slow
def test_the_fault_benchmark_finds_nothing_wrong():
    command = [sys.executable, REPO / "benchmarks/faults/inject.py", "--rounds=1", "--trials=30"]
    flags = ["--backends", "tcp", "shm+tcp", "shm+gloo", "shm+ucx", "--patience", "2"]
    done = subprocess.run([*command, *flags], env=environment(), text=True, stdout=subprocess.PIPE)
    text = done.stdout
    assert done.returncode == 0, text
    assert re.search(r"^SIGKILL +torch Gloo", text, re.MULTILINE)
    assert re.search(r"^partition +rankwise shm\+tcp +\d", text, re.MULTILINE)
    assert "30 trials" in text
    assert "0 went wrong" in text


@pytest.mark.slow
def test_the_healing_benchmark_finds_nothing_wrong():
    command = [sys.executable, REPO / "benchmarks/faults/heal.py", "--rounds=1", "--ranks=4"]
    flags = ["--trials=20", "--cycles=30", "--backends", "shm+tcp", "--patience", "2"]
    done = subprocess.run([*command, *flags], env=environment(), text=True, stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout
    assert re.search(r"^ +4 ranks shm\+tcp( +[\d.]+){6}$", done.stdout, re.MULTILINE)
    assert "20 trials" in done.stdout
    assert "0 went wrong" in done.stdout


def test_the_store_benchmark_runs():
    command = [
        sys.executable,
        REPO / "benchmarks/compare/store.py",
        "--ranks",
        "40",
        "--rounds",
        "1",
    ]
    text = subprocess.check_output(command, env=environment(), text=True, timeout=PATIENCE)
    rows = [line.split()[:3] for line in text.splitlines()[2:]]
    assert rows == [["rankwise", "join", "40"], ["rankwise", "keys", "40"], ["torch", "keys", "40"]]
