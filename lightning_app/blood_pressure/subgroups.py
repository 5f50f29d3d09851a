"""Who is in the data, and the errors within groups of its windows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.baselines import TARGETS, demographics_of

AGE_EDGES = (40, 60, 75)
HEADINGS = {
    "age": "Age (years)",
    "sex": "Female",
    "height": "Height (cm)",
    "weight": "Weight (kg)",
    "bmi": "BMI (kg/m²)",
    "sbp": "SBP (mmHg)",
    "dbp": "DBP (mmHg)",
}
SUMMARY_ROWS = ("Subjects", "Records without a subject ID", "Windows", *HEADINGS.values())


@dataclass(frozen=True)
class Subgroup:
    """The model's errors on some of the windows, and the baselines' mean absolute errors there."""

    label: str
    windows: int
    subjects: int | None
    mean_error: float
    mae: float
    baseline_mae: dict[str, float]


def by_label(
    errors: pd.DataFrame, codes: np.ndarray, labels: Sequence[str], people: np.ndarray | None = None
) -> list[Subgroup]:
    """A subgroup for each of ``labels`` whose position is among ``codes``.

    Args:
        errors: A column for the ``model`` and for each baseline, and a row for each window, numbered from 0.
        codes: Each window's group.
        labels: The groups' names.
        people: Each window's person, as a number that is negative where it is unknown.
    """
    groups = []
    for code, rows in errors.groupby(codes):
        mae = rows.abs().mean().to_dict()
        subjects = None if people is None or (people < 0).any() else len(np.unique(people[rows.index]))
        groups.append(Subgroup(labels[code], len(rows), subjects, float(rows["model"].mean()), mae.pop("model"), mae))
    return groups


def range_labels(edges: Sequence[object]) -> list[str]:
    return [f"below {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} and above"]


def by_range(errors: pd.DataFrame, values: np.ndarray, edges: Sequence[int]) -> list[Subgroup]:
    return by_label(errors, np.digitize(values, edges), range_labels(edges))


def by_age_and_sex(errors: pd.DataFrame, table: pd.DataFrame, people: np.ndarray | None) -> list[Subgroup]:
    known, groups = demographics_of(table).dropna(axis=1, how="all"), []
    if "age" in known:
        labels = [f"Age {label}" for label in (*range_labels(AGE_EDGES), "unknown")]
        codes = np.where(known["age"].isna(), len(labels) - 1, np.digitize(known["age"], AGE_EDGES))
        groups += by_label(errors, codes, labels, people)
    if "sex" in known:
        codes = np.select([known["sex"] == 0, known["sex"] == 1], [0, 1], 2)
        groups += by_label(errors, codes, ["Female", "Male", "Sex unknown"], people)
    return groups


def summarise(windows: pd.DataFrame, unidentified: Collection[str]) -> dict[str, str]:
    """A column of the table of the cohort, by the headings in ``SUMMARY_ROWS``. Each subject counts once in it."""
    values = pd.concat([demographics_of(windows), windows[list(TARGETS)].astype(float)], axis=1)
    people = values.groupby(windows["subject"].to_numpy()).mean()
    unknown = int(people.index.isin(unidentified).sum())
    counts = zip(SUMMARY_ROWS, (len(people) - unknown, unknown, len(windows)), strict=False)
    column = {heading: f"{count:,}" for heading, count in counts if count}
    for key, heading in HEADINGS.items():
        if key not in people or not len(known := people[key].dropna()):
            continue
        if key == "sex":
            column[heading] = f"{(known == 0).sum():,} ({(known == 0).mean():.0%})"
        else:
            column[heading] = f"{known.mean():.1f}" + (f" ± {known.std():.1f}" if len(known) > 1 else "")
        if len(known) < len(people):
            column[heading] += f", known for {len(known):,}"
    return column
