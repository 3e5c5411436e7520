"""The tasks that newcomers to mpi4py start with, each written for rankwise.

rankwise run -n 4 examples/from_mpi4py.py
"""

import numpy as np

import rankwise as rw


def pass_objects(group: rw.Group) -> None:
    settings = {"rate": 0.1, "layers": [64, 32]}
    if group.rank == 0:
        group.send_object(settings, 1, tag=1)
        group.isend_object(settings, 1, tag=2).wait()
    elif group.rank == 1:
        later = group.irecv_object(0, tag=2)
        assert group.recv_object(0, tag=1) == later.wait() == settings


def pass_arrays(group: rw.Group) -> None:
    if group.rank == 0:
        group.send(np.linspace(0, 1, 11), 1)
        group.send(np.arange(7), 1)
    elif group.rank == 1:
        group.recv(known := np.empty(11), 0)
        assert known[-1] == 1 and len(group.recv_v(int, 0)) == 7


def share_objects(group: rw.Group) -> None:
    first = group.rank == 0
    assert group.broadcast_object({"seed": 5} if first else None) == {"seed": 5}
    names = [f"shard {rank}" for rank in range(group.size)]
    mine = group.scatter_object(names if first else None)
    assert group.gather_object(mine) == (names if first else None)


def share_arrays(group: rw.Group) -> None:
    table = np.arange(group.size * 5.0).reshape(group.size, 5)
    assert (group.broadcast(table * (group.rank == 0)) == table).all()
    row = group.scatter(table if group.rank == 0 else None)
    gathered = group.gather(row)
    assert group.rank != 0 or (gathered == table).all()


def multiply(group: rw.Group) -> None:
    """Each rank holds some rows of a matrix, and as many elements of a vector."""
    matrix, vector = np.tri(10), np.arange(10.0)
    mine = np.array_split(np.arange(10), group.size)[group.rank]
    product = matrix[mine] @ np.concatenate(group.all_gather_v(vector[mine]))
    assert (product == vector.cumsum()[mine]).all()


def part_of_pi(intervals: int) -> float:
    x = (np.arange(rw.get_rank(), intervals, rw.get_world_size()) + 0.5) / intervals
    return float(rw.all_reduce((4 / (1 + x * x)).sum() / intervals))


def start_workers(group: rw.Group) -> None:
    """A Session takes the place of processes that a rank spawns."""
    if group.rank == 0:
        with rw.Session.processes(2) as session:
            assert abs(session.submit_sync(part_of_pi, 1000)[0] - np.pi) < 1e-6


def main() -> None:
    group = rw.init_process_group()
    if group.size < 2:
        raise SystemExit("start it on two ranks or more")
    for task in (pass_objects, pass_arrays, share_objects, share_arrays, multiply, start_workers):
        task(group)
        group.barrier()
        if group.rank == 0:
            print(f"{task.__name__}: done")


if __name__ == "__main__":
    main()
