"""A Group behind torch's ProcessGroup.

It is a subclass in Python, so it needs no build against torch, and torch.distributed calls it
without passing through the dispatcher.
"""

import collections
import contextlib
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
from rankwise._arrays.torch_memory import lock_storages
from rankwise._core import calls
from rankwise._core.arguments import seconds
from rankwise._core.group import handle_of
from rankwise._core.op import Op
from rankwise._torch import work_registry
from rankwise._torch.backend import NAME, Backend
from rankwise._torch.collectives import Collectives, Planned
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.p2p_lists import list_of_caller
from rankwise._torch.side_streams import SideStream
from rankwise._torch.tensors import Action, only, perform, source, target, view
from rankwise._torch.thread_pool import ThreadPool, current_pool
from rankwise._torch.work import Call, Work


def _collective(name: str, options_class: Any, old_name: str = "") -> Callable[..., Any]:
    """Makes the method that Collectives plans. Before torch 2.13 it was called `old_name`."""
    plan = getattr(Collectives, name)
    inherited = name if hasattr(dist.ProcessGroup, name) else old_name or name

    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        if named and named.keys() == {"opts"}:
            arguments = (*arguments, named.pop("opts"))
        if named or not arguments or type(options := arguments[-1]) is not options_class:
            # torch turns its short forms into this one, and calls back.
            try:
                return getattr(dist.ProcessGroup, inherited)(self, *arguments, **named)
            except Exception as error:
                if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                    self.refuse(error)  # torch did not get as far as calling back.
                raise
        submit = self._start if options.asyncOp else self._run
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


def _timeout_of(options: Any) -> float:
    """torch leaves a call's timeout unset with a negative one, and an Op with 0."""
    timeout: timedelta = options.timeout
    return 0.0 if timeout.days < 0 else timeout.total_seconds()


def _may_count_joiners(x: Tensor) -> bool:
    """Whether it could be the sum with which DDP's join() counts the active ranks. DDP hands that
    Work to C++, which would wait for ever unless something keeps the Python object alive.
    """
    if x.shape != (1,) or x.is_sparse or x.requires_grad:
        return False
    return bool(x.untyped_storage().nbytes() == x.element_size())


