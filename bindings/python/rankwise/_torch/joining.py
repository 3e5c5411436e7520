"""RANKWISE_JOIN=1: dist.init_process_group joins a running job, in place of torch's rendezvous.

A handler for torch's rendezvous is not told the backend, so the function itself is wrapped.
"""

import functools
import inspect
import urllib.parse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise import _environment as env
from rankwise import _native
from rankwise._core.group import handle_of
from rankwise._torch.meeting import DEFAULT_GROUP, GLOO, NAME, Meeting


@functools.cache
def install(replaces_gloo: bool) -> None:
    own: Callable[..., None] = dist.init_process_group

    @functools.wraps(own)
    def init_process_group(*arguments: Any, **named: Any) -> None:
        given = inspect.signature(own).bind(*arguments, **named).arguments
        name = _served_as(given.get("backend"), replaces_gloo)
        if name is None or given.get("store") is not None or dist.is_initialized():
            return own(*arguments, **named)
        return _join(name, given)

    dist.init_process_group = c10d.init_process_group = init_process_group


def _served_as(backend: str | None, replaces_gloo: bool) -> str | None:
    """Returns the name under which rankwise serves the world, if it does."""
    asked = {part.rpartition(":")[2].strip() for part in (backend or GLOO).lower().split(",")}
    return NAME if NAME in asked else GLOO if replaces_gloo and GLOO in asked else None


def _join(name: str, given: dict[str, Any]) -> None:
    from rankwise._torch import ddp
    from rankwise._torch.world import World

    timeout, device = given.get("timeout") or dist.default_pg_timeout, given.get("device_id")
    if isinstance(device, int):
        device = torch.device("cuda", device)
    follows_default = (
        _native.current.group is not None and handle_of(_native.default_group()).joined
    )
    world = World(given.get("backend"), timeout, device, follows_default)
    if follows_default:
        world.replace(handle_of(world.leader))
    else:
        meeting = Meeting(dist.HashStore(), 0, 1, timeout, name, DEFAULT_GROUP)
        on_gpu = device is not None and device.type == "cuda" and name != GLOO
        world.replace(meeting.join(*_address(given.get("init_method")), device if on_gpu else None))
    ddp.construct_alone(True)


def _address(init_method: str | None) -> tuple[str, int]:
    url = urllib.parse.urlparse(init_method or "env://")
    if url.scheme == "tcp" and url.hostname and url.port:
        # The host in the program may be the very one that was lost.
        return ",".join(filter(None, [url.hostname, env.MASTER_ADDR.read()])), url.port
    hosts, port = env.MASTER_ADDR.read(), env.MASTER_PORT.read()
    if not hosts or not port.isdigit():
        raise ValueError(
            "with RANKWISE_JOIN=1, set MASTER_ADDR to a living host of the job and MASTER_PORT to "
            'the port that it began with, or pass them as init_method="tcp://HOST:PORT"'
        )
    return hosts, int(port)
