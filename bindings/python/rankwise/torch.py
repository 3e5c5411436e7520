"""For programs that use rankwise as a backend of torch.distributed. Importing it imports torch.

**Groups.** The ranks meet through torch's store, of whatever kind, and the group's rank 0 then
hosts one of ours. The others reach it on the interface `GLOO_SOCKET_IFNAME`, or else at its address
on the route to the master. If that rank knows the master as `localhost`, it uses the address of its
own host name, as Gloo does, unless a launcher says that all ranks are local.

Groups are independent. One that has failed leaves the others alone, even if it was the world and
rank 0 has died, and the survivors can make new ones for as long as torch's store lives. A group may
also join processes of several jobs, as when a trainer passes weights to an inference engine. Such a
group uses your `RANKWISE_TOKEN` or key file, and never a token that `rankwise run` has made for one
job. At its exit, a group's first rank waits up to 30 s for those that still use it.

**Futures.** Async calls run in the background, in the order in which they were made. A future's
callbacks run on other threads, and may make calls and wait for them. As on Gloo, those race with
the program's own calls on that group, and only calls that overlap are found out. So give callbacks
a group of their own, or wait for them before the next call.

In a backward pass they do not race: a group's later calls wait for the callbacks of the futures
made there, so that hooks such as PowerSGD have one order on every rank. So in a hook, call `then`
before the next collective. A callback that waits for a later call of its group gets an error.

**Cases that Gloo lets pass.**

- Ranks that differ in a call's size, shape, dtype or operator get a `MismatchError`. Each rank may
  have its own factor in a premultiplied sum.
- If a function of `torch.distributed` refuses one rank's argument or cannot pickle it, and that
  rank goes on, the ranks that make the call get a `MismatchError` with its reason.
- Two threads or callbacks that wait for collectives of their own on one group at once get a
  `MismatchError`. Use a group for each.
- If a call writes to a tensor that autograd has saved, or to one of the views that `chunk` or
  `split` made of a tensor with a gradient, torch raises, as after any in-place operation. Pass a
  clone.
- A call that would write to a lazily conjugated or negated view raises `ValueError`.
- If a call on CUDA tensors fails after it has returned, `wait()`, `is_completed()` and the future
  raise from then on, as does the next call.
- A rank that ends by `os._exit` without `destroy_process_group` counts as dead, which fails those
  of its groups that others still use.

A `timeout` in a call's options limits that call alone. Any barrier names the ranks that have not
come, so `monitored_barrier` only adds Gloo's wording.

**In the elastic loop.**

- A DDP object that is made inside the function may have any option. Make it there for
  `mixed_precision`, delayed parameters, another group than the world, and comm hooks that keep a
  state, such as PowerSGD.
- One that is made before and put in the `State` gets the new world and a new reducer, and keeps its
  comm hooks. The forward pass of any other raises once the members have changed.
- Gradients are not part of a commit, and are cleared whenever the function is entered. Commit after
  the optimizer's step.
- FSDP, DTensor and `ZeroRedundancyOptimizer` cannot be in a `State`, since the shard of a lost rank
  is gone.
- With `RANKWISE_JOIN=1`, `dist.init_process_group` returns once the job has let the newcomer in. It
  ignores `rank` and `world_size`, and takes the address from a `tcp://` URL or the variables. With
  `store=` it does not join. It needs `TORCH_DEVICE_BACKEND_AUTOLOAD` on.
- Before the loop, a newcomer must make no collectives and no groups. DDP's constructor makes none
  there.
- A script that also calls `rw.init_process_group()` must call that first. The default group and
  torch's world then change together. In the other order the loop raises.

torch has two interfaces of its own:

- `dist.shrink_group(ranks_to_exclude, group)` works on the world, as `shrink()` does, and on other
  groups. An excluded rank that is alive must destroy its group or exit, or it is waited for until
  the group's timeout. If other ranks than the listed ones are gone, it raises `PeerLostError`. Its
  flags and options are ignored. torch 2.9 lacks it.
- `dist._reconfigure` forms a group anew, as with a replacement for a dead rank. Each process must
  keep its rank, and the group its size: torch keeps both in C++ fields that only a backend's
  constructor can set from Python.

**Limits.**

- If torch itself refuses the arguments of a group's method or an operator, such as
  `group.allreduce("text")`, the other ranks are not told, and their call meets this rank's next
  one.
- DDP's C++ can use a float16 call only once it has finished. So its built-in FP16 hook, and a model
  in float16, do not overlap their sums with the backward pass. `default_hooks.fp16_compress_hook`
  does.
- A rank takes part in a call with one tensor or list, and the `_devices` of Gloo's options are
  ignored.
- Quantized tensors are refused. So is a `DTensor`; pass its `to_local()`.
- In a list of tensors, shapes are compared between ranks only if all tensors have the same
  dimensions after the first. Sizes always are.
- The GPU is the `device_id` of `init_process_group`, or else that of the local rank.
  `torch.cuda.set_device` does not choose it.
- A group's CUDA messages run one after another, whatever their peers, so those that cross must be
  in one `batch_isend_irecv`.

**Before torch 2.16.** Older versions let a backend in Python be only a whole `ProcessGroup`, which
torch calls without its dispatcher. There:

- A group serves both the CPU and CUDA, even if it was asked for as `"cpu:rankwise,cuda:nccl"`. To
  mix backends, make two groups.
- A group that mixes `"gloo"` with another backend, or is built from the class `ProcessGroupGloo`,
  stays on Gloo, and a line on standard error says so.
- `torch.ops.c10d`, `CommDebugMode`, `torch.func`, fake and meta tensors, the flight recorder and
  reconfiguring do not work. In place of DDP's built-in FP16 hook, use
  `default_hooks.fp16_compress_hook`.
- Where `dist.monitored_barrier()` raises because the backend is not named Gloo, write
  `dist.group.WORLD.monitored_barrier()`.
"""

import torch
import torch.distributed as dist

from rankwise._core.arguments import Time, optional_seconds
from rankwise._core.group import Group
from rankwise._torch.native_group import native_group
from rankwise._torch.world import World

__all__ = ["group", "share_buckets", "shrink"]


def group(pg: dist.ProcessGroup | None = None) -> Group:
    """Returns the native Group behind one of torch's groups, by default its world.

    Its calls skip torch's layers, take tensors and arrays alike, and keep their order with
    the calls made through torch. Ranks given to them are ranks in that group. torch closes it.
    """
    return native_group(pg)


def share_buckets(model: torch.nn.Module) -> None:
    """Has a DDP model, or each FSDP2 module in a model, keep its buckets in shared arrays.

    Call it on every rank. On DDP it takes the place of a communication hook.

    On DDP it needs torch 2.16. On FSDP2 it keeps room for two all_gathers and two reduce_scatters
    of the largest module.
    """
    from rankwise._torch import shared_buckets  # Importing FSDP takes most of a second.

    shared_buckets.install(model)


def shrink(timeout: Time | None = None) -> dist.ProcessGroup:
    """Collective among the ranks that are left. Makes them torch's world, and returns that.

    They keep their order and are numbered from 0. `timeout` is that of Group.shrink. All of torch's
    other groups are destroyed, so make those and any DistributedDataParallel object again.
    """
    World.current().shrink(optional_seconds(timeout))
    return dist.group.WORLD
