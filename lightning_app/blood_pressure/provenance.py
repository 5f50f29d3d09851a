"""What a model's checkpoint remembers of its training data, so that a later test or prediction can be honest."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.baselines import TARGETS, calibration_means, fit_demographics
from lightning_app.blood_pressure.change_model import ChangeModel
from lightning_app.blood_pressure.copies import MOST_STORED, Fingerprints, Source, thinned
from lightning_app.blood_pressure.estimates import Estimator
from lightning_app.blood_pressure.held_out import NO_INTERVALS, HeldOut
from lightning_app.blood_pressure.polarity import Polarity
from lightning_app.blood_pressure.pulse_shape import Waves, features_of, fit_trees, spread_rows
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.blood_pressure.subgroups import summarise
from lightning_app.errors import UserError

VERSION = 3  # Version 1 ends with `cohorts`, and version 2 with `polarity`.
DIGESTS_PER_SUBJECT = 16  # enough to know a subject again, also in data that is too large for all its fingerprints

# Gives the network's (SBP, DBP) for some rows of "train" or "val".
Network = Callable[[str, np.ndarray], np.ndarray]


class WindowData(Protocol):
    """What a report needs from a data module. ``BloodPressureDataModule`` has it.

    One that also has ``waves(part, rows)`` gets the trees baseline and the model of change, in which the
    network takes part if there is ``inputs(part, rows)`` too.
    """

    data_dir: Any
    data_type: str | None
    split: str
    has_subjects: bool
    simulated: bool
    notes: list[str]
    preparation: Any

    def table(self, part: str) -> pd.DataFrame: ...


def describes_windows(data: object) -> bool:
    """Whether ``data`` is a ``WindowData``, and not some other data module or None."""
    return all(hasattr(type(data), name) or hasattr(data, name) for name in ("table", "preparation", "has_subjects"))


def waves_of(data: Any, part: str) -> Waves | None:
    return partial(data.waves, part) if hasattr(data, "waves") else None


@dataclass
class Provenance:
    """Plain data about the training data.

    Args:
        preparation: The fields of the ``Preparation`` that made the model's inputs.
        mean: The mean SBP and DBP of the training windows.
        demographics: A regression from the training subjects' demographics.
        simulated: Whether the training data was simulated.
        cohorts: For this data and for any that the model was pretrained on, a hash of its place as ``source``, as
            ``subjects`` each ID with digests of some of its windows, and since version 3 the ``fingerprints`` of
            the training and validation windows.
        trees: The trees baseline, fitted to the training windows.
        calibration: After a split by time, each training subject's mean SBP and DBP.
        summary: The training data's column of the report's table of the cohort.
        held_out: What the validation errors say of the estimates.
        validation: Digests of some windows of each validation subject.
        polarity: The option of that name with which the training data was read.
        change: The model of change.
    """

    preparation: dict[str, Any] | None = None
    mean: list[float] | None = None
    demographics: dict[str, Any] | None = None
    simulated: bool = False
    cohorts: list[dict[str, Any]] = field(default_factory=list)
    trees: list[str] | None = None
    calibration: dict[str, list[float]] | None = None
    summary: dict[str, str] | None = None
    held_out: HeldOut | None = None
    validation: list[int] = field(default_factory=list)
    polarity: Polarity = "auto"
    change: ChangeModel | None = None

    @classmethod
    def restore(cls, stored: dict[str, Any] | None) -> Self:
        """The inverse of ``stored``. A checkpoint from elsewhere has nothing stored."""
        fields = dict(stored or {})
        if fields.pop("version", VERSION) > VERSION:
            raise UserError("This blood-pressure checkpoint was written by a newer lightning-parallel. Upgrade it.")
        held_out, change = fields.pop("held_out", None), fields.pop("change", None)
        if held_out and held_out["unit"].startswith("later "):
            held_out = (
                None  # Version 2 took one person's neighbouring windows for independent, and its intervals failed.
            )
        return cls(**fields, held_out=held_out and HeldOut(**held_out), change=change and ChangeModel.restore(change))

    def stored(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @property
    def interval_remarks(self) -> list[str]:
        """Where the intervals of estimates without a calibration come from."""
        return [self.held_out.source, *self.held_out.doubts] if self.held_out else [NO_INTERVALS]

    def estimator(self, preparation: Preparation) -> Estimator:
        half_widths = self.held_out.half_widths if self.held_out else None
        return Estimator(preparation, half_widths, self.change, self.interval_remarks)

    def trained_on(self, data: WindowData) -> "Provenance":
        """This model's provenance once it has also been trained on ``data``."""
        train = data.table("train")
        sample = _sample(train)
        subjects = {str(name): digests.tolist() for name, digests in sample.groupby("subject")["digest"]}
        cohort = {"source": _source(data), "subjects": subjects, "fingerprints": _fingerprints(data)}
        return Provenance(
            preparation=asdict(data.preparation),
            mean=training_mean(train),
            demographics=fit_demographics(train),
            simulated=bool(data.simulated),
            cohorts=self.cohorts if cohort in self.cohorts else [*self.cohorts, cohort],
            trees=training_trees(data),
            calibration=calibration_means(train) if data.split == "time" and data.has_subjects else None,
            summary=summarise(train, unidentified(data)),
            validation=_sample(data.table("val"))["digest"].tolist(),
            polarity=getattr(data, "polarity", "auto"),
        )

    def repeated_in(self, source: Source, preparation: Preparation) -> np.ndarray:
        """Whether each of these windows shares a moment with one that trained or validated the model."""
        digests = [digest for cohort in self.cohorts for own in cohort["subjects"].values() for digest in own]
        repeated = np.isin(source[0]["digest"], np.array(digests + self.validation, np.int64))
        for cohort in self.cohorts:
            if stored := cohort.get("fingerprints"):
                repeated |= Fingerprints.restore(stored).repeated_in(source, preparation)
        return repeated

    def validated_on(self, data: WindowData) -> set[str]:
        """The test subjects with windows that validated the model."""
        test = data.table("test")
        return set(test["subject"][test["digest"].isin(self.validation)].astype(str))

    def overlap(self, data: WindowData) -> tuple[set[str], set[str]]:
        """The test subjects that the model was trained on, and those that merely share an ID with one.

        An ID alone proves nothing, since unrelated data sets both have a subject "1". It counts where the data is
        from the same place, or where some subject has the same ID and the same signal in both.
        """
        tables = [data.table(part)[["subject", "digest"]].astype({"subject": str}) for part in ("test", "val", "train")]
        tested = set(tables[0]["subject"])
        # Under a split by time the subjects are meant to be known, and only the test windows must be new.
        windows = tables[0] if data.split == "time" else pd.concat(tables)
        seen: set[str] = set()
        namesakes: set[str] = set()
        for cohort in self.cohorts:
            owners = {digest: name for name, digests in cohort["subjects"].items() for digest in digests}
            known = windows[windows["digest"].isin(owners)]
            seen |= tested & set(known["subject"])
            if data.split != "time":
                same_place = cohort["source"] is not None and cohort["source"] == _source(data)
                same_ids = same_place or (known["digest"].map(owners) == known["subject"]).any()
                (seen if same_ids else namesakes).update(tested & set(cohort["subjects"]))
        return seen, namesakes - seen


