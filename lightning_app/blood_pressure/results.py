"""Putting a model's estimates beside the references, the baselines and what is known of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lightning_app.blood_pressure import baselines
from lightning_app.blood_pressure.baselines import TARGETS, TREES, baseline_column
from lightning_app.blood_pressure.calibration import calibrate
from lightning_app.blood_pressure.held_out import (
    NO_INTERVALS,
    HeldOut,
    with_demographics,
    with_intervals,
)
from lightning_app.blood_pressure.provenance import (
    Network,
    Provenance,
    WindowData,
    training_mean,
    training_trees,
    unidentified,
    waves_of,
)
from lightning_app.blood_pressure.pulse_shape import features_of, predict_trees
from lightning_app.blood_pressure.subgroups import summarise
from lightning_app.console import listing
from lightning_app.errors import UserError

SIMULATED = "The data is simulated. These figures say nothing about real people."
SIMULATED_TRAINING = "The model was trained on simulated data. Its estimates say nothing about real people."


@dataclass
class Results:
    """Estimates on test data, and what a reader must know to judge them.

    Args:
        table: A row for each window, with the columns that ``statistics`` describes.
        unit: What the ``subject`` column holds: ``subjects``, or ``records`` where the data names no subjects.
        facts: How the figures came about, as heading and text.
        warnings: What makes the figures misleading. These stand above the verdict, on the console too.
        notes: Lesser remarks.
        unidentified: The values of ``subject`` that only name a record.
        windows: The data module's rows for ``table``, if it describes its windows.
        earlier: Under a split by time, its rows for the training and validation windows, told apart by ``part``.
        cohort: The columns of the table of the cohort, by heading.
        held_out: Where the estimates' intervals come from.
        why_no_interval: The reasons for which calibrated estimates have none.
    """

    table: pd.DataFrame
    unit: str = "subjects"
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unidentified: frozenset[str] = frozenset()
    windows: pd.DataFrame | None = None
    earlier: pd.DataFrame | None = None
    cohort: dict[str, dict[str, str]] = field(default_factory=dict)
    held_out: HeldOut | None = None
    why_no_interval: list[str] = field(default_factory=list)

    @property
    def interval_doubts(self) -> list[str]:
        if "sbp_low" not in self.table:
            return [NO_INTERVALS]
        if missing := int(self.table["sbp_low"].isna().sum()):
            total, reasons = len(self.table), "; or ".join(dict.fromkeys(self.why_no_interval))
            return [f"{missing:,} of the {total:,} estimates have no interval ({missing / total:.1%}): {reasons}."]
        return self.held_out.doubts if self.held_out else []


def known_mean(provenance: Provenance, data: WindowData | None) -> list[float] | None:
    """The training mean: the model's own, or for weights from elsewhere that of the data's training split."""
    if provenance.mean is None and data is not None and len(train := data.table("train")):
        return training_mean(train)
    return provenance.mean


def assemble(
    estimates: np.ndarray,
    references: np.ndarray,
    provenance: Provenance,
    data: WindowData | None,
    network: Network | None = None,
) -> Results:
    """Build the results of one test.

    Args:
        estimates: The model's (SBP, DBP) for each window, in the test loader's order.
        references: The true pressures, likewise.
        provenance: What the model remembers of its training data.
        data: The data module, if it describes its windows.
        network: Needed under a split by time, to calibrate people on their training windows.
    """
    for name, values in (("estimates", estimates), ("reference pressures", references)):
        if bad := int((~np.isfinite(values)).any(axis=1).sum()):
            raise UserError(f"The {name} of {bad} test windows are not finite. Check the weights and the data for NaN.")
    windows = _windows_of(data, "test", references)
    results = Results(pd.DataFrame(), windows=windows, held_out=provenance.held_out)
    mean = known_mean(provenance, data)
    if mean is None:
        mean = references.mean(axis=0).tolist()
        results.notes.append("The training mean is unknown. The mean of the test references stands in for it.")
    elif provenance.mean is None:
        results.notes.append("The weights bring no training mean. That of this data's training split stands in for it.")
    rivals = {"mean": np.tile(mean, (len(references), 1))}
    if data is None or windows is None:
        results.table = _with_held_out(_side_by_side(estimates, references, rivals), provenance.held_out)
        results.facts["Split"] = "Made by the data module. Whether it keeps subjects apart is unknown."
        results.notes.append(
            "The data gives no subject IDs, so there are no confidence intervals and no figures by subject."
        )
    else:
        _describe(results, provenance, data)
        rivals |= _informed_baselines(results, windows, provenance, data)
        about = [windows.filter(["heart_rate", "quality"]), baselines.demographics_of(windows).filter(["age", "sex"])]
        pressures = _side_by_side(estimates, references, rivals)
        results.table = pd.concat([windows[["record", "subject", "start_s"]], pressures, *about], axis=1)
        results.table = _with_held_out(results.table, provenance.held_out)
    if provenance.held_out is not None:
        results.facts["Intervals"] = provenance.held_out.source
    if data is not None and windows is not None and data.split == "time":
        found = calibrate(results.table, windows, provenance, data, mean, network)
        results.table, results.earlier, results.why_no_interval = found.table, found.earlier, found.why_no_interval
        results.facts |= found.facts
        results.notes += found.notes
        results.warnings += found.warnings
    return results


def measure_held_out(
    estimates: np.ndarray, references: np.ndarray, provenance: Provenance, data: WindowData | None
) -> HeldOut | None:
    """What a pass over the validation data says of the model. The arguments are as for ``assemble``."""
    if not (np.isfinite(estimates).all() and np.isfinite(references).all()) or (data and data.split == "time"):
        return None  # One person's windows err together, so they get their intervals from the model of change.
    windows, rivals = _windows_of(data, "val", references), {}
    groups, unit = np.arange(len(references)), "validation windows without subject IDs"
    if data is not None and windows is not None:
        groups, unit = windows["subject"].to_numpy(), f"validation {'subjects' if data.has_subjects else 'records'}"
        if (demographics := baselines.predict_demographics(provenance.demographics, windows)) is not None:
            rivals = {"mean": np.tile(provenance.mean or [], (len(windows), 1)), "demographics": demographics}
    return HeldOut.measure(_side_by_side(estimates, references, rivals), groups, unit)


def pool(folds: Sequence[Results]) -> Results:
    """Join the folds of a cross-validation. Each row keeps the baselines of its own fold's training data.

    Its interval comes from the errors in the other folds, which are more subjects than any validation split holds.
    """
    tables = [fold.table.assign(fold=index) for index, fold in enumerate(folds)]
    table = pd.concat(tables, join="inner", ignore_index=True)
    if "subject" in table and table.groupby("subject", observed=True)["fold"].nunique().max() > 1:
        raise UserError("A subject was tested in two folds. Give every fold's data module the same seed and folds.")
    unit = f"{folds[0].unit if 'subject' in table else 'windows'} of the other folds"
    pieces, measured = [], []
    for fold, rows in table.groupby("fold"):
        others = table[table["fold"] != fold]
        measured.append(HeldOut.measure(others, np.asarray(others.get("subject", others.index)), unit))
        pieces.append(_with_held_out(rows, measured[-1]))

    facts = {name: text for name, text in folds[0].facts.items() if all(f.facts.get(name) == text for f in folds)}
    facts["Method"] = f"Cross-validation in {len(folds)} folds, with a fresh model for each, and the estimates pooled."
    facts["Intervals"] = f"Each estimate's 90% interval comes from the errors on the {unit}."
    results = Results(
        pd.concat(pieces),
        folds[0].unit,
        facts,
        warnings=list(dict.fromkeys(warning for fold in folds for warning in fold.warnings)),
        notes=list(dict.fromkeys(note for fold in folds for note in fold.notes)),
        unidentified=frozenset().union(*(fold.unidentified for fold in folds)),
        held_out=min(measured, key=lambda held_out: held_out.count),
    )
    if all(fold.windows is not None for fold in folds):
        results.windows = pd.concat([fold.windows for fold in folds], ignore_index=True)
        results.cohort = {"All folds": summarise(results.windows, results.unidentified)}
    return results


def _windows_of(data: WindowData | None, part: str, references: np.ndarray) -> pd.DataFrame | None:
    """The data module's rows for ``references``. None if a subclass has changed the loader, and they are other rows."""
    if data is None:
        return None
    windows = data.table(part).head(len(references)).reset_index(drop=True)
    expected = windows[list(TARGETS)].to_numpy(dtype=float)
    # A "true" half precision rounds the batch's labels by up to 0.4%.
    return windows if expected.shape == references.shape and np.allclose(expected, references, rtol=0.005) else None


