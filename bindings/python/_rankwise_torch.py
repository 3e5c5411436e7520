"""Tells torch.distributed of the backend "rankwise". torch finds this by its entry points.

It runs in every `import torch`, so it stands outside the package. Unless RANKWISE_REPLACE_GLOO is
set, it loads none of the package and never raises.
"""

import contextlib
import os
from typing import Any


def register() -> None:
    with contextlib.suppress(Exception):  # Then init_process_group says that it lacks the backend.
        import torch.distributed as dist

        dist.Backend.register_backend("rankwise", _create, True, ["cpu", "cuda"])
    if _replaces_gloo():
        from rankwise._torch.replace_gloo import install

        install()


def _replaces_gloo() -> bool:
    typed = os.environ.get("RANKWISE_REPLACE_GLOO", "")
    word = typed.strip().lower()
    if word not in ("1", "true", "on", "yes", "", "0", "false", "off", "no"):
        raise ValueError(f'RANKWISE_REPLACE_GLOO="{typed}" is not 1 or 0')
    return word in ("1", "true", "on", "yes")


def _create(options: Any, _: object) -> Any:
    from rankwise._torch import create

    return create(options)
