"""What becomes of DistributedDataParallel objects when torch's world is made anew."""

import dataclasses
import functools
import gc
import inspect
import weakref
from typing import Any

import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

import rankwise
from rankwise._arrays import torch_internals


@dataclasses.dataclass
class _Retired:
    guard: Any
    builtin_hook: Any


_retired: "weakref.WeakKeyDictionary[Any, _Retired]" = weakref.WeakKeyDictionary()


@functools.cache
def track() -> "weakref.WeakSet[Any]":
    """Returns the process's DDP objects, of which torch keeps no list.

    The search for those that exist takes longer than a whole recovery, so later ones are noted as
    their constructor takes its module.
    """
    classes = [DistributedDataParallel]
    for each in classes:
        classes.extend(each.__subclasses__())
    models = weakref.WeakSet(each for each in gc.get_referrers(*classes) if type(each) in classes)

    def note(parent: Any, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            models.add(parent)

    register_module_module_registration_hook(note)
    return models


def in_use() -> list[Any]:
    """Returns the DDP objects on the groups that torch has now."""
    groups = torch_internals.groups()
    return [each for each in track() if getattr(each, "process_group", None) in groups]


def retire(model: Any) -> None:
    """Takes the reducer off the module's parameters, where it would disturb a new DDP object's.

    The model would then train without the other ranks, so its forward pass raises from now on.
    """
    if model not in _retired:
        builtin_hook = torch_internals.drop_reducer(model)
        _retired[model] = _Retired(model.register_forward_pre_hook(_refuse_forward), builtin_hook)


def _refuse_forward(*_: object) -> None:
    raise rankwise.Error(
        "this DistributedDataParallel object was made before the job's members changed. Make a new "
        "one around its module, or in an elastic loop put it in the State"
    )


def require_renewable(model: Any) -> None:
    if model in _retired:
        return
    reason = torch_internals.why_reducer_is_fixed(model)
    if model.process_group is not dist.group.WORLD:
        reason = "a group other than the default one"
    if reason:
        raise ValueError(
            f"a DistributedDataParallel object with {reason} cannot follow a change of members. "
            "Put its module in the State, and wrap that inside the elastic function"
        )


def renew(model: Any) -> None:
    """Gives it the current world, and a reducer in the state that a newcomer's is in.

    torch's own way to change the group keeps the buckets that the reducer has rearranged since its
    first step, which a newcomer's would not match.
    """
    old, world = model.process_group, dist.group.WORLD
    if old is world:
        return
    retire(model)
    retired = _retired.pop(model)
    retired.guard.remove()
    for hook, state in torch_internals.make_reducer(model, retired.builtin_hook):
        if getattr(state, "process_group", None) is old:
            state.process_group = world
        model.register_comm_hook(world if state is old else state, hook)


_OWN_CONSTRUCTOR = DistributedDataParallel.__init__


def construct_alone(alone: bool) -> None:
    """While it is set, DDP's constructor makes no collectives.

    A newcomer runs the part of the program before the elastic loop by itself, since the members are
    long past it. It gets the weights with the state.
    """
    if alone:
        DistributedDataParallel.__init__ = _construct_alone
    elif DistributedDataParallel.__init__ is _construct_alone:
        DistributedDataParallel.__init__ = _OWN_CONSTRUCTOR


@functools.wraps(_OWN_CONSTRUCTOR)
def _construct_alone(*arguments: Any, **named: Any) -> None:
    call = inspect.signature(_OWN_CONSTRUCTOR).bind(*arguments, **named)
    call.arguments["init_sync"] = False
    _OWN_CONSTRUCTOR(*call.args, **call.kwargs)
