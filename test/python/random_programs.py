"""Draws whole programs of calls from a seed, with what NumPy says that each call must give."""

import dataclasses
import random

import numpy as np

from reference import DTYPES, inputs, operators_of, reduced

ROOTED = ["broadcast", "reduce", "gather", "scatter"]
REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
DEALING = ["scatter", "reduce_scatter", "all_to_all"]
UNEVEN = ["all_gather_v", "all_to_all_v"]
KINDS = sorted({*ROOTED, *REDUCING, *DEALING, *UNEVEN, "all_gather", "all_gather_object"})

TAILS = [(), (1,), (5,), (3, 7), (7, 1, 3), (0, 3), (41, 67), (11, 2999)]
DEVIATIONS = ["count", "shape", "dtype", "operator", "root", "kind", "refusal", "leaving"]


def strided(x):
    room = np.zeros((*x.shape, 3), x.dtype)
    room[..., 1] = x
    return room[..., 1]


def swapped(x):
    return x.astype(x.dtype.newbyteorder()) if x.dtype.kind in "iufc" else x.copy()


VIEWS = [np.copy, strided, swapped, np.asfortranarray, lambda x: x[::-1].copy()[::-1]]


@dataclasses.dataclass(frozen=True)
class Step:
    """One collective, or a message from `root` to `peer`. Ranks are those of the group."""

    group: int
    members: tuple[int, ...]
    kind: str
    tail: tuple[int, ...]
    dtype: np.dtype
    op: str
    root: int
    peer: int
    seed: int

    def takers(self):
        """The ranks of the world that take part."""
        if self.kind == "message":
            return [self.members[self.root], self.members[self.peer]]
        return list(self.members)

    def data(self):
        return inputs(len(self.members), (2 * len(self.members), *self.tail), self.dtype, self.seed)

    def expected(self, rank):
        """What the call gives on that rank of its group."""
        data, size = self.data(), len(self.members)
        share = slice(2 * rank, 2 * rank + 2)
        if self.kind in ("reduce", "gather") and rank != self.root:
            return None
        return {
            "message": lambda: None if rank == self.root else data[self.root],
            "broadcast": lambda: data[self.root],
            "all_reduce": lambda: reduced(data, self.op),
            "reduce": lambda: reduced(data, self.op),
            "reduce_scatter": lambda: reduced(data, self.op)[share],
            "all_gather": lambda: np.stack(data),
            "gather": lambda: np.stack(data),
            "scatter": lambda: data[self.root][share],
            "all_to_all": lambda: np.concatenate([each[share] for each in data]),
            "all_gather_v": lambda: [data[other][:other] for other in range(size)],
            "all_to_all_v": lambda: [data[other][other : other + rank] for other in range(size)],
            "all_gather_object": lambda: data,
        }[self.kind]()

    def start(self, group, x, async_op):
        """Makes or starts the call, and returns a function that gives its result."""
        rank, kind = group.rank, self.kind
        if kind == "message":
            return self._start_message(group, x, async_op)
        options = {"op": self.op} if kind in REDUCING else {}
        if kind in ROOTED:
            options["src" if kind in ("broadcast", "scatter") else "dst"] = self.root
        if kind == "all_gather_v" and isinstance(x, np.ndarray):
            x = x[:rank]
        if kind == "all_to_all_v" and isinstance(x, np.ndarray):
            x = [x[rank : rank + other] for other in range(group.size)]
        result = getattr(group, kind)(x, async_op=async_op, **options)
        return result.wait if async_op else lambda: result

    def _start_message(self, group, x, async_op):
        tag = self.seed % 3
        if group.rank == self.root:
            work = (group.isend if async_op else group.send)(x, self.peer, tag)
        else:
            x[...] = 0
            work = (group.irecv if async_op else group.recv)(x, self.root, tag)

        def finish():
            if async_op:
                work.wait()
            return None if group.rank == self.root else x

        return finish


class Program:
    """Steps over three groups. With a `deviation`, rank `deviant` makes step `odd` differently."""

    def __init__(self, seed, deviation):
        self.deviation = deviation
        self._random = draw = random.Random(seed)
        self.size = draw.choice([4, 5])
        ranks = range(self.size)
        self.groups = [tuple(ranks), tuple(draw.sample(ranks, 3)), tuple(draw.sample(ranks, 4))]
        self.steps = [self._draw_step([*KINDS, *["message"] * 4]) for _ in range(24)]
        self.odd = self.deviant = None
        if deviation is not None:
            self.odd = draw.randrange(len(self.steps))
            step = self.steps[self.odd] = self._draw_odd_step()
            # A receive that is refused leaves its message for the next one, and only a source
            # gives a scatter any data.
            gives_alone = step.kind == "message" and deviation in ("refusal", "leaving")
            self.deviant = step.takers()[0] if gives_alone else draw.choice(step.takers())

    def _draw_step(self, kinds):
        draw = self._random
        group = draw.randrange(len(self.groups))
        dtype = draw.choice(DTYPES)
        root, peer = draw.sample(range(len(self.groups[group])), 2)
        choices = draw.choice(kinds), draw.choice(TAILS), dtype, draw.choice(operators_of(dtype))
        return Step(group, self.groups[group], *choices, root, peer, draw.getrandbits(32))

    def _draw_odd_step(self):
        arrays = [kind for kind in KINDS if kind != "all_gather_object"]
        kinds = {"operator": REDUCING, "root": ROOTED, "kind": arrays}
        step = self._draw_step(kinds.get(self.deviation, [*arrays, "message", "message"]))
        return dataclasses.replace(step, tail=self._random.choice([(3, 7), (41, 67)]))

    def call_of(self, index, rank):
        """The step as that rank of the world makes it, its array, and whether it is async."""
        step = self.steps[index]
        deviation = self.deviation if (index, rank) == (self.odd, self.deviant) else None
        changes = {
            "count": {"tail": (5, 7)},
            "shape": {"tail": step.tail[::-1]},
            "dtype": {"dtype": np.dtype("c16" if step.dtype != "c16" else "c8"), "op": "sum"},
            "operator": {"op": "sum" if step.op != "sum" else "prod"},
            "root": {"root": step.peer},
            "kind": {"kind": "all_gather_object"},
        }
        step = dataclasses.replace(step, **changes.get(deviation, {}))
        draw = random.Random(step.seed + rank)
        x = draw.choice(VIEWS)(step.data()[step.members.index(rank)])
        if index != self.odd and step.kind in ("all_reduce", "broadcast", "message"):
            x = x.reshape(draw.choice([x.shape, (x.size,)]))
        return step, "no array" if deviation == "refusal" else x, draw.random() < 0.4
