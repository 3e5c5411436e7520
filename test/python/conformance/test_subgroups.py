"""split, new_group and subgroup."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rankwise as rw
from jobs import Job, context, raises


def test_split_orders_by_key(job):
    def body(world):
        half = world.split(world.rank % 2, key=-world.rank)
        members = list(range(world.rank % 2, world.size, 2))[::-1]
        assert (half.global_ranks, half.size) == (members, len(members))
        assert half.rank == members.index(world.rank) == rw.get_rank(half)
        assert rw.all_gather_object(world.rank, group=half) == members
        assert half.broadcast(world.rank, src=0) == members[0]
        assert len({*half.all_gather_object(half.id)}) == 1
        assert len({*world.all_gather_object(half.id), world.id}) == 1 + min(world.size, 2)

        rest = half.split(None if half.rank == 0 else -5)
        assert (rest and rest.global_ranks) == (None if half.rank == 0 else members[1:])
        assert world.all_reduce(1) == world.size

    job.run(body)


def test_new_group_keeps_the_order_given(job):
    def body(world):
        members = list(range(world.size))[::-2]
        for bad, message in [([], "at least one"), ([0, 0], "twice"), ([world.size], "has ranks")]:
            with raises(ValueError, message):
                world.new_group(bad)
        group = rw.new_group(members)
        if world.rank not in members:
            assert group is None
            return
        with group:
            assert group.all_gather(world.rank).tolist() == group.global_ranks == members
            x = np.zeros(1, int)
            work = group.irecv(x)
            group.send(world.rank, (group.rank + 1) % group.size)
            assert members[work.wait()] == x[0] == members[group.rank - 1]

    job.run(body)


def test_a_subgroup_needs_only_its_members(job):
    def body(world):
        members = list(range(world.rank % 2, world.size, 2))[::-1]
        with raises(ValueError, "twice"):
            world.subgroup([0, 0])
        if world.rank > 0:
            with raises(ValueError, "is not one"):
                world.subgroup([0])
        groups = [world.subgroup(members) for _ in range(1 + world.rank % 2)]
        assert len({group.id for group in groups}) == len(groups)
        for group in groups:
            assert group.all_gather(world.rank).tolist() == group.global_ranks == members

    job.run(body)


def test_a_member_that_does_not_come_is_named():
    def body(world):
        if world.rank == 0:
            with raises(rw.TimeoutError, "rank 2", "world[2,0]", "0.2 s"):
                world.subgroup([2, 0], timeout=0.2)
        world.barrier()
        if world.rank == 0:
            with raises(rw.PeerLostError, "rank 1", "subgroup() needs it"):
                world.subgroup([0, 1])

    Job(3).run(body)


def test_members_meet_however_often_each_has_timed_out(backend):
    def body(world):
        for turn, attempts in enumerate([3, 1, 0]):
            for _ in range(attempts * (world.rank == turn)):
                with raises(rw.TimeoutError, ranks=sorted({0, 1, 2} - {turn})):
                    world.subgroup([0, 1, 2], timeout=0.02)
            world.barrier()
        groups = [world.subgroup([0, 1, 2]) for _ in range(2)]
        return [(group.id, group.all_reduce(world.rank)) for group in groups]

    assert Job(3, backend).run(body) == [[("world[0,1,2]", 3), ("world[0,1,2]#2", 3)]] * 3


def test_members_that_keep_trying_meet_a_late_one():
    tried = context.Event()

    def body(world):
        assert world.rank != 2 or tried.wait(60)
        while True:
            try:
                return world.subgroup([0, 1, 2], timeout=1).all_reduce(1)
            except rw.TimeoutError:
                tried.set()

    assert Job(3).run(body) == [3, 3, 3]


def test_threads_make_subgroups_of_the_same_ranks():
    def body(world):
        with ThreadPoolExecutor(4) as pool:
            groups = list(pool.map(lambda _: world.subgroup([0, 1]), range(4)))
        groups.sort(key=lambda group: group.id)
        return [group.all_gather_object(group.id) for group in groups]

    ids = ["world[0,1]", "world[0,1]#2", "world[0,1]#3", "world[0,1]#4"]
    assert Job(2).run(body) == [[[each] * 2 for each in ids]] * 2


def test_a_timeout_can_be_changed(backend):
    def body(world):
        pair = world.subgroup([0, 1], timeout=77)
        assert (pair.timeout, world.timeout) == (77, 600)
        with raises(ValueError, "above 0"):
            pair.timeout = 0
        if world.rank == 0:
            pair.timeout = 0.2
            with raises(rw.TimeoutError, "0.2 s", "rank 1"):
                pair.barrier()
        world.barrier()

    Job(2, backend).run(body)


def test_groups_run_side_by_side_in_threads(job):
    def body(world):
        groups = [world.split(0) for _ in range(3)]
        totals = {}

        def work(index):
            totals[index] = [groups[index].all_reduce(turn * index) for turn in range(100)]

        threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert totals == {i: [turn * i * world.size for turn in range(100)] for i in range(3)}

    job.run(body)


def test_a_subgroup_fails_alone_and_blames_global_ranks(backend):
    def body(world):
        group = world.new_group([3, 2, 1])
        if group is not None:
            with raises(rw.MismatchError, group.id, ranks=[1]):
                group.all_reduce(np.zeros(2 + (world.rank == 1)))
        assert world.all_reduce(1) == 4

    Job(4, backend).run(body)


def test_closing_the_first_group_closes_its_subgroups(backend):
    def body(world):
        group = world.split(0)
        work = group.all_reduce(1, async_op=True)
        world.close()
        assert work.wait() == 2
        with raises(rw.AbortedError, "closed"):
            group.barrier()

    Job(2, backend).run(body)