def _side_by_side(estimates: np.ndarray, references: np.ndarray, rivals: dict[str, np.ndarray]) -> pd.DataFrame:
    pairs = {"{}": estimates, "{}_reference": references}
    pairs |= {baseline_column("{}", name): values for name, values in rivals.items()}
    return pd.DataFrame(
        {
            name.format(target): values[:, index]
            for name, values in pairs.items()
            for index, target in enumerate(TARGETS)
        }
    )


def _with_held_out(table: pd.DataFrame, held_out: HeldOut | None) -> pd.DataFrame:
    table = table.assign(**with_demographics(table, held_out))
    return with_intervals(table, held_out.half_widths) if held_out else table


def _informed_baselines(
    results: Results, windows: pd.DataFrame, provenance: Provenance, data: WindowData
) -> dict[str, np.ndarray]:
    """The checkpoint's own baselines. Where it has none, they are fitted to this data's training split."""
    rivals = {}
    regression = provenance.demographics or baselines.fit_demographics(data.table("train"))
    if (estimates := baselines.predict_demographics(regression, windows)) is not None:
        rivals["demographics"] = estimates
    if waves := waves_of(data, "test"):
        if trees := provenance.trees or training_trees(data):
            rivals[TREES] = predict_trees(trees, features_of(waves, np.arange(len(windows)), data.preparation.rate))
        else:
            results.notes.append("There is no trees baseline: the weights bring none, and no data here trains one.")
    return rivals


