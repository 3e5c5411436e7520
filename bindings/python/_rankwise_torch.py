"""Tells torch.distributed of the backend "rankwise". torch finds this by its entry points.

It runs in every `import torch`, so it stands outside the package, loads none of it and never
raises.
"""

import contextlib
from typing import Any


def register() -> None:
    with contextlib.suppress(Exception):  # Then init_process_group says that it lacks the backend.
        import torch.distributed as dist

        dist.Backend.register_backend("rankwise", _create, True, ["cpu", "cuda"])


def _create(options: Any, _: object) -> Any:
    from rankwise._torch import create

    return create(options)
