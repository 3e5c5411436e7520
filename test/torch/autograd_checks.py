"""Checks which calls autograd sees as writes to a tensor that it has saved."""

import torch

from jobs import raises


def check_autograd_notices(cases):
    """Each case is a function that makes a call on a tensor, and whether that writes to it."""
    for call, writes in cases:
        x = torch.zeros(2, requires_grad=True)
        call(y := x.exp())
        if writes:
            with raises(RuntimeError, "modified by an inplace operation"):
                y.sum().backward()
        else:
            y.sum().backward()
            assert x.grad.tolist() == [1, 1]
