"""A Group behind torch's ProcessGroup.

It is a subclass in Python, so it needs no build against torch, and torch.distributed calls it
without passing through the dispatcher.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

import rankwise
from rankwise._torch.backend import NAME, Backend
from rankwise._torch.collectives import Collectives, Planned
from rankwise._torch.eager import never_compiled
from rankwise._torch.gpu_work import GpuWork
from rankwise._torch.lane import Lane
from rankwise._torch.tensors import Action, Arguments, only, perform, source, view
from rankwise._torch.work import Work

_NO_TIME = timedelta()


def _collective(name: str, options_class: Any, old_name: str = "") -> Callable[..., Any]:
    """The method for that one of Collectives. Before torch 2.13 it had `old_name`."""
    plan = getattr(Collectives, name)
    inherited = name if hasattr(dist.ProcessGroup, name) else old_name or name

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if named.keys() == {"opts"}:
            arguments = (*arguments, named.pop("opts"))
        if named or not arguments or type(options := arguments[-1]) is not options_class:
            # torch turns its short forms into this one, and calls back.
            return getattr(dist.ProcessGroup, inherited)(self, *arguments, **named)
        submit = self._start if options.asyncOp else self._make
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"{NAME}:{name}"):
                return submit(plan, arguments)
        return submit(plan, arguments)

    return call


def _tensors_in(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors_in(each)


def _limit_in(options: Any) -> timedelta | None:
    return options.timeout if options.timeout > _NO_TIME else None


def _may_count_joiners(x: Tensor) -> bool:
    """DDP's join() hands the Work of such a sum to C++, which does not keep its Python half alive,
    and would wait for the other half for ever.
    """
    if x.shape != (1,) or x.is_sparse or x.requires_grad:
        return False
    return bool(x.untyped_storage().nbytes() == x.element_size())


@never_compiled
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: rankwise.Group, store: dist.Store) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._store = store
        self._run = group._run
        self._collectives = Collectives(group.rank, group.size)
        self._lane = Lane()
        self._side_stream = functools.cache(torch.cuda.Stream)
        self._name = self._description = ""
        self._batch: list[rankwise.P2POp] | None = None
        self._batched: list[dist.Work] = []
        self._kept: collections.deque[dist.Work] = collections.deque(maxlen=1024)

    barrier = _collective("barrier", c10d.BarrierOptions)
    broadcast = _collective("broadcast", c10d.BroadcastOptions)
    allreduce = _collective("allreduce", c10d.AllreduceOptions)
    allreduce_coalesced = _collective("allreduce_coalesced", c10d.AllreduceCoalescedOptions)
    reduce = _collective("reduce", c10d.ReduceOptions)
    allgather = _collective("allgather", c10d.AllgatherOptions)
    allgather_coalesced = _collective("allgather_coalesced", c10d.AllgatherOptions)
    gather = _collective("gather", c10d.GatherOptions)
    gather_single = gather_into_tensor = _collective("gather_single", c10d.GatherOptions)
    scatter = _collective("scatter", c10d.ScatterOptions)
    reduce_scatter = _collective("reduce_scatter", c10d.ReduceScatterOptions)
    alltoall = _collective("alltoall", c10d.AllToAllOptions)
    all_gather_single = _allgather_base = _collective(
        "all_gather_single", c10d.AllgatherOptions, "_allgather_base"
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "all_gather_single_coalesced", c10d.AllgatherOptions, "allgather_into_tensor_coalesced"
    )
    reduce_scatter_single = _reduce_scatter_base = _collective(
        "reduce_scatter_single", c10d.ReduceScatterOptions, "_reduce_scatter_base"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_single_coalesced",
        c10d.ReduceScatterOptions,
        "reduce_scatter_tensor_coalesced",
    )
    all_to_all_single = alltoall_base = _collective(
        "all_to_all_single", c10d.AllToAllOptions, "alltoall_base"
    )

    def _make(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> dist.Work:
        action, outputs = plan(self._collectives, *arguments)
        if type(action) is tuple and outputs and outputs[0].is_cpu and not self._lane.tasks:
            self._run(*action)
        else:
            self._lane.drain()
            self._perform(action, _limit_in(arguments[-1]))
        return Work((), outputs, None)

    def _start(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> dist.Work:
        options, lane = arguments[-1], self._lane
        tensors, limit = list(_tensors_in(arguments)), _limit_in(options)
        work: dist.Work
        if tensors and tensors[0].is_cuda:

            def enqueue() -> Sequence[Tensor]:
                action, outputs = plan(self._collectives, *arguments)  # It notes the stream.
                self._perform(action, limit)
                return outputs

            work = self._on_side_stream(enqueue, tensors)
        else:
            action, outputs = plan(self._collectives, *arguments)
            if isinstance(action, tuple) and not (lane.tasks or limit):
                work = Work([self._group._handle.start(*action)], outputs, lane)
            else:
                work = Work([lane.add(lambda: self._perform(action, limit))], outputs, lane)
        if self._batch is not None:
            self._batched.append(work)
        if type(options) is c10d.AllreduceOptions and _may_count_joiners(tensors[0]):
            self._kept.append(work)
        return work

    def _on_side_stream(
        self, enqueue: Callable[[], Sequence[Tensor]], tensors: Sequence[Tensor]
    ) -> GpuWork:
        self._lane.drain()
        return GpuWork(self._side_stream(tensors[0].device), enqueue, tensors)

    def _perform(self, action: Action, limit: timedelta | None) -> None:
        if limit is None:
            return perform(action, self._run_anywhere)
        usual, self._group.timeout = self._group.timeout, limit
        try:
            perform(action, self._run_anywhere)
        finally:
            self._group.timeout = usual

    def _run_anywhere(self, arguments: Arguments) -> Any:
        return self._group._perform((arguments, lambda returned: returned))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier of ours names all the ranks that have not come."""
        self._lane.drain()
        self._perform(self._collectives.barrier(None)[0], timeout)

    def send(self, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Any:
        return self._message(rankwise.P2POp("send", only(tensors), dstRank, tag))

    def recv(self, tensors: Sequence[Tensor], srcRank: int, tag: int) -> Any:
        return self._message(rankwise.P2POp("recv", only(tensors), srcRank, tag))

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Any:
        return self._message(rankwise.P2POp("recv", only(tensors), None, tag))

    recvAnysource = recv_anysource

    def _message(self, message: rankwise.P2POp) -> dist.Work:
        if not message.x.is_cuda:
            array = (source if message.op == "send" else view)(message.x)
            work = Work(self._group.batch_p2p([message._replace(x=array)]), [message.x], None)
            if self._batch is not None:
                self._batched.append(work)
            return work
        if self._batch is None:
            return self._start_on_gpu([message])
        self._batch.append(message)
        return Work((), [message.x], None)  # As with NCCL, it is the batch that has the real one.

    def _start_on_gpu(self, messages: Sequence[rankwise.P2POp]) -> GpuWork:
        tensors = [message.x for message in messages]

        def enqueue() -> Sequence[Tensor]:
            for work in self._group.batch_p2p(messages):
                work.wait()
            return tensors

        return self._on_side_stream(enqueue, tensors)

    def start_coalescing(self, device: torch.device) -> None:
        self._batch, self._batched = [], []

    def end_coalescing(self, device: torch.device) -> dist.Work:
        messages, works = self._batch, self._batched
        self._batch, self._batched = None, []
        if messages:
            works.append(self._start_on_gpu(messages))
        if works and all(isinstance(work, GpuWork) for work in works):
            return works[-1]  # They share a stream.
        return Work.of_all(works, self._lane)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def subgroup(
        self, ranks: list[int], timeout: timedelta | None, store: dist.Store
    ) -> "ProcessGroup":
        made = ProcessGroup(self._group.subgroup(ranks, timeout), store)
        made.bound_device_id = self.bound_device_id
        return made

    def split_group(
        self, ranks: list[int], timeout: timedelta | None = None, **details: Any
    ) -> Any:
        if self.rank() not in ranks:
            return None
        name = details.get("group_name") or ""
        made = self.subgroup(ranks, timeout, dist.PrefixStore(f"{name}/", self._store))
        made._name, made._description = name, details.get("group_desc") or ""
        return made

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout = timeout

    def abort(self) -> None:
        self._group.abort()
        self.shutdown()

    def shutdown(self) -> None:
        self._lane.drain()
        self._lane.close()
        self._group.close()

    # torch asks its C++ backends for the rest, and this group has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_sequence_number_for_group(self) -> int:
        return max((call.number or 0 for call in self._group.history()), default=0)

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        # While it sets a group up, torch takes a device for a C++ backend to hook into.
        ready = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if ready else []

    def _get_backend(self, device: torch.device) -> Any:
        return Backend(self, torch.device(device))

    def __repr__(self) -> str:
        return f"<torch ProcessGroup over {self._group!r}>"
