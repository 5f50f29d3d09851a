"""From a network's outputs for new recordings to a table of estimates."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.change_model import ChangeModel, Person, Rule
from lightning_app.blood_pressure.cuff import Cuff, Readings, parse_readings
from lightning_app.blood_pressure.held_out import with_intervals
from lightning_app.blood_pressure.pulse_shape import Waves, features_of
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.console import listing, say
from lightning_app.errors import UserError
from lightning_app.files import write_atomically

METADATA_VERSION = 2  # of an exported network. Version 1 has no change_model.
NAMELESS = "the recording"
# What became of some people's estimates. {} stands for their names.
FROM_TRAINING = "The estimates of {} are changes from the calibration in training, and hold only for that person."
FROM_CUFF = "The estimates of {} are changes from the cuff readings."
KEPT = "The estimates of {} keep the cuff's value: "
NO_MODEL = KEPT + (
    "the checkpoint has no model of change. A fit stores one under --data.split time, or if the pressure of at least 5 "
    "validation subjects changes."
)
UNFAMILIAR = KEPT + "the pulse is unlike that of the few people whom the model was trained on."
NOT_FOLLOWED = KEPT + "on held-out data the model did not follow changes."
NO_READING = "Warning: there is no cuff reading for {}."
UNSUPPORTED = "Estimates of {} have no interval where "


@dataclass(frozen=True)
class Estimator:
    """All that is needed beside the network.

    Attributes:
        preparation: How the windows were made.
        half_widths: Of the intervals of estimates without a calibration, if they are known.
        change: The model of change, if there is one.
        remarks: What to say if some estimates have no calibration.
    """

    preparation: Preparation
    half_widths: list[float] | None
    change: ChangeModel | None
    remarks: list[str] = field(default_factory=list)

    def finish(
        self, table: pd.DataFrame, waves: Waves, cuff: Cuff | None, known: Mapping[str, tuple[Person, float]]
    ) -> tuple[pd.DataFrame, list[str]]:
        """Calibrate the estimates and add their intervals, as far as each is possible, and say what was done.

        Args:
            table: As ``with_estimates`` gives it, with ``record`` and ``start_s``.
            waves: The waveforms of its estimated windows, which the column ``row`` counts.
            cuff: Readings for some of the records.
            known: For the records of people whom the model was trained on, the person, and the seconds from the end of
                the calibration to the record's start or NaN.
        """
        windows = table.dropna(subset="row").astype({"row": int})
        found = np.hstack([windows[list(TARGETS)], np.tile(self.half_widths or [np.nan] * 2, (len(windows), 1))])
        outputs, said = found[:, :2].copy(), dict[str, list[str]]()
        calibrated = np.zeros(len(windows), bool)
        people = windows["record"].map(cuff.people) if cuff else windows["record"]
        rows = windows.groupby(people.to_numpy()).indices
        for name in dict.fromkeys(cuff.people.values()) if cuff else rows:
            own = windows.iloc[at := rows.get(name, [])]
            readings = cuff.of(name, own) if cuff else None
            remarks = [NO_READING] if cuff and readings is None else []
            if readings is not None or (len(own) and own["record"].isin(known).all()):
                found[at], reasons, remark = self._follow(own, outputs[at], waves, readings, known)
                calibrated[at] = True
                remarks += [remark, *(f"{UNSUPPORTED}{reason}." for reason in reasons)]
            for remark in remarks:
                said.setdefault(remark, []).append(name)
        table = table.drop(columns="row")
        values = pd.DataFrame(found, windows.index).reindex(table.index).to_numpy()
        table[list(TARGETS)] = values[:, :2]
        if cuff or known:
            shifts = pd.DataFrame(found[:, :2] - outputs, windows.index)[calibrated]
            table = table.assign(sbp_shift=shifts[0], dbp_shift=shifts[1])
        if cuff or known or self.half_widths:
            table = with_intervals(table, values[:, 2:])
        lines = [remark.format(listing(names)) for remark, names in said.items()]
        return table, [*lines, *(cuff.notes if cuff else ()), *(() if calibrated.all() else self.remarks)]

    def _follow(
        self,
        windows: pd.DataFrame,
        outputs: np.ndarray,
        waves: Waves,
        readings: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
        known: Mapping[str, tuple[Person, float]],
    ) -> tuple[np.ndarray, list[str], str]:
        """One person's estimates and half-widths, why any of the latter are missing, and the remark on them."""
        change = self.change
        features = features_of(waves, windows["row"].to_numpy(), self.preparation.rate)
        if readings is None:
            assert change
            person = known[windows["record"].iloc[0]][0]
            since = windows["start_s"] + [known[record][1] for record in windows["record"]]
            lags = person.age_s + since.clip(lower=0).to_numpy()[:, None]
            origin = np.array([person.origin])
            return *change.follow(change.own, windows, features, outputs, origin, lags), FROM_TRAINING
        pressures, near, lags = readings
        if not change or not (rule := change.rule_for(features[near.any(axis=1)])):
            kept = Rule().follow(np.zeros((len(windows), 4)), np.pad(pressures, ((0, 0), (0, 4))), lags)
            return kept, ["they keep the cuff's value"], UNFAMILIAR if change else NO_MODEL
        origins = np.hstack([pressures, near.T @ change.scores(features, outputs) / near.sum(axis=0)[:, None]])
        found, reasons = change.follow(rule, windows, features, outputs, origins, lags)
        return found, reasons, FROM_CUFF if np.any(rule.factors) else NOT_FOLLOWED

    def of_signal(
        self,
        outputs: np.ndarray,
        inputs: np.ndarray,
        windows: pd.DataFrame,
        calibration: Readings | None,
        since_calibration_s: float | None,
        tell: Callable[[str], None] = say,
    ) -> pd.DataFrame:
        """The estimates for one recording, with ``inputs`` and ``windows`` as ``prepare_signal`` gives them."""
        cuff = None
        if calibration is not None:
            cuff = Cuff({NAMELESS: parse_readings(calibration)}, {NAMELESS: NAMELESS}, self.preparation)
        person = self.change and self.change.named(None)
        known = {NAMELESS: (person, np.nan if since_calibration_s is None else since_calibration_s)} if person else {}
        table = with_estimates(windows[["start_s", "rejected"]], outputs).join(windows[["heart_rate", "quality"]])
        table, remarks = self.finish(table.assign(record=NAMELESS), lambda rows: inputs[rows, 0], cuff, known)
        for remark in remarks:
            tell(remark)
        return table.drop(columns="record")


