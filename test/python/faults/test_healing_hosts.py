"""Partitions, lost hosts and new hosts, in network namespaces."""

import os
import signal
import time

import pytest

import rankwise as rw
from hosts import Network
from jobs import Spread, context, die, freeze, raises
from marks import needs_hosts
from membership import grow_to, lose, work_out

pytestmark = needs_hosts

QUICK = {"RANKWISE_HEARTBEAT_TIMEOUT": "1.5"}


@pytest.fixture
def network():
    with Network(3) as made:
        yield made


@pytest.mark.parametrize("backend", ["tcp", "shm+tcp", "gloo", "shm+gloo", "ucx", "shm+ucx"])
@pytest.mark.parametrize("places", ["aa+bb", "a+b"])
def test_a_job_on_one_host_takes_in_a_new_one(network, places, backend):
    # As on Debian, the host's own name leads to loopback there.
    network.hosts[0].know({"node-a": "127.0.1.1"})
    job = Spread(network, places, backend)

    def body(_):
        with grow_to(rw.Group(), len(job.hosts)) as group:
            lose(group, 0)
            with group.shrink() as rest:
                return work_out(rest)[1]

    assert job.spawn(body, killed=[0])[-1] == [*range(1, len(job.hosts))]


@pytest.mark.parametrize("first_host", ["lives", "is lost"])
@pytest.mark.parametrize("given", ["node-c", "10.77.0.2", " node-a , node-c,"])
def test_a_newcomer_needs_only_the_address_of_a_living_host(network, first_host, given):
    ready = context.Event()

    def body(rank):
        if rank == 3:
            assert ready.wait(60)
            os.environ["MASTER_ADDR"] = given
        group = rw.Group()
        if rank < 3 and first_host == "is lost":
            lose(group, 0)
            with group:
                group = group.shrink()
            if rank == 1:
                network.hosts[0].cut_off()
            group.barrier()
        ready.set()
        with grow_to(group, 4 if first_host == "lives" else 3) as group:
            return work_out(group)[1]

    results = Spread(network, "abc+b").spawn(body, killed=[0] * (first_host == "is lost"))
    assert results[3] == [0, 1, 2, 3][first_host == "is lost" :]


@pytest.mark.parametrize(
    ("places", "winners"),
    [("abbc", [1, 2, 3]), ("aaab", [0, 1, 2]), ("aabc", [0, 1]), ("ab", [0])],
    ids=["the coordinator in the minority", "in the majority", "a tie", "two ranks"],
)
def test_after_a_partition_one_side_goes_on_and_the_other_joins_afresh(network, places, winners):
    losers = [rank for rank in range(len(places)) if rank not in winners]
    decided, healed = context.Barrier(len(places)), context.Barrier(len(places))

    def body(rank):
        with rw.Group() as world:
            with raises(rw.PeerLostError):
                world.barrier()
                if rank == 0:
                    network.hosts[0].cut_off()
                while True:
                    world.barrier()
            if rank in winners:
                group = world.shrink()
                assert work_out(group)[1] == winners
            else:
                with raises(rw.PeerLostError, "no majority", "afresh", ranks=winners):
                    world.shrink()
        if decided.wait(60) == 0:
            network.hosts[0].reconnect()
        healed.wait(60)
        if rank in losers:
            group = rw.Group(join=True, master_addr=f"node-{places[winners[0]]}")
        with grow_to(group, len(places)) as group:
            return work_out(group)[1]

    fresh = [*range(len(places), len(places) + len(losers))]
    assert Spread(network, places, **QUICK).spawn(body) == [winners + fresh] * len(places)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [1.3, 1.4, 1.5, 1.6, 1.7])
def test_a_partition_that_ends_as_the_heartbeats_time_out_does_not_end_the_job(network, seconds):
    """Some connections to the coordinator are given up and some are not, so each side is small."""
    finished = context.Barrier(4)

    def cut_and_reconnect(victim):
        network.hosts[0].cut_off()
        time.sleep(seconds)
        os.kill(victim, signal.SIGKILL)
        network.hosts[0].reconnect()

    def body(world):
        with raises(rw.PeerLostError):
            victim = world.broadcast(os.getpid(), 2)
            world.barrier()
            if world.rank == 0:
                cut_and_reconnect(victim)
            world.recv(bytearray(1))
        time.sleep(60 if world.rank == 2 else 0)
        try:
            ranks = world.shrink().global_ranks
        except rw.PeerLostError:
            ranks = None
        finished.wait(60)
        return ranks

    results = Spread(network, "abbcc", **QUICK).run(body, killed=[2])
    (winners,) = {tuple(each) for each in results if each}
    assert len(winners) >= 3


def test_a_rank_that_was_away_while_all_others_were_replaced_does_not_go_on_alone(network):
    """It wakes to find the ports of all the ranks that it knows closed, as after their deaths."""
    may_join, refused = context.Event(), context.Event()
    sleeper = context.Value("i", 0)

    def body(rank):
        assert rank < 3 or may_join.wait(60)
        group = rw.Group()
        if rank == 2:
            with raises(rw.PeerLostError):
                group.barrier()
                sleeper.value = os.getpid()
                network.hosts[1].cut_off()
                freeze()
                while True:  # The others' part of the next barrier may have arrived.
                    group.barrier()
            with raises(rw.PeerLostError):
                group.shrink()
            return refused.set()
        if rank < 2:
            with raises(rw.PeerLostError, ranks=[2]):
                while True:
                    group.barrier()
            group = group.shrink()
            may_join.set()
            grow_to(group, 3).barrier()
            die()
        with raises(rw.PeerLostError):
            while True:
                group.barrier()
        group = group.shrink()
        while group.size > 1:
            time.sleep(0.01)
            group = group.shrink()
        network.hosts[1].reconnect()
        os.kill(sleeper.value, signal.SIGCONT)
        assert refused.wait(60)
        return work_out(group)[1]

    assert Spread(network, "aab+c", **QUICK).spawn(body, killed=[0, 1])[3] == [3]


def test_a_newcomer_that_came_by_loopback_can_take_over_for_other_hosts(network):
    first = context.Event()

    def body(rank):
        if rank == 1:
            os.environ["MASTER_ADDR"] = "127.0.0.1"
        assert rank < 2 or first.wait(60)
        group = grow_to(rw.Group(), 2)
        first.set()
        with grow_to(group, 3) as group:
            lose(group, 0)
            with group.shrink() as rest:
                return work_out(rest)[1]

    assert Spread(network, "a+ab", **QUICK).spawn(body, killed=[0])[1:] == [[1, 2]] * 2


def test_two_jobs_with_one_port_share_a_host_and_a_newcomer_must_choose(network):
    job = Spread(network, "acbc+c")
    formed, done = context.Barrier(5), context.Event()

    def body(index):
        if index == 4:
            formed.wait(60)
            with raises(rw.RendezvousError, "two jobs", "node-a", "node-b"):
                rw.Group(master_addr="node-c")
            group = rw.Group(master_addr="node-b")
        else:
            group = rw.Group(rank=index % 2, world_size=2, master_addr=f"node-{'ab'[index // 2]}")
            formed.wait(60)
        with group if index < 2 else grow_to(group, 3) as group:
            assert done.wait(60) if index < 2 else group.all_reduce(1) == 3
            done.set()
            return group.size

    assert job.spawn(body) == [2, 2, 3, 3, 3]
