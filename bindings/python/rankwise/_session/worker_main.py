"""The program of a worker's process, which `rankwise worker` starts."""

import os
import sys
import types

import rankwise
from rankwise._session import terms
from rankwise._session.executor import Executor


def main() -> int:
    config = terms.Seat.from_json(os.environ.pop(terms.SEAT_VARIABLE))
    sys.modules["__main__"] = types.ModuleType("__main__")  # For the controller's definitions.
    try:
        return 0 if Executor(config, os.environb[b"RANKWISE_TOKEN"], True).run() else 1
    except rankwise.Error as error:
        print(f"rankwise: worker {config.id}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