def _sample(windows: pd.DataFrame) -> pd.DataFrame:
    """Each subject's smallest digests, so that the choice does not depend on the windows' order."""
    return windows.sort_values("digest").groupby("subject").head(DIGESTS_PER_SUBJECT)


def _fingerprints(data: WindowData) -> dict[str, Any] | None:
    """Of evenly spread windows where there are many, so that a checkpoint stays small."""
    sources = [(data.table(part), waves) for part in ("train", "val") if (waves := waves_of(data, part))]
    step = sum(len(table) for table, _ in sources) // MOST_STORED + 1
    sources = [(thinned(table, step), waves) for table, waves in sources]
    return Fingerprints.of(sources, data.preparation, MOST_STORED).stored() if sources else None


def training_mean(train: pd.DataFrame) -> list[float]:
    return [float(train[target].astype(float).mean()) for target in TARGETS]


def training_trees(data: WindowData) -> list[str] | None:
    waves, pressures = waves_of(data, "train"), data.table("train")[list(TARGETS)].to_numpy(dtype=float)
    if not (waves and len(pressures)):
        return None
    rows = spread_rows(len(pressures))
    return fit_trees(features_of(waves, rows, data.preparation.rate), pressures[rows])


def unidentified(data: WindowData) -> frozenset[str]:
    """The values of the tables' ``subject`` column that only name a record, because nobody knows whose it is."""
    if hasattr(data, "unidentified"):
        return data.unidentified
    parts = () if data.has_subjects else ("train", "val", "test")
    return frozenset(name for part in parts for name in data.table(part)["subject"].unique())


def _source(data: WindowData) -> str | None:
    """Knows a data set again after another preparation has changed every digest."""
    if data.simulated or not data.data_dir:
        return None
    place = Path(data.data_dir, data.data_type or "").expanduser().resolve()
    return hashlib.sha256(bytes(place)).hexdigest()[:16]
