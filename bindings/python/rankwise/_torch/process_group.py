"""A Group behind torch's ProcessGroup.

It is a subclass in Python, so it needs no build against torch, and torch.distributed calls it
without passing through the dispatcher.
"""

import collections
import contextlib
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
from rankwise import _native
from rankwise._arrays import torch_memory
from rankwise._core.calls import GpuCall, is_on_gpu
from rankwise._torch import work_registry
from rankwise._torch.backend import NAME, Backend
from rankwise._torch.collectives import Collectives, Planned
from rankwise._torch.gpu_work import BatchedMessage, GpuWork, on_side_stream
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.tensors import (
    Action,
    Arguments,
    only,
    perform,
    source,
    target,
    view,
    with_flags,
)
from rankwise._torch.thread_pool import Lane
from rankwise._torch.work import Call, Work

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
            try:
                return getattr(dist.ProcessGroup, inherited)(self, *arguments, **named)
            except Exception as error:
                if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                    self.refuse(error)  # torch did not get as far as calling back.
                raise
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


def _unchanged(returned: Any) -> Any:
    return returned


def _may_count_joiners(x: Tensor) -> bool:
    """DDP's join() hands the Work of such a sum to C++, which does not keep its Python half alive,
    and would wait for the other half for ever.
    """
    if x.shape != (1,) or x.is_sparse or x.requires_grad:
        return False
    return bool(x.untyped_storage().nbytes() == x.element_size())


