"""RANKWISE_REPLACE_GLOO=1: every group that asks for "gloo" is made by rankwise."""

import functools
import logging
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise import _torch
from rankwise._arrays import torch_internals
from rankwise._torch.meeting import GLOO, Meeting
from rankwise._torch.version import HAS_PYTHON_BACKENDS

_OWN_GLOO: Any = dist.ProcessGroupGloo


@functools.cache
def install() -> None:
    _install_backend() if HAS_PYTHON_BACKENDS else _install_process_group()


_said: set[str] = set()


def _say_once(text: str, rank: int) -> None:
    """Only rank 0 of the process's first such group speaks, so that a job says it once."""
    if text not in _said and rank == 0:
        logging.getLogger("rankwise").warning("rankwise: %s", text)
    _said.add(text)


def _announce(rank: int) -> None:
    _say_once('groups that ask for "gloo" use rankwise, as RANKWISE_REPLACE_GLOO says', rank)


def _install_backend() -> None:
    from rankwise._torch.backend import Backend

    class ProcessGroupGloo(Backend):
        """Libraries make Gloo's backend by its class for groups that torch does not know of."""

        def __init__(
            self,
            store: dist.Store,
            rank: int,
            size: int,
            timeout: Any = dist.default_pg_timeout,
            enable_reconfigure: bool = False,
            options: Any = None,
        ) -> None:
            if options is None and not isinstance(timeout, timedelta | float):
                options = timeout
            if options is not None:
                timeout = torch_internals.timeout_of(options)
                enable_reconfigure = options.enable_reconfigure
            limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
            _announce(rank)
            super().__init__(Meeting(store, rank, size, limit, GLOO), not enable_reconfigure)
            torch_internals.keep_while_used(self)

    for name in ("Device", "_Options", "create_default_device", "create_device"):
        setattr(ProcessGroupGloo, name, vars(_OWN_GLOO)[name])

    def create(options: Any, _: object) -> Backend:
        _announce(options.group_rank)
        return ProcessGroupGloo.of(_torch.meeting_of(options, GLOO), not options.enable_reconfigure)

    torch_internals.replace_gloo_creator(create, ProcessGroupGloo)
    torch_internals.replace_gloo_class(ProcessGroupGloo)


def _install_process_group() -> None:
    from rankwise._torch.process_group import DeviceBackend

    class IncludesOurs(type(_OWN_GLOO)):  # type: ignore[misc]
        """torch sets the timeout of a backend only if it takes it for Gloo's."""

        def __instancecheck__(cls, backend: object) -> bool:
            fits = cls is ProcessGroupGloo and isinstance(backend, DeviceBackend | _OWN_GLOO)
            return fits or bool(super().__instancecheck__(backend))

    class ProcessGroupGloo(_OWN_GLOO, metaclass=IncludesOurs):
        def __init__(self, store: dist.Store, rank: int, *arguments: Any, **named: Any) -> None:
            _say_once(
                f"with torch {torch.__version__}, a group that mixes Gloo with another backend, or "
                "is made from the class ProcessGroupGloo, stays on Gloo; that ends with 2.16",
                rank,
            )
            super().__init__(store, rank, *arguments, **named)

    def create(options: Any, _: object) -> Any:
        _announce(options.group_rank)
        return _torch.create(options, GLOO)

    dist.Backend.register_backend("rankwise_for_gloo", create, True, ["cpu", "cuda"])
    torch_internals.redirect_gloo_groups("rankwise_for_gloo")
    torch_internals.replace_gloo_class(ProcessGroupGloo)
