from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lightning_app.blood_pressure.splits import leaking_rows, link_subjects, split_by_group, split_by_time
from lightning_app.errors import UserError

quick = settings(derandomize=True, deadline=None, max_examples=40)
shares = st.sampled_from([0, 0.1, 0.2, 0.3])


@st.composite
def tables(draw, subjects=(8, 20)):
    """Overlapping 7 s windows of subjects with one or two records, and a few identical signals."""
    rows = [
        (f"s{subject}", f"s{subject}/{record}", start * 3.5)
        for subject in range(draw(st.integers(*subjects)))
        for record in range(draw(st.integers(1, 2)))
        for start in range(draw(st.integers(1, 20)))
    ]
    table = pd.DataFrame(rows, columns=["subject", "record", "start_s"]).assign(digest=range(len(rows)))
    positions = st.integers(0, len(rows) - 1)
    for first, second in draw(st.lists(st.tuples(positions, positions), max_size=3)):
        table.loc[first, "digest"] = table.loc[second, "digest"]
    return table


def assert_apart(table, parts, column):
    for first, second in combinations(parts.values(), 2):
        assert not set(table[column].iloc[first]) & set(table[column].iloc[second])


@quick
@given(tables(), shares, shares, st.integers(0, 99))
def test_subjects_and_identical_signals_stay_apart(table, val_split, test_split, seed):
    groups = link_subjects(table)
    parts = split_by_group(groups, val_split, test_split, seed)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(table)))
    assert_apart(table, parts, "subject")
    assert_apart(table, parts, "digest")
    for name, share in (("val", val_split), ("test", test_split)):
        count = len(set(groups[parts[name]]))
        assert abs(count - share * len(set(groups))) < 1 and bool(count) == bool(share)


@quick
@given(tables(), shares, st.integers(2, 5), st.integers(0, 99))
def test_folds_test_each_window_once(table, val_split, folds, seed):
    splits = [split_by_group(link_subjects(table), val_split, 0.2, seed, folds, fold) for fold in range(folds)]
    assert sorted(np.concatenate([parts["test"] for parts in splits])) == list(range(len(table)))
    for parts in splits:
        assert_apart(table, parts, "subject")
        assert_apart(table, parts, "digest")


@quick
@given(tables((1, 6)), shares)
def test_a_split_by_time_keeps_the_order_and_never_overlaps(table, val_split):
    assume(table.groupby("subject").size().max() >= 20)
    parts = split_by_time(table, val_split, 0.3, window_seconds=7)
    assert_apart(table, parts, "digest")
    assert set(table["subject"].iloc[parts["train"]]) == set(table["subject"])
    for earlier, later in combinations(parts.values(), 2):
        pairs = table.iloc[earlier].merge(table.iloc[later], on="subject")
        same = pairs["record_x"] == pairs["record_y"]
        assert (pairs["start_s_x"] + 7 <= pairs["start_s_y"])[same].all()
        assert (pairs["record_x"] < pairs["record_y"])[~same].all()


def test_identical_signals_link_subjects_through_others():
    table = pd.DataFrame({"subject": list("abbccd"), "digest": [1, 1, 2, 2, 3, 4]})
    assert link_subjects(table).tolist() == [0, 0, 0, 0, 0, 1]


def test_what_separate_test_data_rules_out():
    table = pd.DataFrame({"subject": list("aabcd"), "digest": [1, 2, 2, 3, 4]})
    test = pd.DataFrame({"subject": ["x", "c"], "digest": [1, 9]})
    assert leaking_rows(table, test, by_subject=True).tolist() == [1, 1, 1, 1, 0]
    assert leaking_rows(table, test, by_subject=True, same_ids=False).tolist() == [1, 1, 1, 0, 0]
    assert leaking_rows(table, test, by_subject=False).tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(("subjects", "folds"), [(1, None), (2, None), (4, 5)])
def test_too_few_subjects(subjects, folds):
    with pytest.raises(UserError, match=f"Too few subjects to split: {subjects}"):
        split_by_group(np.arange(subjects), 0.2, 0.2, 0, folds)
