"""Testing under a split by time: each person's calibration, as a baseline and as the origin of the estimates."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lightning_app.blood_pressure import baselines
from lightning_app.blood_pressure.backtest import sample
from lightning_app.blood_pressure.baselines import TARGETS, baseline_column
from lightning_app.blood_pressure.change_model import ChangeModel, Person, Rule
from lightning_app.blood_pressure.held_out import with_intervals
from lightning_app.blood_pressure.provenance import Network, Provenance, WindowData, unidentified, waves_of
from lightning_app.blood_pressure.pulse_shape import Waves, features_of
from lightning_app.blood_pressure.timeline import since_calibration, tested_before_training


@dataclass
class Calibrated:
    """A table of estimates after calibration, and what to add to the ``Results`` of the same names."""

    table: pd.DataFrame
    earlier: pd.DataFrame | None = None
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    why_no_interval: list[str] = field(default_factory=list)


def calibrate(
    table: pd.DataFrame,
    windows: pd.DataFrame,
    provenance: Provenance,
    data: WindowData,
    mean: list[float],
    network: Network | None,
) -> Calibrated:
    """Add the baselines that know each person's earlier pressures, and estimate the change from those.

    Args:
        table: The network's estimates.
        windows: The data module's rows for them.
        provenance: What the model remembers of its training data.
        data: The data module.
        mean: The training mean, which stands in where a person has no calibration.
        network: The model's outputs for training windows.
    """
    found, change = Calibrated(table.copy()), provenance.change
    train, same_ids, nameless = data.table("train"), getattr(data, "same_subject_ids", True), unidentified(data)
    subjects, people = windows["subject"].astype(str), dict[str, Person]()
    means: dict[str, list[float]] = {}
    if len(train) and (same_ids or not getattr(data, "test_dir", None)):
        means = baselines.calibration_means(train)
        if len(means) == 1:  # A later file of one person need not say whose it is.
            subjects = subjects.mask(subjects.isin(nameless), next(iter(means)))
        _add_earlier(found, train, windows.assign(subject=subjects), data, mean)
    elif same_ids and not len(train):
        names = subjects.unique() if change else ()
        people = {name: own for name in names if change and (own := change.named(None if name in nameless else name))}
        means = (provenance.calibration or {}) | {name: person.origin[:2] for name, person in people.items()}
        ends = subjects.map({name: person.end for name, person in people.items()}).astype(float)
        if "time_s" in windows:
            found.table["since_calibration_s"] = (windows["time_s"] - ends).where(
                lambda s: (s >= 0) & (windows["clock"] == "dates")
            )
    calibrated = subjects.isin(means)
    if calibrated.any():
        columns = [baseline_column(target, "calibration") for target in TARGETS]
        found.table[columns] = np.array([means.get(subject, mean) for subject in subjects])
        if not len(train):
            found.notes.append(
                "The calibration means are the checkpoint's. If equal IDs mean other people here, set "
                "--data.same_subject_ids false."
            )
    if not calibrated.all():
        found.notes.append(
            f"The model was not calibrated to {subjects[~calibrated].nunique()} of the test "
            f"{'subjects' if data.has_subjects else 'records'}. The training mean stands in for their own, and they "
            "are left out of the figures on change."
        )
        found.table["calibrated"] = calibrated
    if change and calibrated.any() and "since_calibration_s" in found.table and (waves := waves_of(data, "test")):
        origins = {name: (person, change.own) for name, person in people.items()}
        if len(train):
            origins = _origins(change, train, means, data, network)
        _follow(found, change, origins, subjects, waves, data)
    return found


def _add_earlier(
    found: Calibrated, train: pd.DataFrame, windows: pd.DataFrame, data: WindowData, mean: list[float]
) -> None:
    found.earlier = pd.concat([train.assign(part="train"), data.table("val").assign(part="val")])
    in_order = found.earlier.sort_values("time_s", kind="stable") if "time_s" in train else found.earlier
    columns = [baseline_column(target, "last_known") for target in TARGETS]
    found.table[columns] = baselines.predict_last_known(in_order, windows, mean)
    if "time_s" in train:
        found.table["since_calibration_s"] = since_calibration(train, windows, data.preparation.window_seconds)
        if early := tested_before_training(train, windows):
            found.warnings.append(
                f"{early:,} test windows were recorded before their person's last training window. The figures do "
                "not show whether the model follows a pressure after calibration."
            )


def _origins(
    change: ChangeModel, train: pd.DataFrame, means: dict[str, list[float]], data: WindowData, network: Network | None
) -> dict[str, tuple[Person, Rule]]:
    """Each subject's rule, and a calibration on this data's training windows, which may be more than the fit had."""
    origins: dict[str, tuple[Person, Rule]] = {}
    if not (waves := waves_of(data, "train")):
        return origins
    sampled = sample(train)
    for name, own in train.groupby(train["subject"].astype(str)):
        rows = np.intersect1d(own.index, sampled)
        features = features_of(waves, rows, data.preparation.rate)
        rule = change.own if change.trained_on(own["digest"]) else change.rule_for(features) or Rule()
        outputs = network("train", rows) if network else np.zeros((len(rows), 2))
        age = own["time_s"].max() + data.preparation.window_seconds - own["time_s"].mean()
        origins[name] = Person([*means[name], *change.scores(features, outputs).mean(axis=0)], age), rule
    return origins


def _follow(
    found: Calibrated,
    change: ChangeModel,
    origins: dict[str, tuple[Person, Rule]],
    subjects: pd.Series,
    waves: Waves,
    data: WindowData,
) -> None:
    """Put the estimates of the model of change in place of the network's, which stay as ``sbp_network``."""
    table = found.table
    outputs = table[list(TARGETS)].to_numpy()
    features = features_of(waves, np.arange(len(table)), data.preparation.rate)
    values, since = np.hstack([outputs, np.full_like(outputs, np.nan)]), table["since_calibration_s"].to_numpy()
    rules = []
    for name, at in subjects.groupby(subjects).indices.items():
        if name in origins:
            person, rule = origins[name]
            origin, lags = np.array([person.origin]), person.age_s + since[at, None]
            values[at], reasons = change.follow(rule, table.iloc[at], features[at], outputs[at], origin, lags)
            found.why_no_interval += reasons
            rules += [] if rule in rules else [rule]
        else:
            found.why_no_interval.append("the model was not calibrated to the person")
    table = table.assign(sbp=values[:, 0], dbp=values[:, 1], sbp_network=outputs[:, 0], dbp_network=outputs[:, 1])
    # A calibration already holds all that demographics say.
    found.table = with_intervals(table.drop(columns=table.filter(like="_with_demographics").columns), values[:, 2:])
    found.facts["Estimates"] = " ".join(_describe(rule, rule is change.own) for rule in rules)
    found.facts["Intervals"] = "From the errors between pairs of held-out windows, by the time between the two."


def _describe(rule: Rule, trained: bool) -> str:
    who = "people whom the model was trained on" if trained else "new people"
    if not np.any(rule.factors):
        return f"For {who}, the calibration mean, since no held-out data shows that the model follows such a pulse."
    return (
        f"For {who}, the calibration mean plus a change, which comes to {rule.network_share:.0%} from the network and "
        "otherwise from the pulse's shape. Held-out data chose its factor: up to {:.2f} for SBP and {:.2f} for DBP."
    ).format(*np.max(rule.factors, axis=0))
