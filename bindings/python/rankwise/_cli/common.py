"""The argument types and the table layout that the subcommands share."""

import argparse
import contextlib
from collections.abc import Callable, Sequence


def whole_number(least: int, most: int = 1 << 20) -> Callable[[str], int]:
    def convert(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= (number := int(text)) <= most:
                return number
        problem = f"expected a whole number from {least} to {most}, not {text!r}"
        raise argparse.ArgumentTypeError(problem)

    return convert


rank_count = whole_number(1, 4096)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (value := float(text)) >= 0:
            return value
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)