def estimate_pressures(
    metadata: Mapping[str, str],
    outputs: tuple[ArrayLike, ArrayLike],
    inputs: np.ndarray,
    windows: pd.DataFrame,
    calibration: Readings | None = None,
    since_calibration_s: float | None = None,
) -> pd.DataFrame:
    """What ``predict_signal`` gives, from an exported network and without torch.

    Args:
        metadata: That of the ONNX or safetensors file.
        outputs: The network's SBP and DBP for ``inputs``.
        inputs: The usable windows, as ``prepare_signal`` gives them.
        windows: Its table of all windows.
        calibration: As for ``predict_signal``.
        since_calibration_s: As for ``predict_signal``.
    """
    if int(metadata["blood_pressure_version"]) > METADATA_VERSION:
        raise UserError("This network was exported by a newer lightning-parallel. Upgrade it.")
    widths, change = (json.loads(metadata.get(key, "null")) for key in ("interval_half_widths", "change_model"))
    preparation = Preparation(**json.loads(metadata["preparation"]))
    estimator = Estimator(preparation, widths and [widths[t] for t in TARGETS], change and ChangeModel.restore(change))
    return estimator.of_signal(np.column_stack(outputs), inputs, windows, calibration, since_calibration_s)


def known_people(
    change: ChangeModel, windows: pd.DataFrame, records: pd.DataFrame, window_seconds: float, same_ids: bool = True
) -> dict[str, tuple[Person, float]]:
    """The ``known`` of ``Estimator.finish``. ``records`` has each ``record``'s ``subject`` and ``started``, or None."""
    known, rows = {}, windows.groupby("record").indices
    for record, subject, started in records[["record", "subject", "started"]].itertuples(index=False):
        own = windows.iloc[rows[record]]
        if person := change.trained_on(own["digest"]):
            known[record] = person, -window_seconds - own["start_s"][own["digest"] == person.last].iloc[0]
        elif same_ids and (person := change.named(subject)):
            since = started - person.end if person.end and started else np.nan
            known[record] = person, since if since > -window_seconds else np.nan
    return known


def with_estimates(windows: pd.DataFrame, estimates: np.ndarray) -> pd.DataFrame:
    """Put (SBP, DBP) ``estimates`` into the rows of ``windows`` that were not ``rejected``, before that column.

    ``row`` says which of them each window got.
    """
    table = windows.reset_index(drop=True)
    reasons = table.pop("rejected").to_numpy(dtype=object, copy=True)
    usable = np.flatnonzero(reasons == "")
    reasons[usable[len(estimates) :]] = "beyond limit_predict_batches"
    pressures = np.full((len(table), 2), np.nan)
    pressures[usable[: len(estimates)]] = estimates
    rows = np.cumsum(reasons == "") - 1
    reasons[(reasons == "") & ~np.isfinite(pressures).all(axis=1)] = "the model's output is not finite"
    return table.assign(
        sbp=pressures[:, 0], dbp=pressures[:, 1], rejected=reasons, row=np.where(reasons == "", rows, np.nan)
    )


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file in which a record's name stays text, even if a spreadsheet would take it for a formula."""
    text = {
        column: table[column].astype(str).str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
        for column in table
        if not pd.api.types.is_numeric_dtype(table[column])
    }
    with write_atomically(path, is_result=True) as file:
        file.write(table.assign(**text).to_csv(index=False, float_format="%.4f", lineterminator="\n").encode())
