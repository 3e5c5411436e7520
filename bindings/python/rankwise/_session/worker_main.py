"""The entry point of a worker's process, which `rankwise worker` starts."""

import json
import os
import sys
import types

import rankwise
from rankwise import _environment as env
from rankwise._session import protocol
from rankwise._session.executor import Executor


def main() -> int:
    config = protocol.WorkerConfig(*json.loads(env.WORKER_CONFIG.remove()))
    sys.modules["__main__"] = types.ModuleType("__main__")  # The controller's definitions go here.
    try:
        return 0 if Executor(config, os.fsencode(env.TOKEN.read()), True).run() else 1
    except rankwise.Error as error:
        print(f"rankwise: worker {config.id}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