@no_dynamo
class ProcessGroup(dist.ProcessGroup):
    def __init__(
        self,
        group: rankwise.Group,
        store: dist.Store,
        join: Callable[[torch.device], rankwise.Group] | None = None,
    ) -> None:
        """`join` forms the same group again, on a given device. A subgroup has its parent's."""
        super().__init__(group.rank, group.size)
        self._group = group
        self._store = store
        self._join = join
        self._handle = handle_of(group)
        self._collectives = Collectives(group.rank, group.global_ranks)
        # Async calls that need Python run here. While it is busy, all collectives wait their turn.
        self._queue = ThreadPool(serial=True)
        # With one stream for both, an early receive would hold up the collectives.
        self._collective_stream, self._message_stream = SideStream(), SideStream()
        self._name = self._description = ""
        self._batch: list[tuple[rankwise.P2POp, Work]] | None = None
        self._batched: list[Work] = []
        self._listed: tuple[object, list[tuple[rankwise.P2POp, Work]]] = None, []
        """A list that batch_isend_irecv is passing on one by one, and its messages so far."""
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

    def refuse(self, error: BaseException, *messages: Op) -> None:
        """Tells the other ranks that this one cannot make those messages, or else a collective."""
        if self._queue.unfinished and not messages:
            self._queue.submit(lambda: calls.refuse(self._handle, error))
        else:
            calls.refuse(self._handle, error, *messages)

    def _plan(self, plan: Callable[..., Planned], arguments: Sequence[Any], drain: bool) -> Planned:
        """With `drain` it also waits for the queue, during which a signal handler may raise."""
        try:
            planned = plan(self._collectives, *arguments)
            if drain and self._queue.unfinished:
                self._queue.drain()
        except BaseException as error:
            self.refuse(error)
            raise
        return planned

    def _run(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> Work:
        action, outputs = self._plan(plan, arguments, drain=True)
        on_gpu: list[rankwise.Work] = []
        if type(action) is Op and not self._queue.unfinished:  # It saves a tenth of a small call.
            action.timeout = _timeout_of(arguments[-1])
            calls.run(self._handle, action, on_gpu)
        else:
            on_gpu = self._perform(action, _timeout_of(arguments[-1]))
        if on_gpu:
            stream = torch.cuda.current_stream(next(_tensors_in(arguments)).device)
            return Work(on_gpu, outputs, stream=stream)
        return Work((), outputs)

    def _start(self, plan: Callable[..., Planned], arguments: Sequence[Any]) -> Work:
        options = arguments[-1]
        tensors, timeout = list(_tensors_in(arguments)), _timeout_of(options)
        if tensors and tensors[0].is_cuda:
            with self._collective_stream.using(tensors) as stash:
                action, outputs = self._plan(plan, arguments, drain=True)
                on_gpu = self._perform(action, timeout)
                work = Work(on_gpu, outputs, stream=stash.stream, stashes=[stash])
        else:
            action, outputs = self._plan(plan, arguments, drain=False)
            work = Work([self._start_on_cpu(action, timeout, tensors)], outputs, self._queue)
        if type(options) is c10d.AllreduceOptions and _may_count_joiners(tensors[0]):
            self._kept.append(work)
        return self._started(work)

    def _start_on_cpu(self, action: Action, timeout: float, tensors: Sequence[Tensor]) -> Call:
        if isinstance(action, Op) and not self._queue.unfinished:
            action.timeout = timeout
            return calls.start(self._handle, action)
        held = []
        for x in tensors:
            # A tensor without a view is sparse or unused, or the plan would have refused it.
            with contextlib.suppress(TypeError, ValueError):
                held.append(view(x))
        lock_storages(held)

        def perform_at_its_turn() -> None:
            self._perform(action, timeout)
            held.clear()

        return self._queue.submit(perform_at_its_turn)

    def _started(self, work: Work) -> Work:
        if work_registry.is_enabled():
            work.register()
        if self._batch is not None:
            self._batched.append(work)
        return work

    def _perform(self, action: Action, timeout: float) -> list[rankwise.Work]:
        """Makes the action's calls, blocking. Returns those that are still running on a GPU."""
        on_gpu: list[rankwise.Work] = []
        ordered = self._queue.unfinished > 0 and current_pool() is self._queue
        in_call = False

        def run(op: Op) -> Any:
            nonlocal in_call
            op.timeout, op.ordered = timeout, ordered
            in_call = True  # A call tells the other ranks of its own errors.
            returned = calls.run(self._handle, op, on_gpu)
            in_call = False
            return returned

        try:
            perform(action, run)
        except BaseException as error:
            if not in_call and not isinstance(error, rankwise.Error):
                calls.refuse(self._handle, error)
            raise
        return on_gpu

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """It is a plain barrier, since any barrier names all the ranks that have not come."""

        def plan(_: Collectives) -> Planned:
            if timeout is not None and seconds(timeout) <= 0:
                raise ValueError("timeout must be above 0 seconds")
            return Op(_native.BARRIER), []

        self._perform(self._plan(plan, (), drain=True)[0], seconds(timeout or 0))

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
            return self._started(Work([self._start_message(message)], [tensor]))
        work = Work((), [tensor])
        work.started = False
        if self._batch is not None:
            self._batch.append((message, work))
            return work
        if not (listed := list_of_caller()):
            return self._started(self._start_on_gpu([message]))
        batch = [*(self._listed[1] if self._listed[0] is listed else ()), (message, work)]
        self._listed = listed, batch
        if len(batch) == sum(each.tensor.is_cuda for each in listed):
            self._listed = None, []
            self._start_batch(batch)
        return work

    def _start_batch(self, batch: Sequence[tuple[rankwise.P2POp, Work]]) -> Work:
        started = self._started(self._start_on_gpu([message for message, _ in batch]))
        for _, waiting in batch:
            waiting.stand_for([started])
        return started

    def _start_message(self, message: rankwise.P2POp) -> rankwise.Work:
        start: Any = self._group.isend if message.op == "send" else self._group.irecv
        work: rankwise.Work = start(message.x, message.peer, message.tag)
        return work

    def _start_on_gpu(self, messages: Sequence[rankwise.P2POp]) -> Work:
        tensors = [message.x for message in messages]
        self._queue.drain()
        with self._message_stream.using(tensors) as stash:
            if len(messages) == 1:
                on_gpu = [self._start_message(messages[0])]
            else:
                on_gpu = self._group.batch_p2p(messages)
            for work in on_gpu:
                work.wait()
            return Work(on_gpu, tensors, stream=stash.stream, stashes=[stash])

    def start_coalescing(self, device: torch.device) -> None:
        self._batch, self._batched = [], []

    def end_coalescing(self, device: torch.device) -> Work:
        batch, works = self._batch, self._batched
        self._batch, self._batched = None, []
        if batch:
            works.append(self._start_batch(batch))
        return Work((), (), self._queue).stand_for(works)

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

    def bind(self, device: torch.device) -> None:
        """Before 2.16, torch names the `device_id` only after it has made the group."""
        self.bound_device_id = device
        if self._join is not None and device.type == "cuda" and self._group.device == "cpu":
            self._group.close()
            self._group = self._join(device)
            self._handle = handle_of(self._group)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout = timeout

    def abort(self) -> None:
        self._group.abort()
        self.shutdown()

    def shutdown(self) -> None:
        self._queue.drain()
        self._queue.close()
        self._group.close()

    # torch would get the following from C++ backends, and this group has none.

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
