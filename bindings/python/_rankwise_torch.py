"""Tells torch.distributed of the backend "rankwise". torch finds this by its entry points.

It runs in every `import torch`, so it stands outside the package. Unless RANKWISE_REPLACE_GLOO or
RANKWISE_JOIN is set, it loads none of the package and never raises.
"""

import contextlib
import os
from typing import Any


def register() -> None:
    with contextlib.suppress(Exception):  # Then init_process_group says that it lacks the backend.
        import torch.distributed as dist

        dist.Backend.register_backend("rankwise", _create, True, ["cpu", "cuda"])
    if replaces_gloo := _is_set("RANKWISE_REPLACE_GLOO"):
        from rankwise._torch import replace_gloo

        replace_gloo.install()
    if _is_set("RANKWISE_JOIN"):
        from rankwise._torch import joining

        joining.install(replaces_gloo)


def _is_set(variable: str) -> bool:
    typed = os.environ.get(variable, "")
    word = typed.strip().lower()
    if word not in ("1", "true", "on", "yes", "", "0", "false", "off", "no"):
        raise ValueError(f'{variable}="{typed}" is not 1 or 0')
    return word in ("1", "true", "on", "yes")


def _create(options: Any, _: object) -> Any:
    from rankwise._torch import create

    return create(options)
