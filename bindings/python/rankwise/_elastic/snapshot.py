"""The values of a state at one commit.

A snapshot is a pickle that refers by number to the arrays and stateful objects in it, however
deep they lie. So arrays are copied once, into memory that the next commit uses again, and going
back writes to the very objects that the program held at the commit.
"""

import dataclasses
import io
import itertools
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from rankwise._elastic import stateful
from rankwise._elastic.arrays import SavedArray, is_array


@dataclasses.dataclass
class Snapshot:
    pickled: Any
    arrays: list[SavedArray]
    objects: list[Any]
    """The stateful objects. Their state dicts are in the pickle."""
    definitions: list[Any]
    """Functions and classes, which pickle would refuse if they are local to a function."""
    values: dict[str, Any]
    """The program's own objects, by their names in the state."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Snapshot":
        """Does all that may fail. The snapshot is complete once `fill` has copied the arrays."""
        try:
            return cls._pickle(values)
        except (TypeError, pickle.PicklingError):
            for name, value in values.items():
                try:
                    cls._pickle({name: value})
                except (TypeError, pickle.PicklingError) as error:
                    raise TypeError(f"state.{name} cannot be saved: {error}") from error
            raise

    @classmethod
    def _pickle(cls, values: dict[str, Any]) -> "Snapshot":
        made, file = cls(b"", [], [], [], dict(values)), io.BytesIO()
        _Pickler(file, made).dump(made.values)
        made.pickled = file.getvalue()
        return made

    def fill(self, spent: "Snapshot | None" = None) -> None:
        """Copies the arrays. It takes over the memory of `spent`, which is of no use afterwards."""
        spares = itertools.chain(spent.arrays if spent else (), itertools.repeat(None))
        for array, spare in zip(self.arrays, spares, strict=False):
            array.fill(spare and spare.contents)

    def restore(self) -> dict[str, Any]:
        """Puts the saved contents back into the program's objects, and returns the values."""
        arrays = [array.restore() for array in self.arrays]
        loaded = self.unpickle(arrays, self.objects, stateful.load)
        for each in (*arrays, *self.objects):
            stateful.clear_gradients(each)
        # Two names for one list stay so, and two lists never become one.
        refilled: dict[int, Any] = {}
        for name, new in loaded.items():
            if id(new) not in refilled:
                old = self.values.get(name)
                is_taken = any(old is each for each in refilled.values())
                refilled[id(new)] = new if is_taken else stateful.refill(old, new)
        self.values = {name: refilled[id(new)] for name, new in loaded.items()}
        return self.values

    def unpickle(
        self, arrays: Sequence[Any], objects: Sequence[Any], load: Callable[[Any, Any], None]
    ) -> dict[str, Any]:
        """Returns new values, which hold these arrays and objects. `load` gets each state dict."""
        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.functions = {
            _array.__name__: arrays.__getitem__,
            _object.__name__: objects.__getitem__,
            _definition.__name__: self.definitions.__getitem__,
            _load.__name__: load,
        }
        values: dict[str, Any] = unpickler.load()
        return values


# The pickle names these, and the unpickler puts other functions in their places.


def _array(number: int) -> None: ...


def _object(number: int) -> None: ...


def _definition(number: int) -> None: ...


def _load(x: Any, saved: Any) -> None: ...


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot) -> None:
        super().__init__(file, protocol=5)
        self._snapshot = snapshot

    def reducer_override(self, value: Any) -> Any:
        snapshot = self._snapshot
        if isinstance(value, type | types.FunctionType):
            if value.__module__ in (__name__, "builtins"):
                return NotImplemented
            snapshot.definitions.append(value)
            return _definition, (len(snapshot.definitions) - 1,)
        if is_array(value):
            snapshot.arrays.append(SavedArray.of(value))
            return _array, (len(snapshot.arrays) - 1,)
        if stateful.is_stateful(value):
            snapshot.objects.append(value)
            return _object, (len(snapshot.objects) - 1,), (value.state_dict(),), None, None, _load
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    functions: dict[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.functions[name] if module == __name__ else super().find_class(module, name)
