"""Finds the list behind a message that dist.batch_isend_irecv passes on alone.

That function groups the messages only for a backend that wants this on all its devices, and then
returns one Work where Gloo's users expect one for each message. Ungrouped CUDA messages that cross
would wait for each other.
"""

import inspect
import itertools
import traceback
from collections.abc import Sequence

import torch.distributed as dist

_FUNCTION = inspect.unwrap(dist.batch_isend_irecv).__code__
_MOST_FRAMES = 8


def list_of_caller() -> Sequence[dist.P2POp]:
    """Returns an empty one if the message did not come through that function."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _MOST_FRAMES):
        if frame.f_code is _FUNCTION:
            listed: Sequence[dist.P2POp] = frame.f_locals["p2p_op_list"]
            return listed
    return ()
