"""rw.Mesh, with real processes. The text of a shape has C++ tests."""

import pickle

import numpy as np
import pytest

import rankwise as rw
from jobs import Job, raises


def test_groups_and_neighbours_follow_the_grid(backend):
    grid = np.arange(6).reshape(3, 1, 2)

    def body(group):
        with rw.Mesh(dp=-1, tp=1, pp=2) as mesh:
            assert mesh.shape == {"dp": 3, "tp": 1, "pp": 2}
            [place] = np.argwhere(grid == group.rank).tolist()
            assert (
                mesh.coords
                == mesh.coords_of(group.rank)
                == dict(zip(mesh.names, place, strict=True))
            )
            for axis, name in enumerate(mesh.names):
                line = grid[(*place[:axis], slice(None), *place[axis + 1 :])].tolist()
                at = place[axis]
                assert (mesh.coord(name), mesh.size(name)) == (at, len(line))
                assert mesh[name].all_gather(np.array(group.rank)).tolist() == line
                assert mesh.neighbours(name) == tuple([None, *line, None][at : at + 3 : 2])
                assert mesh.neighbours(name, wrap=True) == (
                    line[at - 1],
                    line[(at + 1) % len(line)],
                )
                assert mesh.rank_at(**{name: 0}) == line[0]
        with raises(rw.Error, "closed"):
            mesh["dp"].barrier()

    Job(6, backend).run(body)


@pytest.mark.parametrize(
    ("variables", "shape"), [({}, {"dp": 4}), ({"RANKWISE_MESH": "4,-1"}, {"dp": 1, "pp": 4})]
)
def test_the_default_shape(variables, shape):
    assert Job(4, **variables).run(lambda _: rw.Mesh().shape) == [shape] * 4


def test_a_mesh_over_a_subgroup_counts_in_its_ranks():
    def body(group):
        half = group.split(group.rank % 2)
        return rw.Mesh({"Row": 2}, group=half).neighbours("ROW")

    assert Job(4).run(body) == [(None, 1), (None, 1), (0, None), (0, None)]


def test_mistakes_leave_the_group_usable():
    def body(group):
        with raises(ValueError, "pp=2,dp=4", "8 ranks", "there are 2"):
            rw.Mesh("2,-4")
        with raises(rw.MismatchError, "dp=2,pp=1", "dp=1,pp=2"):
            rw.Mesh(dp=2 - group.rank, pp=1 + group.rank)
        mesh = rw.Mesh("dp=2")
        for call, kind, cause in [
            (lambda: rw.Mesh((1, 2)), TypeError, "mapping"),
            (lambda: rw.Mesh("dp=2", pp=1), TypeError, "not both"),
            (lambda: rw.Mesh(dp=2.0), TypeError, "dp"),
            (lambda: mesh["tp"], ValueError, 'no dimension "tp"'),
            (lambda: mesh.rank_at(dp=2), ValueError, "no place"),
            (lambda: mesh.rank_at(dp=0, DP=1), ValueError, "twice"),
            (lambda: mesh.coords_of(-1), ValueError, "no rank -1"),
            (lambda: pickle.dumps(mesh), TypeError, "pickled"),
        ]:
            with raises(kind, cause):
                call()
        return mesh["dp"].all_reduce(1)

    assert Job(2).run(body) == [2, 2]
