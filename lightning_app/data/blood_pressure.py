"""Pulse waveforms (PPG) with reference pressures, from a researcher's files or simulated."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch.utils.data import DataLoader

from lightning_app.blood_pressure import cohort, ingest
from lightning_app.blood_pressure.cache import PreparedWindows
from lightning_app.blood_pressure.cohort import Part, SplitPlan
from lightning_app.blood_pressure.cuff import Cuff, assign_readings, identify
from lightning_app.blood_pressure.other_cohort import load_other_cohort, load_test_dir
from lightning_app.blood_pressure.polarity import TRAINED_UNTURNED, Polarity, says_turned
from lightning_app.blood_pressure.provenance import Provenance
from lightning_app.blood_pressure.readers.base import Format, ReadOptions
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.console import SayOnce, say
from lightning_app.data.base import OptionalValidation
from lightning_app.data.tensors import keep_batch
from lightning_app.data.window_dataset import WindowDataset
from lightning_app.errors import UserError
from lightning_app.files import cache_folder
from lightning_app.locations import local_path

STATE_VERSION = 3  # Version 1 has no by_position entry, and always split by position.
FIRST_OPTIONS = {"polarity": "upright", "check_pulse": False, "screening": 1}  # for a state that lacks them
VAL_SPLIT = 0.2


class BloodPressureDataModule(OptionalValidation):
    """Windows of pulse waveform as ``(inputs, sbp, dbp)``: (batch, channel, time), and two pressures in mmHg.

    Args:
        data_dir: A folder of recordings, or one file.
        data_type: A subfolder of data_dir to read instead. It also names the run.
        val_split: The fraction of the subjects used for validation; with folds, of those outside the test fold.
            None means 0.2, and with folds 0.
        test_split: The fraction of the subjects used for testing, unless test_dir or folds is given. With 1, a
            checkpoint is tested on all of data_dir.
        test_dir: Separate test data. Subjects and signals that it shares with data_dir are not trained on, or if it is
            given only after the fit, not tested.
        batch_size: Windows in a global batch.
        format: The files' format, where it is not recognised or a folder holds several.
        rate: The sampling rate in Hz, for files that do not state it.
        ppg_channel: The PPG's name, if it is not a usual one; without a header, its column or row, counted from 1.
        abp_channel: The same for the arterial pressure waveform. "none" takes the labels from cuff readings.
        labels: The table of cuff readings, if it is not among the recordings.
        window_seconds: A window's length. By default 7, or that of PPG-BP's recordings or a window table's rows.
        step_seconds: From one window's start to the next. By default windows do not overlap.
        band: The band-pass's edges in Hz.
        derivatives: How many of the waveform's derivatives (0 to 2) follow it as further channels.
        crop_seconds: Train on random crops of this length. Evaluation sees whole windows.
        cuff_seconds: How far in time a cuff reading may be from the windows that it labels.
        prepare_tables: Resample, filter and normalise ready-made windows too, like raw recordings.
        split: "subject" keeps people apart. "time" calibrates: each person's earlier windows train, later ones test.
        folds: Divide the subjects into this many folds, and test on one.
        fold: The fold to test on, counted from 0.
        same_subject_ids: An ID in test_dir means the same person as in data_dir.
        shuffle_labels: Shuffle the pressures among the windows, as a control that must learn nothing.
        seed: The seed of the random split. By default the checkpoint's, or else the global seed.
        simulated: Without a data_dir, simulate this many subjects.
        predict_rate: The sampling rate of a recording to predict from. That of the training files is never used.
        predict_channel: As ppg_channel, for a recording to predict from.
        cache_dir: Where prepared windows are kept. By default ~/.cache/lightning_app/blood_pressure.
        num_workers: Loader processes. They help only when the cache is on a slow disk.
        polarity: Which way up the files' pulse is. "auto" turns a recording over where it is clearly upside down.
        check_pulse: Reject windows that hold no plausible pulse.
        time_column: The recordings' time column, if its name is not a usual one. "none" ignores their times.
        sbp_column: The name of the column or array of systolic pressures, if it is not a usual one.
        dbp_column: The same for the diastolic pressures.
        subject_column: The same for the subjects' IDs.
        record_column: The same for the records' names.
        label_time_column: The same for the times of cuff readings in a label table. "none" ignores them.
        test_rate: The sampling rate of the files in test_dir.
        test_channel: As ppg_channel, for test_dir.
        test_abp_channel: As abp_channel, for test_dir.
        calibration: Cuff readings from which predict estimates the change: "120/80", with its time in seconds
            "120/80@30", several with commas between them, or a table of them.
        motion_channel: An accelerometer's axes, as names or numbers with commas between them, if their names are not
            usual ones. "none" ignores them.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        data_type: str | None = None,
        val_split: float | None = VAL_SPLIT,
        test_split: float = 0.2,
        test_dir: str | Path | None = None,
        batch_size: int = 1024,
        format: Format | None = None,
        rate: float | None = None,
        ppg_channel: str | int | None = None,
        abp_channel: str | int | None = None,
        labels: str | Path | None = None,
        window_seconds: float | None = None,
        step_seconds: float | None = None,
        band: tuple[float, float] = (0.5, 8.0),
        derivatives: int = 0,
        crop_seconds: float | None = None,
        cuff_seconds: float = 60.0,
        prepare_tables: bool = False,
        split: Literal["subject", "time"] = "subject",
        folds: int | None = None,
        fold: int = 0,
        same_subject_ids: bool = True,
        shuffle_labels: bool = False,
        seed: int | None = None,
        simulated: int | None = None,
        predict_rate: float | None = None,
        predict_channel: str | int | None = None,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
        polarity: Polarity = "auto",
        check_pulse: bool = True,
        time_column: str | int | None = None,
        sbp_column: str | None = None,
        dbp_column: str | None = None,
        subject_column: str | None = None,
        record_column: str | None = None,
        label_time_column: str | None = None,
        test_rate: float | None = None,
        test_channel: str | int | None = None,
        test_abp_channel: str | int | None = None,
        calibration: str | Path | None = None,
        motion_channel: str | int | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}; it must be at least 1.")
        if folds and test_dir:
            raise UserError("folds and test_dir both choose the test data. Give only one of them.")
        self.data_dir, self.test_dir = _path(data_dir), _path(test_dir)
        self.cache_dir = _path(cache_dir) or cache_folder("blood_pressure")
        self.data_type = self.run_name = data_type
        self.batch_size, self.num_workers, self.crop_seconds = batch_size, num_workers, crop_seconds
        self.split, self.folds, self.fold, self.same_subject_ids = split, folds, fold, same_subject_ids
        self.simulated = bool(simulated) and data_dir is None
        self._simulated_subjects = simulated or 0
        val_split = (0 if folds else VAL_SPLIT) if val_split is None else val_split
        # Beside test_dir, test_split only says how a checkpoint that did not have that folder divided data_dir.
        tested = 0 if test_dir and val_split + test_split >= 1 else test_split
        self._plan = SplitPlan(split, val_split, tested, folds, fold, shuffle_labels, same_subject_ids)
        self._test_split, self._calibration = test_split, _text(calibration)
        own = {"rate": test_rate, "ppg_channel": _text(test_channel), "abp_channel": _text(test_abp_channel)}
        self._test_options: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
        if self._test_options and not test_dir and test_split != 1:
            raise UserError("test_rate, test_channel and test_abp_channel describe test_dir, which is not given.")
        self._options = ReadOptions(
            format, rate, _text(ppg_channel), _text(abp_channel), _text(labels), subfolder=bool(data_type)
        )
        self._options = replace(
            self._options,
            polarity=polarity,
            check_pulse=check_pulse,
            time_column=_text(time_column),
            sbp_column=sbp_column,
            dbp_column=dbp_column,
            subject_column=subject_column,
            record_column=record_column,
            label_time_column=label_time_column,
            motion_channel=_text(motion_channel),
        )
        self._predict_rate, self._predict_channel = predict_rate, _text(predict_channel)
        asked = Preparation(
            window_seconds=Preparation.window_seconds if window_seconds is None else window_seconds,
            step_seconds=step_seconds,
            low_hz=band[0],
            high_hz=band[1],
            derivatives=derivatives,
            tables_unchanged=not prepare_tables,
            cuff_seconds=cuff_seconds,
        )
        self._request = ingest.Request(asked, adapt=True, choose_window=window_seconds is None)
        self._seed = seed
        self._trained: dict[str, Any] = {}
        self._model: Provenance | None = None
        self._say_once = SayOnce()

    # Everything is loaded on first use, because Lightning hands over a checkpoint's state only after `setup`.

    def prepare_data(self) -> None:
        """Fill the cache for training, once on each node."""
        if self.trainer is None:
            # The stage is unknown, and a recording to predict from need not be fit to train on.
            with suppress(UserError):
                self._windows  # noqa: B018
        elif self.trainer.state.fn == "fit" and not self._tests_all:
            self._windows  # noqa: B018

    def setup(self, stage: str | None = None) -> None:
        if stage == "fit" and self._tests_all:
            raise UserError(
                "test_split is 1, which leaves nothing to train on. Lower it, or use it with test and a checkpoint."
            )
        if self._calibration and stage not in ("predict", None):
            raise UserError(
                "--data.calibration is for predict. To train or test with calibration, use --data.split time."
            )
        self._divide_for(None)
        if stage == "fit" or (self.trainer is None and stage != "predict"):
            self._division  # noqa: B018
        if stage == "fit" and not self._plan.val_split:
            self.skip_validation()

    def train_dataloader(self) -> DataLoader:
        crop = None if self.crop_seconds is None else round(self.crop_seconds * self.preparation.rate)
        if crop is not None and not 0 < crop <= self.preparation.samples:
            seconds = self.preparation.window_seconds
            raise UserError(f"crop_seconds is {self.crop_seconds}; it must be above 0 and at most a window, {seconds}.")
        return self._loader(WindowDataset(self._part("train"), crop=crop), shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader("val", "Set --data.val_split above 0.")

    def test_dataloader(self) -> DataLoader:
        model = getattr(self.trainer and self.trainer.lightning_module, "provenance", None)
        self._divide_for(model if isinstance(model, Provenance) and model.cohorts else None)
        return self._evaluation_loader("test", "Set --data.test_split above 0, or give --data.test_dir.")

    def predict_dataloader(self) -> DataLoader:
        self.cuff  # noqa: B018 (A faulty table of readings is refused before the network runs.)
        return self._loader(WindowDataset(Part(self._unlabelled, self._unlabelled.table()), labelled=False))

    def table(self, part: str) -> pd.DataFrame:
        """A row for each window of "train", "val", "test" or "predict", in the unshuffled loader's order.

        The columns are record, subject, start_s, sbp, dbp, digest (a hash of the raw signal), and the demographics
        that are known. "predict" also has the rejected windows, with the reason in ``rejected``. A split by time adds
        ``time_s`` and ``clock``, which order a person's windows, and ``reading``, which tells cuff readings apart.
        """
        table = self._unlabelled.table(with_rejected=True) if part == "predict" else self._part(part).table
        return table.astype(dict.fromkeys(table.select_dtypes("category"), object)).reset_index(drop=True)

    def inputs(self, part: str, rows: np.ndarray) -> np.ndarray:
        """The inputs, as (rows, channel, time), of some of the usable rows of ``table(part)``."""
        if part == "predict":
            return self._unlabelled.take(rows)
        chosen = self._part(part)
        return chosen.windows.take(chosen.table.index.to_numpy()[rows])

    def waves(self, part: str, rows: np.ndarray) -> np.ndarray:
        """Their first channel, the prepared waveform."""
        return self.inputs(part, rows)[:, 0]

    @cached_property
    def recordings(self) -> pd.DataFrame:
        """The records to predict from: ``record``, and if known ``subject`` and ``started`` in seconds since 1970."""
        folder = self.data_dir and (self.data_dir if self.data_dir.is_dir() else self.data_dir.parent)
        return identify(self._unlabelled.records, folder, self._options)

    @cached_property
    def cuff(self) -> Cuff | None:
        """The readings of ``calibration``, assigned to the records to predict from."""
        if self._calibration is None:
            return None
        subjects = dict(zip(self.recordings["record"], self.recordings["subject"], strict=True))
        return assign_readings(self._calibration, subjects, self._options, self._unlabelled.preparation)

    @property
    def unidentified(self) -> frozenset[str]:
        """The records that have no subject ID, and stand for their own subject in the tables."""
        return frozenset(
            name for each in self._windows for name in each.records["record"][each.records["subject"].isna()]
        )

    @property
    def polarity(self) -> Polarity:
        """Which way up the files' pulse is taken to be."""
        return self._labelled_options.polarity

    @property
    def preparation(self) -> Preparation:
        """What is done to the signals, with all that the data or a checkpoint decided."""
        if self._trained:
            return self._request.after_training(Preparation(**self._trained["preparation"]))
        only_predicts = "_unlabelled" in vars(self) and "_windows" not in vars(self)
        return (self._unlabelled if only_predicts else self._windows[0]).preparation

    @property
    def has_subjects(self) -> bool:
        return all(cohort.has_subjects(windows) for windows in self._windows)

    @property
    def notes(self) -> list[str]:
        """Sentences that belong beside any result from these data."""
        return list(self._division[1])

    @cached_property
    def seed(self) -> int:
        if self._seed is not None:
            return self._seed
        return int(self._trained.get("seed", os.environ.get("PL_GLOBAL_SEED", 0)))

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "request": asdict(self._request),
            "preparation": asdict(self.preparation),
            "data_dir": self._place,
            "options": asdict(self._labelled_options),
            "by_position": self._by_position,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the checkpoint's preparation and, unless ``seed`` is given, its split."""
        if state_dict["version"] > STATE_VERSION:
            raise UserError("The checkpoint's data settings come from a newer version of this package. Upgrade it.")
        before = self._deciding if "_division" in vars(self) else None
        self._trained = state_dict
        self._forget("seed", "_unlabelled", "recordings", "cuff")
        if before != self._deciding:
            self._forget("_windows", "_division")

    @property
    def _deciding(self) -> tuple[Any, ...]:
        """What a checkpoint may change about the windows and their split."""
        return self.seed, self.preparation, self._labelled_options, self._by_position, self._is_other_cohort

    @property
    def _by_position(self) -> bool:
        return (
            bool(self._trained) and self._trained["data_dir"] == self._place and self._trained.get("by_position", True)
        )

    @property
    def _is_other_cohort(self) -> bool:
        """Whether a checkpoint is tested on all of a folder that it was not trained on."""
        return self._test_split == 1 and bool(self._trained) and self._trained["data_dir"] != self._place

    @property
    def _tests_all(self) -> bool:
        """Whether all of data_dir is test data. A test_dir that is stored in the checkpoint is then ignored."""
        return self._plan.test_split == 1 or self._is_other_cohort

    def _divide_for(self, model: Provenance | None) -> None:
        """Keep what ``model`` was trained on out of the test part."""
        if model is not self._model:
            self._model = model
            self._forget("_division")

    def _forget(self, *properties: str) -> None:
        for name in properties:
            vars(self).pop(name, None)

    @property
    def _place(self) -> str | None:
        return None if self.data_dir is None else str(self.data_dir.resolve())

    @property
    def _labelled_options(self) -> ReadOptions:
        """On a checkpoint's own training data, windows are chosen and turned as they were then, to keep its split."""
        if not self._trained or self._trained["data_dir"] != self._place:
            return self._options
        then = FIRST_OPTIONS | self._trained["options"]
        polarity = then["polarity"] if self._options.polarity == "auto" else self._options.polarity
        check_pulse = self._options.check_pulse and then["check_pulse"]
        return replace(self._options, polarity=polarity, check_pulse=check_pulse, screening=then["screening"])

    def _polarity_notes(self, windows: PreparedWindows) -> list[str]:
        unturned = self._trained and self._trained["options"].get("polarity", "upright") == "upright"
        return [TRAINED_UNTURNED] if unturned and any(map(says_turned, windows.notes)) else []

    def _loader(self, dataset: WindowDataset, shuffle: bool = False) -> DataLoader:
        collate: Any = keep_batch
        # By keyword: Lightning rebuilds a loader to predict, and fails on positional arguments.
        return DataLoader(
            dataset, batch_size=self.batch_size, shuffle=shuffle, num_workers=self.num_workers, collate_fn=collate
        )

    def _evaluation_loader(self, name: str, remedy: str) -> DataLoader:
        if not len(self._part(name).table):
            raise UserError(f"There is no {name} data. {remedy}")
        return self._loader(WindowDataset(self._part(name)))

    def _part(self, name: str) -> Part:
        return self._division[0][name]

    def _folder(self, folder: Path) -> Path:
        """The data_type subfolder where there is one."""
        return folder / self.data_type if self.data_type and (folder / self.data_type).exists() else folder

    @cached_property
    def _windows(self) -> list[PreparedWindows]:
        """The labelled windows of data_dir, and then of test_dir if there is one."""
        request, trained, options = self._request, self._trained, self._labelled_options
        # On the training files the same request settles as it did then, and its cache entry is already there.
        if trained and (trained["data_dir"], trained.get("request")) != (self._place, asdict(request)):
            request = ingest.Request(self.preparation)
        if self.simulated:
            main = ingest.load_simulated(self._simulated_subjects, request, self.cache_dir, options)
        elif self.data_dir is None:
            raise UserError("Give --data.data_dir, a folder of recordings; or --data.simulated 60 to try without one.")
        elif self._is_other_cohort:
            stored, folder = ReadOptions(**trained["options"]), self._folder(self.data_dir)
            own = {} if self.test_dir else self._test_options
            return [load_other_cohort(folder, options, stored, own, request, self.cache_dir)]
        else:
            main = ingest.load_files(self.data_dir / (self.data_type or ""), options, request, self.cache_dir)
        if self.test_dir is None:
            return [main]
        request, options = ingest.Request(main.preparation), replace(self._options, polarity=options.polarity)
        return [main, load_test_dir(self._folder(self.test_dir), options, self._test_options, request, self.cache_dir)]

    @cached_property
    def _division(self) -> tuple[dict[str, Part], list[str]]:
        main, *test = self._windows
        plan = replace(self._plan, by_position=self._by_position, joins_copies=self._labelled_options.screening > 1)
        plan = replace(plan, test_split=1) if self._tests_all else plan
        parts, notes = cohort.divide(main, plan, self.seed, *test, model=self._model)
        notes = ingest.describe(main) + [f"test_dir: {line}" for each in test for line in ingest.describe(each)] + notes
        if self.simulated:
            notes.insert(0, "The data is simulated: results say nothing about real people.")
        if self._labelled_options.check_pulse != self._options.check_pulse:
            notes.append("The checkpoint was trained on these data without the pulse check, so it stays off for them.")
        notes += self._polarity_notes(self._windows[-1])
        if self._options.rate and not self._is_other_cohort:
            notes.append(f"Files that give no sampling rate were read at {self._options.rate:g} Hz.")
        if self.test_dir and self._is_other_cohort:
            notes.append(f"test_split is 1, so all of {self.data_dir} was tested, and not test_dir.")
        unit = "subjects" if self.has_subjects else "records"
        sizes = [f"{name} {len(part.table):,} ({part.table['subject'].nunique():,})" for name, part in parts.items()]
        for line in (*notes, f"Windows ({unit}): {', '.join(sizes)}"):
            self._say_once(line)
        return parts, notes

    @cached_property
    def _unlabelled(self) -> PreparedWindows:
        """The windows to predict from."""
        if self.data_dir is None:
            windows = self._windows[0]
        else:
            settled = self._trained or "_windows" in vars(self)
            request = ingest.Request(self.preparation) if settled else self._request
            options = replace(self._options, polarity=self._labelled_options.polarity)
            if self._trained and self._trained["data_dir"] != self._place:
                options = options.without(ReadOptions(**self._trained["options"]))
            rate, channel = self._predict_rate or options.rate, self._predict_channel or options.ppg_channel
            options = replace(options, rate=rate, ppg_channel=channel, abp_channel=None, labels=None, labelled=False)
            windows = ingest.load_files(self._folder(self.data_dir), options, request, self.cache_dir)
        say("\n".join(ingest.describe(windows) + self._polarity_notes(windows)))
        return windows


def _path(value: str | Path | None) -> Path | None:
    return None if value is None else local_path(value, "A folder of recordings or of their cache")


def _text(value: object) -> str | None:
    return None if value is None else str(value)
