"""Sends a snapshot to the ranks that lack it, and ties it to their own objects."""

import collections
import dataclasses
import sys
from typing import Any

import numpy as np

from rankwise._core.group import Group
from rankwise._elastic.arrays import SavedArray, is_array, memory_of
from rankwise._elastic.snapshot import Snapshot
from rankwise._elastic.stateful import is_stateful
from rankwise._errors import Error
from rankwise._rpc import pickling


def send(snapshot: Snapshot, group: Group, source: int) -> None:
    """Broadcasts each array from the snapshot's own memory."""
    arrays = [(each.traits, each.contents, each.memory()) for each in snapshot.arrays]
    classes = [type(each).__name__ for each in snapshot.objects]
    message = np.frombuffer(snapshot.pickled, np.uint8), arrays, classes, snapshot.definitions
    parts = pickling.dumps(message, shared=vars(sys.modules["__main__"]))
    group.broadcast_object([len(part) for part in parts], source)
    for part in parts:
        group.broadcast(np.frombuffer(part, np.uint8), source)


def receive(own: dict[str, Any], group: Group, source: int) -> Snapshot:
    """The arrays arrive in the memory that the snapshot keeps. `own` is left as it is."""
    parts = [np.empty(size, np.uint8) for size in group.broadcast_object(None, source)]
    for part in parts:
        group.broadcast(part, source)
    pickled, arrays, classes, definitions = pickling.loads([part.data for part in parts])
    saved = [SavedArray(None, traits, contents) for traits, contents, _ in arrays]
    snapshot = Snapshot(pickled, saved, [], definitions, dict(own))
    _Matcher(snapshot, classes, [memory for _, _, memory in arrays]).match()
    return snapshot


@dataclasses.dataclass(eq=False)
class _Placeholder:
    """Stands for a stateful object of the source's."""

    class_name: str
    saved: Any = None
    target: Any = None
    path: str = "the state"

    def load(self, saved: tuple[Any]) -> None:
        self.saved = saved[0]


class _Matcher:
    """Finds the object that this process has in the place of each of the source's."""

    def __init__(self, snapshot: Snapshot, classes: list[str], memories: list[int]) -> None:
        self._snapshot, self._memories = snapshot, memories
        self._placeholders = [_Placeholder(name) for name in classes]
        self._numbers = {id(array.contents): at for at, array in enumerate(snapshot.arrays)}
        self._candidates: list[tuple[bool, int, Any]] = []
        """Whether an array is outside every state dict, its number, and ours in its place."""
        self._visited: dict[tuple[int, int], Any] = {}
        """It keeps our objects alive, so that no other gets the same id."""

    def match(self) -> None:
        snapshot = self._snapshot
        contents = [array.contents for array in snapshot.arrays]
        values = snapshot.unpickle(contents, self._placeholders, _Placeholder.load)
        for name, value in values.items():
            self._visit(value, snapshot.values.get(name), f"state.{name}", is_free=True)
        for each in self._placeholders:
            if each.target is None:
                raise Error(
                    f"the job has a {each.class_name} in {each.path}, and this process has none "
                    "there to load it into. Every process must put it in the State before the "
                    "elastic function is called"
                )
        snapshot.objects = [each.target for each in self._placeholders]
        self._choose_arrays()

    def _visit(self, theirs: Any, ours: Any, path: str, is_free: bool) -> None:
        if (number := self._numbers.get(id(theirs))) is not None:
            if is_array(ours):
                self._candidates.append((is_free, number, ours))
        elif isinstance(theirs, _Placeholder):
            theirs.path = path
            is_taken = any(each.target is ours for each in self._placeholders)
            if theirs.target is None and is_stateful(ours) and not is_taken:
                theirs.target = ours
                self._visit(theirs.saved, ours.state_dict(), path, is_free=False)
        elif (pair := (id(theirs), id(ours))) not in self._visited and (parts := _parts(theirs)):
            self._visited[pair], our_parts = ours, _parts(ours)
            for key, part in parts.items():
                self._visit(part, our_parts.get(key), f"{path}[{key!r}]", is_free)

    def _choose_arrays(self) -> None:
        """Arrays of ours that share memory can stand only for arrays that do so at the source.

        Those in state dicts choose first, since load_state_dict will write to them in any case.
        """
        stands_for: dict[int, int] = {}
        taken = set()
        for _, number, ours in sorted(self._candidates, key=lambda each: each[0]):
            array, memory = self._snapshot.arrays[number], self._memories[number]
            if array.target is not None or id(ours) in taken:
                continue
            if stands_for.setdefault(memory_of(ours), memory) == memory:
                array.target = ours
                taken.add(id(ours))


def _parts(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict):
        return x
    if isinstance(x, list | tuple | collections.deque):
        return dict(enumerate(x))
    if dataclasses.is_dataclass(type(x)):
        return {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
    return {} if isinstance(x, type) else getattr(x, "__dict__", {})
