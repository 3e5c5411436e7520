"""The memory behind torch's tensors and DLPack capsules, and what autograd knows of it."""

import itertools

import numpy as np
import pytest
import torch

from autograd_checks import check_autograd_notices
from command_line import PATIENCE
from jobs import Job, context, raises
from rankwise._arrays.torch_internals import can_swap_memory


class LegacyProducer:
    """It exports as libraries did before DLPack 1.0."""

    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def test_a_legacy_capsule_is_written_only_if_its_maker_has_no_immutable_arrays():
    def body(group):
        import jax.numpy as jnp

        frozen = jnp.full(4, 1.0 + group.rank)
        x = LegacyProducer(frozen)
        for call in (
            lambda: group.all_reduce(x),
            lambda: group.all_reduce(np.ones(4, np.float32), out=x, async_op=True),
        ):
            with raises(ValueError, "read-only"):
                call()
        assert group.all_reduce(x, out=np.empty(4, np.float32)).tolist() == [3] * 4
        assert frozen.tolist() == [1 + group.rank] * 4
        for mutable in (np.ones(2), torch.ones(2)):
            group.all_reduce(LegacyProducer(mutable))
            assert mutable.tolist() == [2, 2]
        with raises(ValueError, "read-only"):
            group.irecv(x, 1 - group.rank)

    Job(2).run(body)


def test_a_tensor_without_memory_of_its_own_is_refused():
    def body(group):
        from torch._subclasses import FakeTensorMode
        from torch.testing._internal.two_tensor import TwoTensor

        def resized(size):
            whole = torch.ones(4, 1000)
            part = whole[2:, ::2]
            whole.untyped_storage().resize_(size)
            return part

        with FakeTensorMode():
            fake = torch.ones(4)
        cases = [
            (resized(0), "freed"),
            (resized(4 * 3998), "too small"),
            (TwoTensor(torch.ones(4), torch.ones(4))[1:], "TwoTensor"),
            (torch._efficientzerotensor(4)[1:], "memory of its own"),
            (fake[1:], "memory of its own"),
        ]
        calls = [group.all_reduce, group.all_gather_v, lambda x: group.broadcast(x, async_op=True)]
        for (x, cause), call in itertools.product(cases, calls):
            with raises(TypeError, cause):
                call(x)
        with raises(TypeError, "memory of its own"):
            torch.vmap(group.all_reduce)(torch.ones(2, 3))
        assert group.all_reduce(resized(4 * 3999)).unique().tolist() == [2]

    Job(2).run(body)


@pytest.mark.skipif(not can_swap_memory(torch.UntypedStorage()), reason="this torch cannot hold it")
def test_an_async_call_holds_the_memory_whatever_happens_to_the_tensor():
    changed = context.Barrier(2)
    length = 10 << 20  # Freeing this much unmaps it.

    def body(group):

        def grow_storage(x):
            with raises(RuntimeError, "async call"):
                x.untyped_storage().resize_(8 * length)

        def grow(x):
            with raises(RuntimeError, "not resizable"):
                x[:].resize_(2 * length)

        changes = [
            lambda x: setattr(x, "data", torch.zeros(1)),
            lambda x: x.set_(),
            lambda x: x.untyped_storage().resize_(0),
            grow_storage,
            grow,
        ]
        starts = [
            (lambda x: group.all_reduce(x, async_op=True), 3),
            (lambda x: group.irecv(x, 0) if group.rank else group.isend(x, 1), 1),
        ]
        for change, (start, expected) in itertools.product(changes, starts):
            x = torch.full([length], 1.0 + group.rank)
            if group.rank == 0:
                work = start(x)
                change(x)
            changed.wait(PATIENCE)
            (start(x) if group.rank else work).wait()
            if group.rank == 1 or change in (grow, grow_storage):
                assert x.min() == x.max() == expected
            x.untyped_storage().resize_(4 * length + 4)
            x.resize_(length + 2)

        shared = torch.ones(2).share_memory_()
        work = group.all_reduce(shared, async_op=True)
        assert shared.is_shared() and work.wait().tolist() == [2, 2]

    Job(2).run(body)


def test_autograd_notices_every_write_and_no_read():
    def body(group):

        rank, ones = group.rank, torch.ones

        def message(y):
            return group.recv(y, 0) if rank else group.send(y, 1)

        def batch(y):
            return group.batch_p2p([("recv" if rank else "send", y, 1 - rank)])[0].wait()

        cases = [
            (group.all_reduce, True),
            (lambda y: group.all_reduce(y[1:], async_op=True).wait(), True),
            (lambda y: group.all_reduce(y, out=y), True),
            (lambda y: group.all_reduce(ones(2), out=y), True),
            (lambda y: group.all_reduce(y, out=ones(2)), False),
            (lambda y: group.broadcast(y, 0), rank == 1),
            (lambda y: group.reduce(y, 0), rank == 0),
            (lambda y: group.all_gather(ones(1), out=y), True),
            (lambda y: group.gather(ones(1), 1, out=y), rank == 1),
            (lambda y: group.scatter(ones(4), 0, out=y), True),
            (lambda y: group.reduce_scatter(ones(4), out=y), True),
            (lambda y: group.all_to_all(ones(2), out=y), True),
            (group.all_gather, False),
            (group.all_gather_v, False),
            (message, rank == 1),
            (batch, rank == 1),
        ]
        check_autograd_notices(cases)
        with torch.inference_mode():
            x = ones(2)
        assert group.all_reduce(x).tolist() == [2, 2]

    Job(2).run(body)
