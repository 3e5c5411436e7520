"""Puts the controller's functions and classes in a worker's `__main__`, where pickle looks."""

import sys
from collections.abc import Mapping
from typing import Any


class MainModule:
    """Definitions arrive by value, but a task may pickle them by name, as torch.save and the
    object collectives do. A worker that is a thread of the controller needs none of this.
    """

    def __init__(self) -> None:
        self._globals = vars(sys.modules["__main__"])
        self._own = dict(self._globals)

    def define(self, definitions: Mapping[str, Any]) -> None:
        for name, value in definitions.items():
            # An attached rank runs the script itself. Its RPC calls must find its own functions,
            # since the copies have other globals.
            if isinstance(value, type) or name not in self._own:
                self._globals[name] = value

    def restore(self) -> None:
        """Restores the rank's own definitions, for the code that it runs after the Session."""
        self._globals.update(self._own)
