"""Prepared windows divided into their parts, with what a reader of the results must know about the division."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.cache import PreparedWindows
from lightning_app.blood_pressure.splits import PARTS, leaking_rows, link_subjects, split_by_group, split_by_time
from lightning_app.errors import UserError


@dataclass(frozen=True)
class SplitPlan:
    """How to divide the data. The fields are the data module's options of the same names."""

    split: Literal["subject", "time"] = "subject"
    val_split: float = 0.2
    test_split: float = 0.2
    folds: int | None = None
    fold: int = 0
    shuffle_labels: bool = False
    same_subject_ids: bool = True

    def __post_init__(self) -> None:
        if self.split not in ("subject", "time"):
            raise UserError(f"split is {self.split!r}; it must be subject or time.")
        tested = 0 if self.folds else self.test_split
        if not (self.val_split >= 0 and tested >= 0 and self.val_split + tested < 1):
            raise UserError(
                f"val_split is {self.val_split} and test_split {self.test_split}; they are shares of the data, "
                "which must be at least 0 and add up to less than 1."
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


def divide(
    windows: PreparedWindows, plan: SplitPlan, seed: int, test_windows: PreparedWindows | None = None
) -> tuple[dict[str, Part], list[str]]:
    """The train, val and test parts, and notes on them. ``test_windows`` replaces the test split."""
    table, notes = windows.table(), _identity_notes(windows)
    test_split = plan.test_split
    if test_windows is not None:
        test_table, test_split = test_windows.table(), 0
        same_ids = plan.same_subject_ids and has_subjects(windows) and has_subjects(test_windows)
        leaks = leaking_rows(table, test_table, plan.split == "subject", same_ids)
        cause = "subjects or signals are also in test_dir"
        remedy = " If equal IDs there mean other people, set --data.same_subject_ids false." if same_ids else ""
        if leaks.all():
            raise UserError(f"Nothing is left to train on: all of data_dir's {cause}. Give separate data.{remedy}")
        if leaks.any():
            notes.append(f"{leaks.sum():,} windows were left out of training, because their {cause}.{remedy}")
        table = table[~leaks]

    if plan.split == "time":
        seconds = windows.preparation.samples / windows.preparation.rate
        rows = split_by_time(table, plan.val_split, test_split, seconds)
        notes.append(
            "Split by time: each subject's earlier windows train and the later ones test, with a subject's records "
            "in the order of their names. The results hold only for people whom the model was trained on."
        )
        if dropped := len(table) - sum(map(len, rows.values())):
            notes.append(f"{dropped:,} windows were left out, because they overlap or repeat those of an earlier part.")
    else:
        unit = "subjects" if has_subjects(windows) else "records"
        groups = link_subjects(table)
        rows = split_by_group(groups, plan.val_split, test_split, seed, plan.folds, plan.fold, unit)
        sizes = table["subject"].groupby(groups).nunique()
        if linked := sizes[sizes > 1].sum():
            notes.append(f"{linked:,} {unit} have a signal identical to another's, and were kept together with it.")

    parts = {name: Part(windows, table.iloc[rows[name]]) for name in PARTS}
    if test_windows is not None:
        parts["test"] = Part(test_windows, test_table)
    if plan.shuffle_labels:
        random = np.random.default_rng(seed)
        for part in parts.values():
            order = random.permutation(len(part.table))
            part.table = part.table.assign(**{key: part.table[key].to_numpy()[order] for key in ("sbp", "dbp")})
        notes.append("The pressures were shuffled among the windows, as a control: there is nothing to learn.")
    return parts, notes


def _identity_notes(windows: PreparedWindows) -> list[str]:
    unknown = windows.records["subject"].isna()
    risk = "One person may then be in both training and test data, which flatters the results."
    if unknown.all():
        return [f"The data have no subject IDs, so they were split by record. {risk}"]
    if unknown.any():
        first = windows.records["record"][unknown].iloc[0]
        return [f"{unknown.sum():,} records, such as {first}, have no subject ID and count as one subject each. {risk}"]
    return []
