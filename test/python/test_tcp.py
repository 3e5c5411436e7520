"""What is particular to the backends tcp and shm+tcp."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
import rankwise.rpc
from command_line import PATIENCE, REPO, environment
from hosts import Network
from jobs import Job, Launched, Spread, context, die, eventually, raises
from marks import needs_hosts
from strangers import listening_ports


def count(what):
    return len(os.listdir(f"/proc/self/{what}"))


def talk_to_all(group, length):
    x = np.full((group.size, length), group.rank, np.float32)
    assert (np.arange(group.size) == group.all_to_all(x).T).all()
    sends = [group.isend(x[0], peer) for peer in range(group.size)]
    for peer in range(group.size):
        group.recv(got := np.empty_like(x[0]), peer)
        assert (got == peer).all()
    for send in sends:
        send.wait()


def test_threads_do_not_grow_with_peers_and_pairs_connect_when_needed():
    def body(rank):
        before = count("task")
        with rw.init_process_group() as group:
            group.all_reduce(np.ones(10))
            few = count("fd")
            group.barrier()
            talk_to_all(group, 3000)
            added = count("task") - before, count("fd") - few, len(listening_ports())
            group.barrier()
            return added

    for rank, (threads, descriptors, ports) in enumerate(Launched(16, "tcp").spawn(body)):
        # Four peers had a connection for collectives, and each has now got two for messages.
        assert (threads <= 4, descriptors, ports) == (True, 11 + 2 * 15, 2 + (rank == 0))


def test_a_send_of_128_kib_needs_no_receive():
    def body(group):
        x = np.full(128 << 10, group.rank, np.uint8)
        for _ in range(100):
            group.send(x, 1 - group.rank)
        longer = group.isend(np.append(x, x[:1]), 1 - group.rank, tag=1)
        group.barrier()
        assert not longer.done()
        group.barrier()
        group.recv(np.append(x, x[:1]), tag=1)
        for _ in range(100):
            group.recv(x)
            assert (x == 1 - group.rank).all()
        longer.wait()

    Job(2, "tcp").run(body)


@pytest.mark.parametrize("encrypt", ["0", "1"])
def test_a_long_message_moves_and_needs_no_copy_while_both_programs_compute(encrypt):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    arrived = context.Event()

    def body(group):
        x = np.full(128 << 20, 7 - group.rank, np.uint8)
        before = peak()
        work = group.isend(x, 1) if group.rank == 0 else group.irecv(x, 0)
        if group.rank == 1:
            eventually(lambda: (x[:: 1 << 16] == 7).all())
            arrived.set()
        assert arrived.wait(PATIENCE)
        work.wait()
        assert x.min() == 7 and peak() - before < 16 << 20

    Job(2, "tcp", RANKWISE_ENCRYPT=encrypt).run(body)


@pytest.mark.parametrize("backend", ["tcp", "shm+tcp"])
def test_strangers_that_never_stop_calling_do_no_harm(backend):
    def pester(ports, stop):
        held = []
        for number in range(3000):
            with contextlib.suppress(OSError):
                held.append(socket.create_connection(ports[number % len(ports)], timeout=5))
                held[-1].send(
                    [b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x02"][number // 3 % 3]
                )
            if len(held) > 200:
                held.pop(0).close()
            if stop.wait(0.0005):
                break
        for each in held:
            each.close()

    def body(world):
        ports = sorted(listening_ports())
        thread = threading.Thread(target=pester, args=(ports, stop := threading.Event()))
        thread.start()
        for _ in range(10):
            with world.split(0) as group:
                talk_to_all(group, 100_000)
        stop.set()
        thread.join()

    Launched(3, backend).run(body)


@needs_hosts
@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_a_firewall_needs_only_the_range(ipv6):
    def body(group):
        talk_to_all(group, 100_000)
        rw.rpc.init_rpc(f"worker{group.rank}")
        assert rw.rpc.rpc_sync(f"worker{(group.rank + 2) % 4}", abs, (-3,)) == 3
        rw.rpc.join_rpc()
        with raises(rw.PeerLostError, ranks=[0]):
            group.barrier()
            die() if group.rank == 0 else group.barrier()
        with group.shrink() as rest:
            assert rest.all_reduce(1) == 3

    with Network(2, ipv6=ipv6) as network:
        job = Spread(network, "aabb", RANKWISE_PORT_RANGE=" 20000 - 20006 ")
        job.port = 29500
        rule = "iifname eth0 tcp flags == syn tcp dport != { 29500, 20000-20006 } drop"
        for host in network.hosts:
            chain = f"chain c {{ type filter hook input priority 0; {rule}; }}"
            host.run("nft", f"table inet t {{ {chain}; }}")
        job.run(body, killed=[0])


@needs_hosts
def test_a_range_that_is_too_small_is_named():
    def body(_):
        with raises(rw.RendezvousError, "RANKWISE_PORT_RANGE=20000-20000 are in use"):
            rw.init_process_group()

    with Network(2) as network:
        Spread(network, "aab", RANKWISE_PORT_RANGE="20000").spawn(body)


@pytest.mark.parametrize("typed", ["many", "0-9", "9-8", "1-65536", "1-2-3", "5-"])
def test_a_bad_range_is_named(typed):
    def body(_):
        with raises(ValueError, f'RANKWISE_PORT_RANGE="{typed}"'):
            rw.init_process_group()

    Job(1, RANKWISE_PORT_RANGE=typed).spawn(body)


@needs_hosts
@pytest.mark.parametrize("how", ["link down", "packets dropped"])
@pytest.mark.parametrize("call", ["all_reduce", "long send", "recv"])
def test_a_dead_data_link_is_named_while_the_stores_link_lives(call, how):
    def body(group):
        x = np.ones(1 << 22 if call == "long send" else 10)
        group.send(x, 1) if group.rank == 0 else group.recv(x)
        parts = ["node-a", "node-b", "the link from 10.78.0.", "for 2 s"]
        with raises(rw.PeerLostError, *parts, ranks=[0, 1]):
            group.barrier()
            if group.rank == 1 and how == "link down":
                network.hosts[1].ip("link set eth1 down")
            elif group.rank == 1:
                network.switch.ip("link set eth1-node-b nomaster")
            while True:
                if call == "all_reduce":
                    group.all_reduce(x)
                elif call == "long send" and group.rank == 0:
                    group.send(x, 1)
                else:
                    group.recv(x)

    with Network(2) as network:
        for number, host in enumerate(network.hosts, 1):
            host.run("sysctl", "-q", "net.ipv4.conf.all.arp_ignore=1")
            host.plug(network.switch, "eth1", f"10.78.0.{number}")
        variables = {"GLOO_SOCKET_IFNAME": "eth1", "RANKWISE_HEARTBEAT_TIMEOUT": "2"}
        Spread(network, "ab", **variables).run(body)


def test_a_pause_of_the_whole_job_in_mid_transfer_is_no_dead_link():
    def body(group):
        pids = group.all_gather_object(os.getpid())
        x = np.ones(1 << 23)
        if group.rank == 0:
            # The receiver stops first, so that the sender's window is closed during the pause.
            script = "sleep 0.2; kill -STOP $2; sleep 0.2; kill -STOP $1; sleep 7; kill -CONT $1 $2"
            pauser = subprocess.Popen(["sh", "-c", script, "sh", *map(str, pids)])
        while group.broadcast(group.rank == 0 and pauser.poll() is None, 0):
            group.broadcast(x, 0)

    Job(2, "tcp", RANKWISE_HEARTBEAT_TIMEOUT="2").run(body)


@needs_hosts
@pytest.mark.slow
def test_the_tcp_benchmark_runs():
    flags = ["--rounds", "1", "--sizes", "3", "-e", "64", "-n", "10"]
    command = [sys.executable, REPO / "benchmarks/compare/tcp.py", *flags]
    text = subprocess.check_output(command, env=environment(), text=True, timeout=3 * PATIENCE)
    assert text.count("all cells") == 2
    assert "of the link" in text and "times the cap" in text and "messages with all" in text
