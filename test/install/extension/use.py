"""Checks, on 3 ranks, that the extension beside it has the same groups as Python."""

import extension  # It comes first, so that it is the one to load the library.
import rankwise as rw


def error_of(group):
    try:
        extension.sum_of_ranks(group)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


assert "RuntimeError: there is no default group" in error_of(None)
world = rw.init_process_group()
assert extension.sum_of_ranks(None) == extension.sum_of_ranks(world) == 3
assert extension.sum_of_ranks(world.split(world.rank // 2)) == (world.rank < 2)
assert extension.reversed_world().all_gather_object(world.rank) == [2, 1, 0]
assert error_of(3) == "TypeError: expected a rankwise.Group, not int"
print("shared")
