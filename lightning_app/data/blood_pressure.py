"""Pulse waveforms (PPG) with reference pressures, from a researcher's files or simulated."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from torch.utils.data import DataLoader

from lightning_app.blood_pressure import cohort, ingest
from lightning_app.blood_pressure.cache import PreparedWindows, default_cache_dir
from lightning_app.blood_pressure.cohort import Part, SplitPlan
from lightning_app.blood_pressure.readers import Format, ReadOptions
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.console import say
from lightning_app.data.base import OptionalValidation
from lightning_app.data.tensors import keep_batch
from lightning_app.data.window_dataset import WindowDataset
from lightning_app.errors import UserError

STATE_VERSION = 1


class BloodPressureDataModule(OptionalValidation):
    """Windows of pulse waveform as ``(inputs, sbp, dbp)``: (batch, channel, time), and two pressures in mmHg.

    Args:
        data_dir: A folder of recordings, or one file.
        data_type: A subfolder of data_dir to read instead. It also names the run.
        val_split: The share of the subjects that validates. With folds, a share of those outside the test fold.
        test_split: The share of the subjects that tests, unless test_dir or folds is given.
        test_dir: Separate test data. Subjects and signals that it shares with data_dir are not trained on.
        batch_size: Windows in a global batch.
        format: The files' format, where it is not recognised or a folder holds several.
        rate: Samples a second, for files that do not say.
        ppg_channel: The PPG's name, if it is not a usual one; without a header, its column or row, counted from 1.
        abp_channel: The same for the arterial pressure waveform.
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
        fold: Which fold tests, counted from 0.
        same_subject_ids: An ID in test_dir means the same person as in data_dir.
        shuffle_labels: Shuffle the pressures among the windows, as a control that must learn nothing.
        seed: Draws the split. By default the checkpoint's, or else the global seed.
        simulated: Without a data_dir, simulate this many subjects.
        predict_rate: The rate of a recording to predict from. The training files' rate is never applied to it.
        predict_channel: As ppg_channel, for a recording to predict from.
        cache_dir: Where prepared windows are kept. By default ~/.cache/lightning_app/blood_pressure.
        num_workers: Loader processes. They help only when the cache is on a slow disk.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        data_type: str | None = None,
        val_split: float = 0.2,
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
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}; it must be at least 1.")
        if folds and test_dir:
            raise UserError("Both folds and test_dir say which data test. Drop one of the two.")
        self.data_dir, self.test_dir = _path(data_dir), _path(test_dir)
        self.cache_dir = _path(cache_dir) or default_cache_dir()
        self.data_type = self.run_name = data_type
        self.batch_size, self.num_workers, self.crop_seconds = batch_size, num_workers, crop_seconds
        self.split, self.folds, self.fold = split, folds, fold
        self.simulated = bool(simulated) and data_dir is None
        self._simulated_subjects = simulated or 0
        self._plan = SplitPlan(
            split, val_split, 0 if test_dir else test_split, folds, fold, shuffle_labels, same_subject_ids
        )
        self._options = ReadOptions(
            format, rate, _text(ppg_channel), _text(abp_channel), _text(labels), subfolder=bool(data_type)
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

    # Everything is loaded on first use, because Lightning hands over a checkpoint's state only after `setup`.

    def prepare_data(self) -> None:
        """Fill the cache for training, once on each node."""
        if self.trainer is None:
            # The stage is unknown, and a recording to predict from need not be fit to train on.
            with suppress(UserError):
                self._windows  # noqa: B018
        elif self.trainer.state.fn == "fit":
            self._windows  # noqa: B018

    def setup(self, stage: str | None = None) -> None:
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
        return self._evaluation_loader("test", "Set --data.test_split above 0, or give --data.test_dir.")

    def predict_dataloader(self) -> DataLoader:
        return self._loader(WindowDataset(Part(self._unlabelled, self._unlabelled.table()), labelled=False))

    def table(self, part: str) -> pd.DataFrame:
        """A row for each window of "train", "val", "test" or "predict", in the unshuffled loader's order.

        The columns are record, subject, start_s, sbp, dbp, digest (a hash of the raw signal), and the demographics
        that are known. "predict" also has the rejected windows, with the reason in ``rejected``.
        """
        table = self._unlabelled.table(with_rejected=True) if part == "predict" else self._part(part).table
        return table.astype(dict.fromkeys(table.select_dtypes("category"), object)).reset_index(drop=True)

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
            "options": asdict(self._options),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the checkpoint's preparation and, unless ``seed`` is given, its split."""
        if state_dict["version"] > STATE_VERSION:
            raise UserError("The checkpoint's data settings come from a newer version of this package. Upgrade it.")
        before = (self.seed, self.preparation) if "_division" in vars(self) else None
        self._trained = state_dict
        self._forget("seed", "_unlabelled")
        if before != (self.seed, self.preparation):
            self._forget("_windows", "_division")

    def _forget(self, *properties: str) -> None:
        for name in properties:
            vars(self).pop(name, None)

    @property
    def _place(self) -> str | None:
        return None if self.data_dir is None else str(self.data_dir.resolve())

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
        request, trained = self._request, self._trained
        # On the training files the same request settles as it did then, and its cache entry is already there.
        if trained and (trained["data_dir"], trained.get("request")) != (self._place, asdict(request)):
            request = ingest.Request(self.preparation)
        if self.simulated:
            main = ingest.load_simulated(self._simulated_subjects, request, self.cache_dir)
        elif self.data_dir is None:
            raise UserError("Give --data.data_dir, a folder of recordings; or --data.simulated 60 to try without one.")
        else:
            main = ingest.load_files(self.data_dir / (self.data_type or ""), self._options, request, self.cache_dir)
        if self.test_dir is None:
            return [main]
        request = ingest.Request(main.preparation)
        return [main, ingest.load_files(self._folder(self.test_dir), self._options, request, self.cache_dir)]

    @cached_property
    def _division(self) -> tuple[dict[str, Part], list[str]]:
        main, *test = self._windows
        parts, notes = cohort.divide(main, self._plan, self.seed, *test)
        notes = ingest.describe(main) + [f"test_dir: {line}" for each in test for line in ingest.describe(each)] + notes
        if self.simulated:
            notes.insert(0, "The data is simulated: results say nothing about real people.")
        if self._options.rate:
            notes.append(f"Files that give no rate were read at {self._options.rate:g} Hz.")
        unit = "subjects" if self.has_subjects else "records"
        sizes = [f"{name} {len(part.table):,} ({part.table['subject'].nunique():,})" for name, part in parts.items()]
        for line in (*notes, f"Windows ({unit}): {', '.join(sizes)}"):
            say(line)
        return parts, notes

    @cached_property
    def _unlabelled(self) -> PreparedWindows:
        """The windows to predict from."""
        if self.data_dir is None:
            windows = self._windows[0]
        else:
            settled = self._trained or "_windows" in vars(self)
            request = ingest.Request(self.preparation) if settled else self._request
            options = self._options
            if self._trained and self._trained["data_dir"] != self._place:
                options = options.without(ReadOptions(**self._trained["options"]))
            rate, channel = self._predict_rate or options.rate, self._predict_channel or options.ppg_channel
            options = replace(options, rate=rate, ppg_channel=channel, abp_channel=None, labels=None, labelled=False)
            windows = ingest.load_files(self._folder(self.data_dir), options, request, self.cache_dir)
        say("\n".join(ingest.describe(windows)))
        return windows


def _path(value: str | Path | None) -> Path | None:
    return None if value is None else Path(value).expanduser()


def _text(value: object) -> str | None:
    return None if value is None else str(value)