def _describe(results: Results, provenance: Provenance, data: WindowData) -> None:
    unit = results.unit = "subjects" if data.has_subjects else "records"
    results.unidentified = unidentified(data)
    if data.simulated:
        results.warnings.append(SIMULATED)
    else:
        results.facts["Data"] = "/".join(str(part) for part in (data.data_dir, data.data_type) if part)
        if provenance.simulated:
            results.warnings.append(SIMULATED_TRAINING)
    parts = {"Training": data.table("train"), "Validation": data.table("val"), "Test": results.windows}
    results.cohort = {
        name: summarise(rows, results.unidentified) for name, rows in parts.items() if rows is not None and len(rows)
    }
    if "Training" not in results.cohort:
        results.facts["Split"] = "None: the whole cohort tests, with the checkpoint's preparation and baselines."
        if provenance.summary:
            results.cohort = {"Training, from the checkpoint": provenance.summary} | results.cohort
    elif data.split == "time":
        results.facts["Split"] = (
            f"By time: the earlier windows of the {unit} train, and the later ones test. The figures hold for people "
            "that the model is calibrated to, and not for new ones."
        )
    elif data.has_subjects:
        results.facts["Split"] = "By subject."
    else:
        results.facts["Split"] = "By record. The data names no subjects, so one person may be on both sides."
    if "Training" in results.cohort and provenance.summary not in (None, results.cohort["Training"]):
        results.cohort = {"Training, from the checkpoint": provenance.summary or {}} | {
            name if name == "Test" else f"{name} split of this data": column for name, column in results.cohort.items()
        }
        results.notes.append(
            "The model was trained on other windows than this data's training split. --data.test_split 1 tests all of "
            "a new cohort."
        )
    results.notes += data.notes
    if results.unidentified & set(data.table("test")["subject"]):
        results.notes.append(
            "Records without a subject ID may all be one person's, so the verdict counts them as one. "
            "Give the IDs in subjects.csv."
        )

    seen, namesakes = provenance.overlap(data)
    if seen:
        results.warnings.append(
            f"{len(seen)} of the {data.table('test')['subject'].nunique()} test {unit} were in the data that this "
            f"model was trained on ({listing(sorted(seen))}). On new people its error will be larger."
        )
    if reused := provenance.validated_on(data) - seen:
        results.warnings.append(
            f"Test windows of {listing(sorted(reused))} were in this model's validation data. The intervals and the "
            "combination with demographics were fitted to them, so both look better here than they are."
        )
    if namesakes:
        results.notes.append(
            f"Some test IDs ({listing(sorted(namesakes))}) also occur in the model's training data, but with other "
            "signals and from another place. They are taken to be different people. If they are not, the figures are "
            "too good."
        )
    if not provenance.cohorts:
        results.notes.append(f"The weights do not say who they were trained on. That may include these test {unit}.")