@no_dynamo
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: rankwise.Group, store: dist.Store) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._store = store
        self._run = group._run
        self._collectives = Collectives(group.rank, group.global_ranks)
        self._lane = Lane()
        self._side_stream = functools.cache(torch.cuda.Stream)
        self._name = self._description = ""
        self._batch: list[tuple[rankwise.P2POp, BatchedMessage]] | None = None
        self._batched: list[Work] = []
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

    def refuse(self, error: BaseException) -> None:
        """Takes the place of a collective that this rank could not make, so the others are told."""
        if self._lane.tasks:
            self._lane.add(lambda: self._group._refuse(error))
        else:
            self._group._refuse(error)

    def _plan(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> Planned:
        try:
            return plan(self._collectives, *arguments)
        except BaseException as error:
            self.refuse(error)
            raise

    def _drain(self) -> None:
        """Before a collective that is not made on the lane. A signal handler may raise in here."""
        try:
            self._lane.drain()
        except BaseException as error:
            self.refuse(error)
            raise

    def _make(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> Work:
        action, outputs = self._plan(plan, arguments)
        if type(action) is tuple and outputs and outputs[0].is_cpu and not self._lane.tasks:
            self._run(*action)
            return Work((), outputs, None)
        self._drain()
        on_gpu: list[rankwise.Work] = []
        self._perform(action, _limit_in(arguments[-1]), on_gpu)
        if on_gpu:
            device = next(_tensors_in(arguments)).device
            return GpuWork(on_gpu, outputs, torch.cuda.current_stream(device))
        return Work((), outputs, None)

    def _start(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> Work:
        options = arguments[-1]
        tensors, limit = list(_tensors_in(arguments)), _limit_in(options)
        work: Work
        if tensors and tensors[0].is_cuda:

            def enqueue(on_gpu: list[rankwise.Work]) -> Sequence[Tensor]:
                action, outputs = self._plan(plan, arguments)  # It notes the stream.
                self._perform(action, limit, on_gpu)
                return outputs

            self._drain()
            work = on_side_stream(self._side_stream(tensors[0].device), enqueue, tensors)
        else:
            action, outputs = self._plan(plan, arguments)
            work = Work([self._start_on_cpu(action, limit, tensors)], outputs, self._lane)
        if type(options) is c10d.AllreduceOptions and _may_count_joiners(tensors[0]):
            self._kept.append(work)
        return self._started(work)

    def _start_on_cpu(
        self, action: Action, limit: timedelta | None, tensors: Sequence[Tensor]
    ) -> Call:
        if isinstance(action, tuple) and not (self._lane.tasks or limit):
            torch_memory.lock_storages(action)
            return rankwise.Work(self._group._handle.start(*action), _unchanged)
        held = []
        for x in tensors:
            # One that has no view is sparse, or the plan would have refused it had it any use.
            with contextlib.suppress(TypeError, ValueError):
                held.append(view(x))
        torch_memory.lock_storages(held)

        def perform_at_its_turn() -> None:
            self._perform(action, limit, [])
            held.clear()

        return self._lane.add(perform_at_its_turn)

    def _started(self, work: Work) -> Work:
        if work_registry.is_enabled():
            work.register()
        if self._batch is not None:
            self._batched.append(work)
        return work

    def _perform(
        self, action: Action, limit: timedelta | None, on_gpu: list[rankwise.Work]
    ) -> None:
        """Adds to `on_gpu` the calls that go on after it has returned."""
        in_group = False

        def run(arguments: Arguments) -> Any:
            nonlocal in_group
            rank, handle = self._group.rank, self._group._handle
            call = GpuCall((arguments, _unchanged), rank, False) if is_on_gpu(arguments) else None
            in_group = True  # From here the group tells the other ranks of any error itself.
            returned = self._run(*arguments) if call is None else call.run(handle, on_gpu)
            in_group = False
            return returned

        if self._lane.is_current:
            action = with_flags(action, _native.ORDERED)
        usual = self._group.timeout
        try:
            if limit is not None:
                self._group.timeout = limit
            perform(action, run)
        except BaseException as error:
            if not in_group and not isinstance(error, rankwise.Error):
                self._group._refuse(error)
            raise
        finally:
            if limit is not None:
                self._group.timeout = usual

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier of ours names all the ranks that have not come."""
        self._drain()
        self._perform(self._collectives.barrier(None)[0], timeout, [])

    def send(self, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Any:
        return self._message(rankwise.P2POp("send", only(tensors), dstRank, tag))

    def recv(self, tensors: Sequence[Tensor], srcRank: int, tag: int) -> Any:
        return self._message(rankwise.P2POp("recv", only(tensors), srcRank, tag))

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Any:
        return self._message(rankwise.P2POp("recv", only(tensors), None, tag))

    recvAnysource = recv_anysource

    def _message(self, message: rankwise.P2POp) -> Work:
        tensor = message.x
        if not tensor.is_cuda:
            # The group itself refuses a tensor that has no view.
            with contextlib.suppress(TypeError, ValueError):
                message = message._replace(x=(source if message.op == "send" else target)(tensor))
            return self._started(Work([self._start_message(message)], [tensor], None))
        if self._batch is None:
            return self._started(self._start_on_gpu([message]))
        self._batch.append((message, work := BatchedMessage(tensor)))
        return work

    def _start_message(self, message: rankwise.P2POp) -> rankwise.Work:
        start: Any = self._group.isend if message.op == "send" else self._group.irecv
        work: rankwise.Work = start(message.x, message.peer, message.tag)
        return work

    def _start_on_gpu(self, messages: Sequence[rankwise.P2POp]) -> GpuWork:
        tensors = [message.x for message in messages]

        def enqueue(on_gpu: list[rankwise.Work]) -> Sequence[Tensor]:
            if len(messages) == 1:
                on_gpu.append(self._start_message(messages[0]))
            else:
                on_gpu += self._group.batch_p2p(messages)
            for work in on_gpu:
                work.wait()
            return tensors

        self._lane.drain()
        return on_side_stream(self._side_stream(tensors[0].device), enqueue, tensors)

    def start_coalescing(self, device: torch.device) -> None:
        self._batch, self._batched = [], []

    def end_coalescing(self, device: torch.device) -> Work:
        batch, works = self._batch, self._batched
        self._batch, self._batched = None, []
        if batch:
            works.append(self._started(self._start_on_gpu([message for message, _ in batch])))
            for _, waiting in batch:
                waiting.batch = works[-1]
        if works and all(isinstance(work, GpuWork) for work in works):
            return works[-1].joined_with(works[:-1])  # They share a stream.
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
