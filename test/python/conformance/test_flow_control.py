"""Short sends return up to a limit of bytes, and a sender is held back there."""

import random
import threading

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, context, eventually, raises

LIMIT = 32 << 20
PAGE = 8192
OVERHEAD = 64
BELOW = LIMIT // (PAGE + OVERHEAD)
ABOVE = 2 * BELOW


def send_pages(send, count, dst=1):
    return [send(np.full(PAGE // 8, number), dst) for number in range(count)]


def receive_pages(group, count, src=0):
    page = np.empty(PAGE // 8, int)
    for number in range(count):
        group.recv(page, src)
        assert page[0] == page[-1] == number


@pytest.mark.parametrize("size", [2, 5])
def test_short_sends_return_before_their_receives(backend, size):
    def body(group):
        # An odd number first, so that the receiver has credit that it has not returned.
        for count in (400, BELOW, BELOW):
            if group.rank == 0:
                send_pages(group.send, count)
            group.barrier()
            if group.rank == 1:
                receive_pages(group, count)
            group.barrier()

    Job(size, backend).run(body)


def test_many_tiny_sends_both_ways(backend):
    def body(group):
        other, x = 1 - group.rank, np.zeros(1, int)
        for number in range(5000):
            group.isend(number, other).wait() if number % 2 else group.send(number, other)
        group.barrier()
        for number in range(5000):
            group.recv(x, other)
            assert x[0] == number

    Job(2, backend).run(body)


def test_sends_that_have_returned_outlive_their_sender(backend):
    closed = context.Event()

    def body(group):
        if group.rank == 1:
            send_pages(group.send, 1000, 0)
            group.close()
            closed.set()
        else:
            assert closed.wait(60)
            receive_pages(group, 1000, 1)

    Job(2, backend).run(body)


def test_a_fast_sender_is_held_back_although_a_receive_is_pending(backend):
    sent = context.Value("i", 0)

    def body(group):
        if group.rank == 0:
            for number in range(3 * BELOW):
                group.send(np.full(PAGE // 8, number), 1)
                sent.value = number + 1
            return group.send(1, 1, tag=9)
        stop = group.irecv(np.zeros(1, int), 0, tag=9)
        eventually(lambda: sent.value >= BELOW)
        with raises(rw.TimeoutError):
            stop.wait(0.3)
        page = np.empty(PAGE // 8, int)
        for number in range(3 * BELOW):
            assert (sent.value - number) * PAGE <= 36 << 20
            group.recv(page, 0)
            assert page[0] == number
        assert stop.wait() == 0

    Job(2, backend).run(body)


def test_a_slow_receiver_does_not_time_its_sender_out():
    def body(group):
        if group.rank == 0:
            group.timeout = 1
            send_pages(group.send, (36 << 20) // (PAGE + OVERHEAD) + 20)
            return group.send(1, 1, tag=9)
        stop = group.irecv(np.zeros(1, int), 0, tag=9)
        while not stop.done():
            group.recv(np.empty(PAGE // 8, int), 0)
            threading.Event().wait(0.1)

    Job(2).run(body)


def test_started_sends_may_pass_the_limit():
    def body(group):
        if group.rank == 0:
            for work in [*send_pages(group.isend, ABOVE), group.isend(1, 1, tag=9)]:
                work.wait()
        else:
            group.recv(np.zeros(1, int), 0, tag=9)
            receive_pages(group, ABOVE)

    Job(2).run(body)


def test_a_program_that_can_only_go_on_past_the_limit():
    def body(group):
        with raises(rw.Error, "32 MiB", "isend", "tag=9", ranks=[0]) as caught:
            if group.rank == 0:
                send_pages(group.send, ABOVE)
            group.recv(np.zeros(1), 0, tag=9)
        assert not isinstance(caught.value, rw.TimeoutError)

    Job(2).run(body)


def test_the_timeout_of_a_sender_that_is_held_back_gives_the_limit():
    def body(group):
        group.timeout = 1 if group.rank == 0 else 60
        with raises(rw.TimeoutError, "32 MiB", "circle", ranks=[1]):
            if group.rank == 0:
                send_pages(group.send, ABOVE)
            group.barrier()

    Job(2).run(body)


@pytest.mark.parametrize("posted_first", [True, False])
def test_many_receives_match_in_the_order_posted(posted_first):
    draw = random.Random(7)
    messages = [(draw.randrange(1, 3), draw.randrange(50)) for _ in range(6000)]
    receives = draw.sample(messages, len(messages))

    def body(group):
        def post():
            return [group.irecv(rooms[i], *receive) for i, receive in enumerate(receives)]

        rooms = np.zeros((len(receives), 1), int)
        works = post() if group.rank == 0 and posted_first else []
        group.barrier()
        for number, (sender, tag) in enumerate(messages):
            if sender == group.rank:
                group.send(number, 0, tag)
        group.barrier()
        if group.rank > 0:
            return
        assert [work.wait() for work in works or post()] == [sender for sender, _ in receives]
        in_order = sorted(range(len(receives)), key=receives.__getitem__)
        assert rooms[in_order, 0].tolist() == sorted(range(len(messages)), key=messages.__getitem__)

    Job(3).run(body)
