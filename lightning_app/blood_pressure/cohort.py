"""Prepared windows divided into their parts, with what a reader of the results must know about the division."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.cache import PreparedWindows
from lightning_app.blood_pressure.copies import MOST_BEATS, Fingerprints, find_copies, source_of
from lightning_app.blood_pressure.provenance import Provenance, training_mean
from lightning_app.blood_pressure.recordings import FROM_TABLE
from lightning_app.blood_pressure.splits import (
    NO_COPIES,
    PARTS,
    leaking_rows,
    link_subjects,
    split_by_group,
    split_by_time,
    without_copies,
)
from lightning_app.blood_pressure.timeline import join_copies, place_in_time
from lightning_app.console import listing
from lightning_app.errors import UserError

OTHER_PEOPLE = " If equal IDs there mean other people, set --data.same_subject_ids false."


@dataclass(frozen=True)
class SplitPlan:
    """How to divide the data. The fields are the data module's options of the same names, but for the last two.

    Attributes:
        by_position: Split by time as a checkpoint of format 1 was: records by name, and shares of the windows.
            Another boundary could put windows that it was trained on among the test data.
        joins_copies: Let records that overlap count as one. False keeps the boundaries of a checkpoint that did not.
    """

    split: Literal["subject", "time"] = "subject"
    val_split: float = 0.2
    test_split: float = 0.2
    folds: int | None = None
    fold: int = 0
    shuffle_labels: bool = False
    same_subject_ids: bool = True
    by_position: bool = False
    joins_copies: bool = True

    def __post_init__(self) -> None:
        if self.split not in ("subject", "time"):
            raise UserError(f"split is {self.split!r}; it must be subject or time.")
        tested = 0 if self.folds or self.test_split == 1 else self.test_split
        if not (self.val_split >= 0 and tested >= 0 and self.val_split + tested < 1):
            raise UserError(
                f"val_split is {self.val_split} and test_split {self.test_split}; they are shares of the data, "
                "which must be at least 0 and add up to less than 1. A test_split of exactly 1 tests all of it."
            )
        if self.folds is not None and (self.folds < 2 or not 0 <= self.fold < self.folds):
            raise UserError(f"folds is {self.folds} and fold {self.fold}; give at least 2 folds, counted from 0.")
        if self.folds and self.split == "time":
            raise UserError("Folds divide subjects, so they cannot be combined with split: time. Drop one of the two.")


@dataclass
class Part:
    """Some usable windows of a cache entry. The table's index holds their row numbers in it."""

    windows: PreparedWindows
    table: pd.DataFrame


def has_subjects(windows: PreparedWindows) -> bool:
    return bool(windows.records["subject"].notna().any())


def unit_of(windows: PreparedWindows) -> str:
    return "subjects" if has_subjects(windows) else "records"


def divide(
    windows: PreparedWindows,
    plan: SplitPlan,
    seed: int,
    test_windows: PreparedWindows | None = None,
    *,
    model: Provenance | None = None,
) -> tuple[dict[str, Part], list[str]]:
    """The train, val and test parts, and notes on them. ``test_windows`` replaces the test split.

    Before a fit, the training data gives up what it shares with the test data. A trained ``model`` cannot forget, so
    then the test data gives it up.
    """
    if plan.test_split == 1:
        table, kept, notes = _table(windows, plan)
        parts = {name: Part(windows, table[kept] if name == "test" else table.head(0)) for name in PARTS}
    elif model and test_windows:
        parts, notes = _split_as_fitted(windows, plan, seed, test_windows, model)
    else:
        parts, notes = _split(windows, plan, seed, test_windows)
    if model:
        test = parts["test"]
        repeated = model.repeated_in(source_of(test.windows, test.table), test.windows.preparation)
        notes += _leave_out(test, repeated, plan, "the data that this model was trained or validated on")
        if not all(cohort.get("fingerprints") for cohort in model.cohorts):
            notes.append(
                "These weights hold no fingerprints of their training windows, so a shifted copy of those in another "
                "data_dir would go unnoticed. A new fit stores them."
            )
    if plan.shuffle_labels:
        random = np.random.default_rng(seed)
        for part in parts.values():
            order = random.permutation(len(part.table))
            part.table = part.table.assign(**{key: part.table[key].to_numpy()[order] for key in ("sbp", "dbp")})
        notes.append("The pressures were shuffled among the windows, as a control: there is nothing to learn.")
    return parts, notes


