"""Every way in which ranks can meet on Gloo, on one host and on two."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist

import rankwise as rw
from command_line import PATIENCE
from jobs import Spread
from torch_jobs import total


class OwnStore(dist.Store):
    """A program's own store, with no more methods than Gloo needs."""

    def __init__(self, inner):
        super().__init__()
        self._inner = inner

    def set(self, key, value):
        self._inner.set(key, value)

    def get(self, key):
        return self._inner.get(key)

    def wait(self, keys, timeout=timedelta(seconds=PATIENCE)):
        self._inner.wait(keys, timeout)


def meeting(way, master, folder, rank, size):
    if way == "env://":
        os.environ["MASTER_ADDR"] = master
        return {}
    del os.environ["MASTER_ADDR"]
    if way == "tcp://":
        return {"init_method": f"tcp://{master}:29500"}
    if way == "file://":
        return {"init_method": (folder / "store").as_uri()}
    store = dist.TCPStore(master, 29500, size, rank == 0, timedelta(seconds=PATIENCE))
    return {"store": store if way == "TCPStore" else OwnStore(store)}


def check(rank, size, backend, **options):
    dist.init_process_group("rankwise", rank=rank, world_size=size, **options)
    assert total(rank) == 3 and rw.torch.group().backend == backend
    for ranks in ([0, 1], [1, 2], [0, 2]):
        group = dist.new_group(ranks)
        assert rank not in ranks or total(rank, group) == sum(ranks)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("way", ["env://", "tcp://", "file://", "TCPStore", "own store"])
@pytest.mark.parametrize("places", ["aaa", "aba"])
def test_each_kind_of_store(network, tmp_path, way, places):
    def body(rank):
        options = meeting(way, "node-a", tmp_path, rank, 3)
        check(rank, 3, "shm+tcp" if "b" in places else "shm", **options)

    Spread(network, places).spawn(body)


@pytest.mark.parametrize("own_name", ["localhost", "127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("known_by", ["its host's name", "GLOO_SOCKET_IFNAME"])
def test_a_master_that_calls_itself_localhost(network, tmp_path, own_name, known_by):
    first, _ = network.hosts
    variables = {}
    if known_by == "GLOO_SOCKET_IFNAME":
        first.know({first.name: "127.0.1.1"})
        variables[known_by] = "eth0"

    def body(rank):
        master = first.address if rank == 1 else own_name
        check(rank, 3, "shm+tcp", **meeting("env://", master, tmp_path, rank, 3))

    Spread(network, "aba", **variables).spawn(body)


@pytest.mark.parametrize("variables", [{}, {"LOCAL_WORLD_SIZE": "3"}], ids=["by hand", "launched"])
def test_a_job_on_localhost_stays_on_loopback(network, tmp_path, variables):
    """It does so if its host's name means loopback, or if a launcher says that it is all there."""
    if not variables:
        network.hosts[0].know({"node-a": "127.0.1.1"})

    def body(rank):
        dist.init_process_group("rankwise", **meeting("env://", "localhost", tmp_path, rank, 3))
        assert rw.torch.group()._handle.address().startswith("127.")
        dist.barrier()
        dist.destroy_process_group()

    Spread(network, "aaa", **variables).spawn(body)
