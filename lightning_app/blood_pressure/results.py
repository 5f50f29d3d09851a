"""Putting a model's estimates beside the references, the baselines and what is known of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lightning_app.blood_pressure import baselines
from lightning_app.blood_pressure.baselines import TARGETS, baseline_column
from lightning_app.blood_pressure.provenance import Provenance, WindowData, training_mean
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
    """

    table: pd.DataFrame
    unit: str = "subjects"
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def known_mean(provenance: Provenance, data: WindowData | None) -> list[float] | None:
    """The training mean: the model's own, or for weights from elsewhere that of the data's training split."""
    if provenance.mean is None and data is not None and len(train := data.table("train")):
        return training_mean(train)
    return provenance.mean


def assemble(estimates: np.ndarray, references: np.ndarray, provenance: Provenance, data: WindowData | None) -> Results:
    """Build the results of one test.

    Args:
        estimates: The model's (SBP, DBP) for each window, in the test loader's order.
        references: The true pressures, likewise.
        provenance: What the model remembers of its training data.
        data: The data module, if it describes its windows.
    """
    for name, values in (("estimates", estimates), ("reference pressures", references)):
        if bad := int((~np.isfinite(values)).any(axis=1).sum()):
            raise UserError(f"The {name} of {bad} test windows are not finite. Check the weights and the data for NaN.")
    windows = None if data is None else data.table("test").head(len(references)).reset_index(drop=True)
    if windows is not None and not _same(windows[list(TARGETS)].to_numpy(dtype=float), references):
        windows = None  # A subclass has changed the loader, and its rows are no longer the table's.

    results = Results(pd.DataFrame() if windows is None else windows[["record", "subject", "start_s"]].copy())
    mean = known_mean(provenance, data)
    if mean is None:
        mean = references.mean(axis=0).tolist()
        results.notes.append("The training mean is unknown. The mean of the test references stands in for it.")
    elif provenance.mean is None:
        results.notes.append("The weights bring no training mean. That of this data's training split stands in for it.")
    rivals = {"mean": np.tile(mean, (len(references), 1))}
    if data is None or windows is None:
        results.facts["Split"] = "Made by the data module. Whether it keeps subjects apart is unknown."
        results.notes.append("The data gives no subject IDs, so there are no intervals and no figures by subject.")
    else:
        rivals |= _informed_baselines(windows, provenance, data, mean)
        _describe(results, provenance, data)

    for index, target in enumerate(TARGETS):
        results.table[target] = estimates[:, index]
    for index, target in enumerate(TARGETS):
        results.table[f"{target}_reference"] = references[:, index]
    for name, values in rivals.items():
        for index, target in enumerate(TARGETS):
            results.table[baseline_column(target, name)] = values[:, index]
    return results


def pool(folds: Sequence[Results]) -> Results:
    """Join the folds of a cross-validation. Each row keeps the baselines of its own fold's training data."""
    tables = [fold.table.assign(fold=index) for index, fold in enumerate(folds)]
    table = pd.concat(tables, join="inner", ignore_index=True)
    if "subject" in table and table.groupby("subject", observed=True)["fold"].nunique().max() > 1:
        raise UserError("A subject was tested in two folds. Give every fold's data module the same seed and folds.")
    facts = {name: text for name, text in folds[0].facts.items() if all(f.facts.get(name) == text for f in folds)}
    facts["Method"] = f"Cross-validation in {len(folds)} folds, with a fresh model for each, and the estimates pooled."
    return Results(
        table,
        folds[0].unit,
        facts,
        warnings=list(dict.fromkeys(warning for fold in folds for warning in fold.warnings)),
        notes=list(dict.fromkeys(note for fold in folds for note in fold.notes)),
    )


def _same(expected: np.ndarray, found: np.ndarray) -> bool:
    # A "true" half precision rounds the batch's labels by up to 0.4%.
    return expected.shape == found.shape and np.allclose(expected, found, rtol=0.005)


def _informed_baselines(
    windows: pd.DataFrame, provenance: Provenance, data: WindowData, mean: list[float]
) -> dict[str, np.ndarray]:
    rivals = {}
    train = data.table("train")
    regression = provenance.demographics or baselines.fit_demographics(train)
    if (estimates := baselines.predict_demographics(regression, windows)) is not None:
        rivals["demographics"] = estimates
    if data.split == "time":
        earlier = pd.concat([train, data.table("val")])
        rivals["last_known"] = baselines.predict_last_known(earlier, windows, mean)
    return rivals


def _describe(results: Results, provenance: Provenance, data: WindowData) -> None:
    unit = results.unit = "subjects" if data.has_subjects else "records"
    if data.simulated:
        results.warnings.append(SIMULATED)
    else:
        results.facts["Data"] = "/".join(str(part) for part in (data.data_dir, data.data_type) if part)
        if provenance.simulated:
            results.warnings.append(SIMULATED_TRAINING)
    if data.split == "time":
        results.facts["Split"] = (
            f"By time: the earlier windows of the {unit} train, and the later ones test. The figures hold for people "
            "that the model is calibrated to, and not for new ones."
        )
    elif data.has_subjects:
        results.facts["Split"] = "By subject."
    else:
        results.facts["Split"] = "By record. The data names no subjects, so one person may be on both sides."
    results.notes += data.notes

    seen, namesakes = provenance.overlap(data)
    if seen:
        results.warnings.append(
            f"{len(seen)} of the {data.table('test')['subject'].nunique()} test {unit} were in the data that this "
            f"model was trained on ({_some(seen)}). Its error on new people will be larger than these figures."
        )
    if namesakes:
        results.notes.append(
            f"Some test IDs ({_some(namesakes)}) also occur in the model's training data, but with other signals and "
            "from another place. They are taken to be different people. If they are not, the figures are flattered."
        )
    if not provenance.cohorts:
        results.notes.append(f"The weights do not say who they were trained on. That may include these test {unit}.")


def _some(names: set[str], limit: int = 5) -> str:
    return ", ".join(sorted(names)[:limit]) + (", …" if len(names) > limit else "")
