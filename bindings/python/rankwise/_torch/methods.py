"""The methods that torch's Backend and ProcessGroup have in common."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

import rankwise
from rankwise._arrays import torch_internals
from rankwise._arrays.torch_internals import is_profiling
from rankwise._torch.collectives import Collectives
from rankwise._torch.executor import Executor
from rankwise._torch.monitored_barrier import monitored_barrier
from rankwise._torch.no_dynamo import no_dynamo
from rankwise._torch.profiling import profiled
from rankwise._torch.tensors import only


def _collective(name: str, options_class: Any, event: str, old_name: str = "") -> Any:
    """Makes the method that Collectives plans. Before torch 2.13 it was called `old_name`."""
    plan = getattr(Collectives, name)

    def call(self: "Methods", *arguments: Any, **named: Any) -> Any:
        if named and named.keys() == {"opts"}:
            arguments = (*arguments, named.pop("opts"))
        if named or not arguments or type(arguments[-1]) is not options_class:
            return self._in_short_form(name, old_name, arguments, named)
        if is_profiling():
            inputs = arguments[:1] if len(arguments) == 2 else arguments[1:2]
            return self._profiled(event, inputs, lambda: self._collective(plan, arguments))
        return self._collective(plan, arguments)

    return call


@no_dynamo
class Methods:
    """A subclass also derives from one of those two classes, and sets these attributes."""

    executor: Executor
    backend_name: str
    _collective: Callable[..., Any]
    _message: Callable[[rankwise.P2POp], Any]

    barrier = _collective("barrier", dist.BarrierOptions, "barrier")
    broadcast = _collective("broadcast", dist.BroadcastOptions, "broadcast")
    allreduce = allreduce_sparse = _collective("allreduce", dist.AllreduceOptions, "all_reduce")
    allreduce_coalesced = _collective(
        "allreduce_coalesced", dist.AllreduceCoalescedOptions, "all_reduce"
    )
    reduce = _collective("reduce", dist.ReduceOptions, "reduce")
    allgather = _collective("allgather", c10d.AllgatherOptions, "all_gather")
    allgather_coalesced = _collective("allgather_coalesced", c10d.AllgatherOptions, "all_gather")
    gather = _collective("gather", dist.GatherOptions, "gather")
    gather_single = gather_into_tensor = _collective("gather_single", dist.GatherOptions, "gather")
    scatter = _collective("scatter", dist.ScatterOptions, "scatter")
    reduce_scatter = _collective("reduce_scatter", dist.ReduceScatterOptions, "reduce_scatter")
    alltoall = _collective("alltoall", dist.AllToAllOptions, "all_to_all")
    all_gather_single = _allgather_base = _collective(
        "all_gather_single", c10d.AllgatherOptions, "all_gather", "_allgather_base"
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "all_gather_single_coalesced",
        c10d.AllgatherOptions,
        "all_gather",
        "allgather_into_tensor_coalesced",
    )
    reduce_scatter_single = _reduce_scatter_base = _collective(
        "reduce_scatter_single", dist.ReduceScatterOptions, "reduce_scatter", "_reduce_scatter_base"
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_single_coalesced",
        dist.ReduceScatterOptions,
        "reduce_scatter",
        "reduce_scatter_tensor_coalesced",
    )
    all_to_all_single = alltoall_base = _collective(
        "all_to_all_single", dist.AllToAllOptions, "all_to_all", "alltoall_base"
    )

    def _in_short_form(
        self, name: str, old_name: str, arguments: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """torch's own method turns the arguments into the full form, and calls back."""
        inherited = getattr(super(), name, None) or getattr(super(), old_name)
        try:
            return inherited(*arguments, **named)
        except Exception as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                self.executor.refuse(error)  # torch did not get as far as calling back.
            raise

    def _profiled(self, event: str, inputs: Sequence[Any], call: Callable[[], Any]) -> Any:
        return profiled(f"{self.backend_name}:{event}", inputs, call)

    def send(self, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Any:
        return self._post("send", rankwise.P2POp("send", only(tensors), dstRank, tag))

    def recv(self, tensors: Sequence[Tensor], srcRank: int, tag: int) -> Any:
        return self._post("recv", rankwise.P2POp("recv", only(tensors), srcRank, tag))

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Any:
        return self._post(
            "recvAnySource", rankwise.P2POp("recv", only(tensors), rankwise.ANY_SOURCE, tag)
        )

    recvAnysource = recv_anysource

    def _post(self, event: str, message: rankwise.P2POp) -> Any:
        if is_profiling():
            return self._profiled(event, [message.x], lambda: self._message(message))
        return self._message(message)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """The dispatcher gives a BarrierOptions in place of the timeout."""
        limit = timeout.timeout if isinstance(timeout, dist.BarrierOptions) else timeout
        monitored_barrier(self.executor, limit, wait_all_ranks)

    def start_coalescing(self, device: object = None) -> None:
        self.executor.start_coalescing()

    def end_coalescing(self, device: object = None) -> Any:
        return self.executor.end_coalescing()

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self.executor.group.timeout = timeout

    def abort(self) -> None:
        if self.executor.is_connected:
            self.executor.group.abort()
        self.executor.shutdown()

    def shrink(self, *_: object) -> Executor:
        """Only dist.shrink_group calls this, and then hands the result to shrink_group.py."""
        from rankwise._torch import shrink_group

        shrink_group.install()
        return self.executor

    def shutdown(self) -> None:
        self.executor.shutdown()

    def name(self) -> str:
        return self.backend_name

    _get_backend_name = name

    def _get_sequence_number_for_group(self) -> int:
        return self.executor.issued

    def _set_sequence_number_for_group(self) -> None:
        """A group numbers its own calls."""


def executors_of(group: Any) -> dict[str, Executor]:
    """Returns, by device type, those backends of one of torch's groups that are rankwise's."""
    if isinstance(group, Methods):
        return dict.fromkeys(("cpu", "cuda"), group.executor)
    if not isinstance(group, dist.ProcessGroup):
        return {}
    backends = torch_internals.backends_of(group).items()
    return {device: each.executor for device, each in backends if isinstance(each, Methods)}