def _split_as_fitted(
    windows: PreparedWindows, plan: SplitPlan, seed: int, test_windows: PreparedWindows, model: Provenance
) -> tuple[dict[str, Part], list[str]]:
    """The parts for a trained model, whose fit may not have had these ``test_windows``."""

    def is_the_fits(train: Part) -> bool:
        return np.allclose(training_mean(train.table), model.mean or np.nan, rtol=1e-9, atol=0)

    with suppress(UserError):
        parts, notes = _split(windows, plan, seed, test_windows)
        if is_the_fits(parts["train"]):
            return parts, notes
    parts, notes = _split(windows, plan, seed, None)
    used = [parts[name].table for name in (("train", "val") if is_the_fits(parts["train"]) else PARTS)]
    seen, (table, kept, _) = pd.concat(used), _table(test_windows, plan)
    test = parts["test"] = Part(test_windows, table[kept])
    same_ids = plan.same_subject_ids and has_subjects(windows) and has_subjects(test_windows)
    leaks = leaking_rows(test.table, seen, plan.split == "subject", same_ids)
    fingerprints = Fingerprints.of([source_of(windows, seen)], windows.preparation, MOST_BEATS)
    leaks |= fingerprints.repeated_in(source_of(test_windows, test.table), test_windows.preparation)
    remedy = OTHER_PEOPLE if same_ids and plan.split == "subject" else ""
    return parts, notes + _leave_out(test, leaks, plan, "data_dir, and the fit did not have this test_dir", remedy)


def _leave_out(test: Part, leaks: np.ndarray, plan: SplitPlan, place: str, remedy: str = "") -> list[str]:
    """Take the ``leaks`` out of ``test``, under a split by subject with all else of their subjects, and say so."""
    if not leaks.any():
        return []
    subjects, by_subject = test.table["subject"], plan.split == "subject"
    leaks = subjects.isin(subjects[leaks]).to_numpy() if by_subject else leaks
    names = listing(sorted(map(str, test.table["record"][leaks].unique())))
    cause = f"their {unit_of(test.windows) if by_subject else 'moments or cuff readings'} are also in {place}"
    if leaks.all():
        raise UserError(
            f"No test window is left ({names}): {cause}. Give other recordings in --data.data_dir or --data.test_dir, "
            f"or fit again without these.{remedy}"
        )
    test.table = test.table[~leaks]
    return [f"{leaks.sum():,} test windows ({names}) were left out, because {cause}.{remedy}"]


