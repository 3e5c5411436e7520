"""Named dimensions over a group's ranks."""

from collections.abc import Mapping
from typing import Any

from rankwise import _environment as env
from rankwise import _native
from rankwise._core.arguments import integer, text
from rankwise._core.calls import refusing
from rankwise._core.group import Group
from rankwise._core.world import DEFAULT, chosen, is_default

_launcher_mesh: list["Mesh"] = []
"""Under `rankwise run --drive` the serving ranks make the launcher's mesh only once. Making a mesh
is collective, so the driver must reuse the first one too."""


class Mesh:
    """This rank's place in a grid of ranks, and a group along each dimension. It is collective.

    The shape is text such as "dp=4,pp=2" or "2,-4", a mapping, or keywords. One size may be -1,
    for whatever the others leave. Without a shape it is that of `rankwise run --mesh`, or else all
    ranks as "dp". The last dimension varies fastest. Ranks are those of `group`, by default the
    default group. As a context manager, it closes its groups at the end.

    A mesh has up to 32 dimensions, whose names have letters, digits and `_` in any case. In the
    signed form "2,-4" the positive number is "pp" and the negative one "dp", and one that is left
    out is 1. A shape that does not fit raises `ValueError`, and ranks whose shapes differ get a
    `MismatchError`. The group stays usable after both.
    """

    __module__ = "rankwise"

    def __init__(
        self,
        shape: str | Mapping[str, int] | None = None,
        *,
        group: Group | None = DEFAULT,
        **sizes: int,
    ) -> None:
        shared = shape is None and is_default(group) and not sizes and bool(env.DRIVE.read())
        if shared and _launcher_mesh:
            vars(self).update(vars(_launcher_mesh[0]))
            return
        whole = chosen(group)
        with refusing(whole._handle):
            if shape is not None and sizes:
                raise TypeError("give the mesh's shape or its sizes as keywords, not both")
            checked = _shape_of(sizes or shape, whole.size)
        self._mesh = _native.mesh(checked, whole._handle)
        self._shape = self._mesh.shape()
        self._groups = [whole._child(self._mesh.group(name.encode())) for name in self.names]
        if shared:
            _launcher_mesh.append(self)

    @property
    def names(self) -> tuple[str, ...]:
        """The dimensions' names, in order and in lower case."""
        return tuple(self.shape)

    @property
    def shape(self) -> dict[str, int]:
        """Each dimension's size."""
        return dict(self._shape.sizes())

    @property
    def coords(self) -> dict[str, int]:
        """This rank's position along each dimension."""
        return dict(zip(self.names, self._mesh.coords(), strict=True))

    def coord(self, name: str) -> int:
        """This rank's position along that dimension."""
        return self.group(name).rank

    def size(self, name: str) -> int:
        """The size of that dimension."""
        return self.group(name).size

    def group(self, name: str) -> Group:
        """The ranks that differ from this one in that dimension alone. Also `mesh[name]`."""
        return self._groups[self._index(name)]

    __getitem__ = group

    def neighbours(self, name: str, wrap: bool = False) -> tuple[int | None, int | None]:
        """The ranks before and after this one along that dimension, as ranks of the whole group.

        At an end there is None, unless `wrap` makes the dimension a ring.
        """
        return self._mesh.neighbours(text(name, "a dimension's name"), bool(wrap))

    def coords_of(self, rank: int) -> dict[str, int]:
        """Any rank's position along each dimension."""
        return dict(zip(self.names, self._shape.coords_of(integer(rank, "rank")), strict=True))

    def rank_at(self, **coords: int) -> int:
        """The rank at that position. Along a dimension that is left out, it is this rank's."""
        position = self._mesh.coords()
        if len({self._index(name) for name in coords}) < len(coords):
            raise ValueError(f"one dimension is given twice among {', '.join(coords)}")
        for name, coord in coords.items():
            position[self._index(name)] = integer(coord, name)
        return self._shape.rank_at(position)

    def close(self) -> None:
        """Closes the dimensions' groups."""
        self._mesh.close(True)

    def _index(self, name: str) -> int:
        return self._shape.index(text(name, "a dimension's name"))

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._mesh.close(kind is None)

    def __reduce__(self) -> Any:
        raise TypeError("a Mesh cannot be pickled or copied; it belongs to its process")

    def __repr__(self) -> str:
        return f"<rankwise.Mesh {self._shape.describe()}: at {tuple(self._mesh.coords())}>"


def _shape_of(shape: str | Mapping[str, int] | None, ranks: int) -> _native.MeshShape | None:
    if shape is None:
        return None
    if isinstance(shape, str):
        return _native.MeshShape(text(shape, "shape"), ranks)
    if not isinstance(shape, Mapping):
        raise TypeError(f'a mesh\'s shape is text such as "dp=4,pp=2" or a mapping, not {shape!r}')
    sizes = [
        (text(name, "a dimension's name"), integer(size, f"the size of {name}"))
        for name, size in shape.items()
    ]
    return _native.MeshShape(sizes, ranks)
