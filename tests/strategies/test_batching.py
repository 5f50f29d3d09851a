"""Properties of dividing batches and of placing cuts, for sizes of every kind."""

import itertools
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_app.parallel.batch.loading import Position, SharedLoader
from lightning_app.parallel.batch.shares import Share, count_rows, join_rows, take_rows
from lightning_app.parallel.pipeline.cuts import best_split

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
Pair = namedtuple("Pair", ["x", "y"])


@dataclass
class Record:
    x: torch.Tensor
    names: list


@quick
@given(rows=st.integers(1, 40), parts=st.integers(1, 9))
def test_shares_cover_a_batch_once_and_evenly(rows, parts):
    shares = [Share.of(rows, part, parts) for part in range(parts)]
    assert [row for share in shares for row in range(share.start, share.stop)] == list(range(rows))
    assert max(share.rows for share in shares) - min(share.rows for share in shares) <= 1


def own_samples(delivery, replica):
    """A batch with fewer samples than replicas is delivered whole, and counts on the first."""
    return [] if replica and delivery.share.rows == delivery.share.total else delivery.batch.tolist()


@quick
@given(rows=st.integers(1, 12), parts=st.integers(1, 5))
def test_a_nested_batch_is_the_same_once_divided_and_joined(rows, parts):
    x, names = torch.arange(rows * 13).view(rows, 13), [f"row {row}" for row in range(rows)]
    batch = {"pair": Pair(x, x[:, 0]), "record": Record(x, names), "scale": 0.5}
    shares = [Share.of(rows, part, parts) for part in range(min(parts, rows))]
    pieces = [take_rows(batch, share) for share in shares]
    assert [count_rows(piece) for piece in pieces] == [share.rows for share in shares]
    joined = join_rows(pieces, [share.rows for share in shares])
    assert joined["pair"].x.equal(x) and joined["pair"].y.equal(x[:, 0]) and joined["record"].x.equal(x)
    assert (joined["record"].names, joined["scale"]) == (names, 0.5)


@quick
@given(
    rows=st.integers(1, 30),
    batch=st.integers(1, 9),
    replicas=st.integers(1, 4),
    drop_last=st.booleans(),
    data=st.data(),
)
def test_replicas_see_the_shuffled_batches_of_one_process_from_any_position(rows, batch, replicas, drop_last, data):
    loader = DataLoader(list(range(rows)), batch_size=batch, shuffle=True, drop_last=drop_last)
    first = data.draw(st.integers(0, max(len(loader) - 1, 0)))

    def seen(replica, replicas, first):
        shared = SharedLoader(loader, replica, replicas, lambda: Position(5, 2, first))
        return [own_samples(part, replica) for part in shared]

    alone = seen(0, 1, 0)
    together = zip(*(seen(replica, replicas, first) for replica in range(replicas)), strict=True)
    assert [list(itertools.chain(*parts)) for parts in together] == alone[first:]
    samples = list(itertools.chain(*alone))
    assert len(set(samples)) == len(samples) == (rows - rows % batch if drop_last else rows)


def test_a_rank_fetches_only_its_share():
    fetched = []

    class Numbers(list):
        def __getitem__(self, index):
            fetched.append(index)
            return index

    list(SharedLoader(DataLoader(Numbers(range(8)), batch_size=4), 1, 2, lambda: Position(0, 0, 0)))
    assert fetched == [2, 3, 6, 7]


@quick
@given(costs=st.lists(st.floats(0, 100), min_size=4, max_size=9), stages=st.integers(1, 4))
def test_the_best_split_is_as_good_as_trying_all(costs, stages):
    def slowest(cuts):
        return max(sum(costs[start:end]) for start, end in itertools.pairwise([0, *cuts, len(costs)]))

    places = range(1, len(costs))
    cuts = best_split(costs, places, stages)
    assert len(set(cuts)) == stages - 1
    assert slowest(cuts) == pytest.approx(min(map(slowest, itertools.combinations(places, stages - 1))), abs=1e-9)


@quick
@given(rows=st.integers(1, 20), batch=st.integers(1, 9), replicas=st.integers(2, 4))
def test_a_data_set_that_augments_in_getitems_gives_the_samples_of_one_process(rows, batch, replicas):
    class Noisy(list):
        def __getitems__(self, indices):
            return [index + torch.rand(()) for index in indices]

    def seen(replica, replicas):
        shared = SharedLoader(DataLoader(Noisy(range(rows)), batch), replica, replicas, lambda: Position(5, 2, 0))
        return [value for part in shared for value in own_samples(part, replica)]

    alone = seen(0, 1)
    assert sorted(value for replica in range(replicas) for value in seen(replica, replicas)) == alone
    assert len({value % 1 for value in alone}) == rows
