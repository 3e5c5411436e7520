"""Shares out a data set among however many ranks there are."""

import sys
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise._core.arguments import integer
from rankwise._elastic.members import rank_and_size

Indexes = NDArray[np.int64]


class Sampler:
    """Yields this rank's indexes of each batch that is left in the epoch. Put it in the State.

    `data` is the data set or its length. `batch_size` counts the samples of all ranks together, so
    the batches do not depend on the number of ranks. Shares differ by at most one sample, and one
    may be empty. A batch counts as used once it is yielded, and `epoch` rises after the last one.

    `position` is the number of samples of this epoch that are used, and `batch_length` that of the
    latest batch on all ranks together.

    A torch `DataLoader` reads ahead, so it may not advance the sampler. Give it
    `batch_sampler=sampler.remaining()`, and iterate over `zip(sampler, loader)`. Its default
    `collate_fn` fails on an empty share, which `drop_last=True` avoids while a batch has a sample
    for each rank.
    """

    __module__ = "rankwise.elastic"

    epoch: int
    """How many epochs have ended."""
    position: int
    """How many samples of this epoch the ranks have been given."""
    batch_length: int
    """How many samples the latest batch has, on all ranks together."""

    def __init__(
        self,
        data: int | Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._length = len(data) if isinstance(data, Sized) else integer(data, "data", 64)
        self._batch_size, self._seed = integer(batch_size, "batch_size"), integer(seed, "seed", 64)
        if self._length < 1 or self._batch_size < 1:
            raise ValueError(
                f"a sampler needs at least one sample and one in a batch, not {self._length} and "
                f"{self._batch_size}"
            )
        if drop_last and self._length < self._batch_size:
            raise ValueError(f"drop_last would drop all {self._length} samples")
        if not 0 <= self._seed < 2**32:
            raise ValueError(f"seed must be from 0 to 2**32 - 1, not {seed}")
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self.epoch = self.position = self.batch_length = 0

    def __iter__(self) -> Iterator[Indexes]:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data."):
            raise TypeError(
                "a DataLoader reads ahead, so a commit would skip the batches that it holds. Give "
                "it batch_sampler=sampler.remaining(), and iterate over zip(sampler, loader)"
            )
        return self._advance()

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return -(-self._end() // self._batch_size)

    def remaining(self) -> list[Indexes]:
        """Returns what an iteration would yield now, without using it up."""
        order, (rank, size) = self._order(), rank_and_size()
        starts = range(self.position, len(order), self._batch_size)
        return [order[start : start + self._batch_size][rank::size] for start in starts]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, with the settings that give it its meaning."""
        return {name.lstrip("_"): getattr(self, name) for name in _FIELDS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the position and the settings of another sampler over the same data."""
        if state["length"] != self._length:
            raise ValueError(
                f"this sampler has {self._length} samples, and the saved one {state['length']}; "
                "every rank needs the whole data set"
            )
        for name in _FIELDS:
            setattr(self, name, state[name.lstrip("_")])

    def _advance(self) -> Iterator[Indexes]:
        order = self._order()
        while self.position < len(order):
            batch = order[self.position : self.position + self._batch_size]
            self.position, self.batch_length = self.position + len(batch), len(batch)
            rank, size = rank_and_size()
            yield batch[rank::size].copy()
        self.epoch, self.position = self.epoch + 1, 0

    def _end(self) -> int:
        return self._length - (self._length % self._batch_size if self._drop_last else 0)

    def _order(self) -> Indexes:
        order = np.arange(self._length, dtype=np.int64)
        if self._shuffle:
            # Unlike a Generator, this gives the same order with every version of NumPy.
            np.random.RandomState([self._seed, self.epoch]).shuffle(order)
        return order[: self._end()]


_FIELDS = (
    *("epoch", "position", "batch_length"),
    *("_length", "_batch_size", "_seed", "_shuffle", "_drop_last"),
)