def _split(
    windows: PreparedWindows, plan: SplitPlan, seed: int, test_windows: PreparedWindows | None
) -> tuple[dict[str, Part], list[str]]:
    table, kept, notes = _table(windows, plan)
    notes = _identity_notes(windows, plan) + notes
    test_split, copies = plan.test_split, windows.copies
    if test_windows is not None:
        (test_table, tested, _), test_split = _table(test_windows, plan), 0
        same_ids = plan.same_subject_ids and has_subjects(windows) and has_subjects(test_windows)
        copies = find_copies(windows, test_windows)
        leaks = leaking_rows(
            table, test_table, plan.split == "subject", same_ids, copies if plan.joins_copies else NO_COPIES
        )
        cause = f"{'subjects' if plan.split == 'subject' else 'cuff readings'} or signals are also in test_dir"
        remedy = OTHER_PEOPLE if same_ids else ""
        if leaks.all():
            raise UserError(f"Nothing is left to train on: all of data_dir's {cause}. Give separate data.{remedy}")
        if leaks.any():
            notes.append(f"{leaks.sum():,} windows were left out of training, because their {cause}.{remedy}")
        kept &= ~leaks

    own = table if kept.all() else table[kept]
    if plan.split == "time":
        seconds = windows.preparation.samples / windows.preparation.rate
        rows = split_by_time(own, plan.val_split, test_split, seconds, count_readings=not plan.by_position)
        notes.append(
            "Split by time: each subject's earlier windows train and the later ones test. The results hold only for "
            "people whom the model was trained on."
        )
        if dropped := len(own) - sum(map(len, rows.values())):
            notes.append(
                f"{dropped:,} windows were left out, because they overlap or repeat those of an earlier part, or share "
                "a cuff reading with them."
            )
        if test_split and (untested := own["subject"].nunique() - own["subject"].iloc[rows["test"]].nunique()):
            notes.append(f"For {untested:,} of the {unit_of(windows)} there are too few readings to test on.")
    else:
        unit, groups = unit_of(windows), link_subjects(table, _of_recordings(windows, plan))[kept]
        rows = split_by_group(groups, plan.val_split, test_split, seed, plan.folds, plan.fold, unit)
        sizes = own["subject"].groupby(groups).nunique()
        if linked := sizes[sizes > 1].sum():
            notes.append(f"{linked:,} {unit} share a signal with another, and were kept together with it.")

    rows = {name: np.flatnonzero(kept)[rows[name]] for name in PARTS}
    if test_windows is not None:
        rows["test"] = len(table) + np.flatnonzero(tested)
    distinct = without_copies(rows, copies)
    if dropped := sum(len(rows[name]) - len(distinct[name]) for name in PARTS):
        notes.append(f"{dropped:,} windows were left out, because they are shifted copies of those of an earlier part.")
    parts = {name: Part(windows, table.iloc[distinct[name]]) for name in PARTS if name != "test" or not test_windows}
    if test_windows is not None:
        parts["test"] = Part(test_windows, test_table.iloc[distinct["test"] - len(table)])
    for name in PARTS:
        if len(rows[name]) and not len(distinct[name]):
            raise UserError(f"All {name} windows are shifted copies of earlier ones. Give recordings that differ.")
    return parts, notes


def _of_recordings(windows: PreparedWindows, plan: SplitPlan) -> np.ndarray:
    """The copies that make one record of two. A table's neighbouring rows may overlap, which would join all of it."""
    if not plan.joins_copies:
        return NO_COPIES
    return windows.copies[windows.readings()[windows.copies["first"]] != FROM_TABLE]


def _table(windows: PreparedWindows, plan: SplitPlan) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """The usable windows with the columns that the plan needs, which of them to keep, and notes on their order."""
    table, kept = windows.table(), np.ones(windows.shape[0], bool)
    if plan.split != "time":
        return table, kept, []
    known = windows.records.set_index("record").reindex(columns=["started"])["started"]
    started = known.iloc[:0] if plan.by_position else known
    joined, repeated = join_copies(table, _of_recordings(windows, plan))
    kept[repeated] = False
    seconds = windows.preparation.samples / windows.preparation.rate
    placed, notes = place_in_time(joined, started, seconds, windows.folder.name)
    if not kept.all():
        notes.append(f"{(~kept).sum():,} windows were left out, because another record of their person holds them too.")
    return table.assign(reading=windows.readings(), time_s=placed["time_s"], clock=placed["clock"]), kept, notes


def _identity_notes(windows: PreparedWindows, plan: SplitPlan) -> list[str]:
    unknown = windows.records["subject"].isna()
    if plan.split == "time":
        if unknown.sum() < 2:
            return []
        return [
            f"{unknown.sum():,} records have no subject ID, so each was split by time on its own. If several are one "
            "person's, some training windows are later than test windows, which flatters the results."
        ]
    risk = "One person may then be in both training and test data, which flatters the results."
    if unknown.all():
        return [f"The data have no subject IDs, so they were split by record. {risk}"]
    if unknown.any():
        first = windows.records["record"][unknown].iloc[0]
        return [f"{unknown.sum():,} records, such as {first}, have no subject ID and were split by record. {risk}"]
    return []
