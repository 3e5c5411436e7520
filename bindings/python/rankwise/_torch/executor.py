"""The one route from torch to a native group: it orders calls, makes them and returns Works."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

import rankwise
from rankwise._arrays.torch_memory import enable_fast_path, lock_storages
from rankwise._core import calls
from rankwise._core.group import handle_of
from rankwise._core.op import Op
from rankwise._torch import process_exit
from rankwise._torch.collectives import Collectives, Planned
from rankwise._torch.completion import Call
from rankwise._torch.meeting import GLOO, Meeting
from rankwise._torch.ordered_group import OrderedGroup
from rankwise._torch.p2p_lists import list_of_caller
from rankwise._torch.plain_calls import BY_PLAN as PLAIN_CALLS
from rankwise._torch.side_streams import SideStream
from rankwise._torch.tensors import Action, source, target, tensors_in, view
from rankwise._torch.thread_pool import ThreadPool, current_pool
from rankwise._torch.work import Work

Plan = Callable[..., Planned]
Batch = list[tuple[rankwise.P2POp, Work]]


class Executor:
    def __init__(self, finished: Callable[[Sequence[Tensor]], Any]) -> None:
        """`finished` makes the Work of a blocking CPU call from its outputs."""
        enable_fast_path()
        self._finished = finished
        self.is_connected = False
        self.issued = 0
        """How many collectives torch has asked for. Its debug mode compares that between ranks."""
        # Async calls that need Python run here. While it is busy, all collectives wait their turn.
        self._queue = ThreadPool(serial=True)
        # With one stream for both, an early receive would hold up the collectives.
        self._collective_stream, self._message_stream = SideStream(), SideStream()
        self._batch: Batch | None = None
        self._batched: list[Work] = []
        self._listed: tuple[object, Batch] = None, []
        """A list that batch_isend_irecv is passing on one by one, and its messages so far."""

    def connect(self, meeting: Meeting, device: torch.device | None = None) -> None:
        """Collective. Forms the native group, in place of any earlier one."""
        if self.is_connected:
            self._queue.drain()
            self.group.close()
        process_exit.watch_worker()
        self.meeting = meeting
        self.group: rankwise.Group = OrderedGroup.over(meeting.form(device), self._queue)
        self._handle = handle_of(self.group)
        self._collectives = Collectives(self.group.rank, self.group.global_ranks)
        self.is_connected = True
        # After this, rank 0 has withdrawn its address from the store, so a rank may start over.
        if meeting.formed is None:
            self.group.barrier()

    def is_open(self) -> bool:
        return self.is_connected and not self._handle.closed()

    def bind(self, device: torch.device) -> None:
        """Collective. Only after making a group does torch say that it serves the `device_id`."""
        uses_nccl = device.type == "cuda" and self.meeting.backend_name != GLOO
        if uses_nccl and self.group.backend != "nccl" and self.meeting.formed is None:
            self.connect(self.meeting, device)

    def refuse(self, error: BaseException, *messages: Op) -> None:
        """Tells the other ranks that this one cannot make those messages, or else a collective."""
        if self._queue.unfinished and not messages:
            self._queue.submit(lambda: calls.refuse(self._handle, error))
        else:
            calls.refuse(self._handle, error, *messages)

    def collective(self, plan: Plan, arguments: Sequence[Any]) -> Any:
        """`arguments` are those of torch's method, and end with its options."""
        self.issued += 1
        options = arguments[-1]
        limit: timedelta = options.timeout
        # torch leaves a call's timeout unset with a negative one, and an Op with 0.
        timeout = 0.0 if limit.days < 0 else limit.total_seconds()
        if options.asyncOp:
            return self._start(plan, arguments, timeout)
        plain = None if timeout or self._queue.unfinished else PLAIN_CALLS.get(plan)
        if plain is not None and (filled := plain(self.group, *arguments)) is not None:
            return self._finished(filled)
        action, outputs = self._plan(plan, arguments, drain=True)
        if on_gpu := self._perform(action, timeout):
            stream = torch.cuda.current_stream(next(tensors_in(arguments)).device)
            return Work(on_gpu, outputs, stream=stream)
        return self._finished(outputs)

    def _plan(self, plan: Plan, arguments: Sequence[Any], drain: bool) -> Planned:
        """With `drain` it also waits for the queue, during which a signal handler may raise."""
        try:
            planned = plan(self._collectives, *arguments)
            if drain and self._queue.unfinished:
                self._queue.drain()
        except BaseException as error:
            self.refuse(error)
            raise
        return planned

    def _perform(self, action: Action, timeout: float) -> list[rankwise.Work]:
        """Makes the action's calls, blocking. Returns those that are still running on a GPU."""
        on_gpu: list[rankwise.Work] = []
        if isinstance(action, Op):
            self._run(action, timeout, on_gpu)
        else:
            self._perform_steps(action, timeout, on_gpu)
        return on_gpu

    def _run(self, op: Op, timeout: float, on_gpu: list[rankwise.Work]) -> Any:
        op.timeout = timeout
        op.ordered = self._queue.unfinished > 0 and current_pool() is self._queue
        return calls.run(self._handle, op, on_gpu)

    def _perform_steps(
        self, steps: Callable[..., None], timeout: float, on_gpu: list[rankwise.Work]
    ) -> None:
        in_call = False

        def run(op: Op) -> Any:
            nonlocal in_call
            in_call = True  # A call tells the other ranks of its own errors.
            returned = self._run(op, timeout, on_gpu)
            in_call = False
            return returned

        try:
            steps(run)
        except BaseException as error:
            if not in_call and not isinstance(error, rankwise.Error):
                calls.refuse(self._handle, error)
            raise

    def _start(self, plan: Plan, arguments: Sequence[Any], timeout: float) -> Work:
        first = next(tensors_in(arguments), None)
        if first is not None and first.is_cuda:
            with self._collective_stream.using(list(tensors_in(arguments))) as stash:
                action, outputs = self._plan(plan, arguments, drain=True)
                on_gpu = self._perform(action, timeout)
                return self._started(Work(on_gpu, outputs, stream=stash.stream, stashes=[stash]))
        action, outputs = self._plan(plan, arguments, drain=False)
        call: Call
        if isinstance(action, Op) and not self._queue.unfinished:
            action.timeout = timeout
            call = calls.start(self._handle, action)
        else:
            call = self._enqueue(action, timeout, arguments)
        return self._started(Work([call], outputs, self._queue))

    def _enqueue(self, action: Action, timeout: float, arguments: Sequence[Any]) -> Call:
        held = []
        for x in tensors_in(arguments):
            # A tensor without a view is sparse or unused, or the plan would have refused it.
            with contextlib.suppress(TypeError, ValueError):
                held.append(view(x))
        lock_storages(held)

        def perform_at_its_turn() -> None:
            self._perform(action, timeout)
            held.clear()

        return self._queue.submit(perform_at_its_turn)

    def _started(self, work: Work) -> Work:
        if self._batch is not None:
            self._batched.append(work)
        return work

    def message(self, message: rankwise.P2POp) -> Work:
        tensor = message.x
        if not tensor.is_cuda:
            array = tensor
            # The group itself refuses a tensor that has no view.
            with contextlib.suppress(TypeError, ValueError):
                array = (source if message.op == "send" else target)(tensor)
            return self._started(Work([self._start_message(message, array)], [tensor]))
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

    def _start_batch(self, batch: Batch) -> Work:
        started = self._started(self._start_on_gpu([message for message, _ in batch]))
        for _, waiting in batch:
            waiting.stand_for([started])
        return started

    def _start_message(self, message: rankwise.P2POp, array: Any) -> rankwise.Work:
        start: Any = self.group.isend if message.op == "send" else self.group.irecv
        work: rankwise.Work = start(array, message.peer, message.tag)
        return work

    def _start_on_gpu(self, messages: Sequence[rankwise.P2POp]) -> Work:
        tensors = [message.x for message in messages]
        self._queue.drain()
        with self._message_stream.using(tensors) as stash:
            if len(messages) == 1:
                on_gpu = [self._start_message(messages[0], tensors[0])]
            else:
                on_gpu = self.group.batch_p2p(messages)
            for work in on_gpu:
                work.wait()
            return Work(on_gpu, tensors, stream=stash.stream, stashes=[stash])

    def start_coalescing(self) -> None:
        self._batch, self._batched = [], []

    def end_coalescing(self) -> Work:
        batch, works = self._batch, self._batched
        self._batch, self._batched = None, []
        if batch:
            works.append(self._start_batch(batch))
        return Work((), (), self._queue).stand_for(works)

    def shutdown(self) -> None:
        self._queue.drain()
        self._queue.close()
        if self.is_connected:
            self.group.close()
