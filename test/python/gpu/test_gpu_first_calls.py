"""NCCL connects on first use and then waits for the peer. These programs are right on the CPU, so
they must not deadlock on that. Nor may they fail because ranks share a GPU.
"""

import numpy as np
import pytest

import rankwise as rw
from checks import blocking, started
from gpus import GpuJob, SharingJob, cupy, inject, only_doubles, up
from jobs import context, raises

lazy_and_eager = pytest.mark.parametrize("device", [None, "cuda"])


@lazy_and_eager
def test_a_first_send_does_not_wait_for_its_receive(device):
    def body(group):
        x = up(np.full(4, group.rank + 1))
        work = group.isend(x, 1) if group.rank == 0 else None
        group.barrier()
        work.wait() if work else group.recv(x, 0)
        assert x.get().tolist() == [1] * 4

    GpuJob(2).run(body, device=device)


@lazy_and_eager
def test_first_async_collectives_do_not_wait_for_the_peer(device):
    def body(group):
        x, rows = up(np.ones(4)), up(np.full((2, 1000), group.rank))
        gathered, swapped = up(np.zeros((2, 4))), up(np.zeros((2, 1000), int))
        if group.rank == 1:
            assert group.recv_object(0) == "started"
        works = [
            group.all_reduce(x, async_op=True),
            group.all_gather(x, out=gathered, async_op=True),
            group.all_to_all(rows, out=swapped, async_op=True),
        ]
        if group.rank == 0:
            assert not any(work.done() for work in works)
            group.send_object("started", 1)
        for work in works:
            work.wait()
        assert gathered.get().tolist() == [[2] * 4] * 2
        assert swapped.get()[:, -1].tolist() == [0, 1]

    GpuJob(2).run(body, device=device)


def test_a_first_batch_meets_a_plain_receive_and_send():
    def body(group):
        mine, theirs = up(np.full(4, group.rank)), up(np.full(4, -1))
        if group.rank == 0:
            for work in group.batch_p2p([("send", mine, 1), ("recv", theirs, 1)]):
                work.wait()
        else:
            group.recv(theirs, 0)
            group.send(mine, 0)
        assert theirs.get().tolist() == [1 - group.rank] * 4

    GpuJob(2).run(body)


@pytest.mark.parametrize("third", ["is busy", "has left"])
def test_a_first_message_between_two_of_three_ranks(third):
    left, over = context.Event(), context.Barrier(3)

    def body(group):
        if group.rank == 2 and third == "has left":
            group.close()
            left.set()
        elif group.rank < 2:
            assert third != "has left" or left.wait(60)
            x = up(np.full(2, group.rank + 1))
            (group.send, group.recv)[group.rank](x, 1 - group.rank)
            assert x.get().tolist() == [1, 1]
        over.wait(60)

    GpuJob(3).run(body)


@only_doubles
def test_a_rank_without_a_gpu_does_not_hinder_the_messages_of_others():
    def body(rank):
        if rank == 0:
            inject("version", 21_403)
        with rw.init_process_group() as group:
            if rank > 0:
                x = up(np.full(2, rank))
                group.send(x, 2) if rank == 1 else group.recv(x, 1)
                assert x.get().tolist() == [1, 1]
            group.barrier()

    GpuJob(3).spawn(body)


def test_an_early_receive_does_not_hold_up_collectives():
    def body(group):
        x, total = up(np.full(4, group.rank)), up(np.ones(4))
        group.all_reduce(total, "max").get()  # Loading its kernel would wait for the receive.
        work = group.irecv(x, 1) if group.rank == 0 else None
        group.all_reduce(total, "max")
        group.barrier()
        work.wait() if work else group.send(x, 0)
        assert x.get().tolist() == [1] * 4

    GpuJob(2).run(body)


def test_a_wait_for_a_first_collective_reports_the_rank_that_left():
    returned = context.Event()

    def body(group):
        if group.rank == 1:
            assert returned.wait(60)
            return
        work = group.all_reduce(up(np.ones(4)), async_op=True)
        returned.set()
        with raises(rw.PeerLostError, "left group", ranks=[1]):
            work.wait()

    GpuJob(2).run(body, device="cuda")


def test_a_graph_cannot_capture_the_first_message():
    def body(group):
        with cupy().cuda.Stream(non_blocking=True) as stream:
            x = up(np.ones(2))
            stream.begin_capture()
            with raises(ValueError, "first GPU message"):
                group.batch_p2p([("send", x[:1], 0), ("recv", x[1:], 0)])
            stream.end_capture()

    GpuJob(1).run(body, device="cuda")


@lazy_and_eager
@pytest.mark.parametrize("make", [blocking, started])
def test_ranks_that_share_a_gpu_go_through_the_host(device, make, capfd):
    def body(group):
        rank = group.rank
        assert make(group.all_reduce, up(np.full(3, rank))).get().tolist() == [3] * 3
        assert group.all_reduce(up(np.full(3, rank, np.int16)), "bor").get().tolist() == [3] * 3
        assert (group.backend, group.device) == ("shm", "cuda:0")
        got = up(np.full(2, -1))
        ops = [("send", up(np.full(2, rank)), (rank + 1) % 3), ("recv", got, (rank - 1) % 3)]
        for work in group.batch_p2p(ops):
            work.wait()
        assert got.get().tolist() == [(rank - 1) % 3] * 2
        half = group.split(rank // 2)
        assert half.all_reduce(up(np.ones(1))).get() == half.size

    SharingJob(3).run(body, device=device)
    assert capfd.readouterr().err.count("ranks 0, 1 share a GPU") == 1
