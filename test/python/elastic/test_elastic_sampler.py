"""The sampler loses and repeats no sample, however the number of ranks changes."""

import itertools
import random

import pytest

from rankwise._elastic import sampler as module
from rankwise.elastic import Sampler


@pytest.fixture
def place(monkeypatch):
    def put(rank, size):
        monkeypatch.setattr(module, "rank_and_size", lambda: (rank, size))

    put(0, 1)
    return put


@pytest.mark.parametrize("seed", range(20))
def test_the_batches_are_those_of_one_rank_whatever_the_sizes(seed, place):
    chance = random.Random(seed)
    length, batch_size = chance.randint(1, 40), chance.randint(1, 12)
    options = {
        "shuffle": seed % 4 > 0,
        "seed": seed,
        "drop_last": seed % 2 and length >= batch_size,
    }
    alone = Sampler(range(length), batch_size, **options)
    saved = alone.state_dict()
    for epoch in range(3):
        batches = [batch.tolist() for batch in alone]
        used = list(itertools.chain(*batches))
        assert len(batches) == len(alone) and alone.epoch == epoch + 1
        assert len(set(used)) == len(used) == length - options["drop_last"] * (length % batch_size)
        assert set(used) <= set(range(length))
        for batch in [*batches, []]:
            size, shares = chance.randint(1, 6), []
            for rank in range(size):
                place(rank, size)
                (fresh := Sampler(length, 1)).load_state_dict(saved)
                foreseen = fresh.remaining()[:1]
                shares.append(list(next(iter(fresh), [])))
                assert [list(each) for each in foreseen] == [shares[-1]] * bool(batch)
            saved = fresh.state_dict()
            assert sorted(itertools.chain(*shares)) == sorted(batch)
            assert max(map(len, shares)) - min(map(len, shares)) <= 1
            assert fresh.batch_length == len(batch) if batch else fresh.epoch == epoch + 1
        place(0, 1)


def test_the_order_depends_on_the_seed_and_the_epoch(place):
    def orders(**options):
        sampler = Sampler(20, 20, **options)
        return [tuple(batch) for _ in range(2) for batch in sampler]

    assert len({*orders(seed=0), *orders(seed=1)}) == 4 and orders() == orders(seed=0)
    assert orders(shuffle=False) == [tuple(range(20))] * 2


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: Sampler(0, 1), ValueError, "at least one sample"),
        (lambda: Sampler(1, 0), ValueError, "one in a batch"),
        (lambda: Sampler(1.5, 1), TypeError, "data"),
        (lambda: Sampler(3, 4, drop_last=True), ValueError, "would drop all 3"),
        (lambda: Sampler(3, 1, seed=-1), ValueError, "seed must be"),
        (
            lambda: Sampler(3, 1).load_state_dict(Sampler(4, 1).state_dict()),
            ValueError,
            "whole data",
        ),
    ],
)
def test_bad_arguments(make, kind, text):
    with pytest.raises(kind, match=text):
        make()
