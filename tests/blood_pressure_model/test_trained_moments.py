"""A test of a checkpoint scores no moment that its fit has used, whichever files hold that moment now."""

from functools import partial

import numpy as np
import pytest
import torch

from lightning_app.blood_pressure import provenance
from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording, write_cohort
from lightning_app.checkpoints.reading import KEY, read_checkpoint
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from tests.blood_pressure_model.helpers import evaluated, fitted

ANNA = simulate_recording(3, seconds=280, rate=100)
FITTED, END_OF_VALIDATION, CUT = 210, 168, 100.3  # seconds


def write(path, first=0.0, end=280.0, gain=1.0):
    piece = slice(round(100 * first), round(100 * end))
    np.savez(path, ppg=gain * ANNA.ppg[piece], abp=ANNA.abp[piece], fs=100)
    return path


def without_fingerprints(checkpoint, path):
    """As the releases wrote it."""
    stored = read_checkpoint(checkpoint)
    del stored[KEY]["blood_pressure"]["cohorts"][0]["fingerprints"]
    torch.save(stored, path)
    return path


@pytest.fixture(scope="module")
def person(tmp_path_factory):
    home = tmp_path_factory.mktemp("moments")
    path = write(home / "anna.npz", end=FITTED)
    return path, fitted(home, BloodPressureDataModule(path, split="time", cache_dir=home / "cache"))


@pytest.mark.parametrize("way", ["test_dir", "test_dir of a release", "test_split"])
def test_only_the_later_part_of_a_shifted_copy_is_tested(person, tmp_path, way):
    (path, checkpoint), copy = person, write(tmp_path / "copy.npz", CUT, gain=3)
    options = {"data_dir": copy, "test_split": 1} if way == "test_split" else {"data_dir": path, "test_dir": copy}
    if way == "test_dir of a release":
        checkpoint = without_fingerprints(checkpoint, tmp_path / "old.ckpt")
    results = evaluated(checkpoint, BloodPressureDataModule(split="time", **options))
    assert results.table["start_s"].tolist() == [s for s in range(0, 170, 7) if s + CUT >= END_OF_VALIDATION]
    train = BloodPressureDataModule(path, split="time").table("train")
    np.testing.assert_allclose(results.table["sbp_calibration_baseline"], train["sbp"].mean(), rtol=1e-6)
    notes = " ".join(results.notes)
    assert "10 test windows (copy) were left out" in notes and "left out of training" not in notes


@pytest.mark.parametrize("first", [0, 20.6])
def test_a_cut_recording_whose_end_was_trained_on_is_refused(person, tmp_path, first):
    with pytest.raises(UserError, match=r"No test window is left \(cut\).*--data.data_dir"):
        evaluated(person[1], BloodPressureDataModule(write(tmp_path / "cut.npz", first, 150), split="time"))


def test_a_test_dir_that_the_fit_had_is_tested_whole(person, tmp_path):
    data = BloodPressureDataModule(person[0], split="time", test_dir=write(tmp_path / "copy.npz", CUT))
    results = evaluated(fitted(tmp_path, data), data)
    assert len(results.table) == 25 and any("left out of training" in note for note in results.notes)


def test_a_later_test_dir_loses_the_subjects_of_the_fit_and_keeps_its_test_subjects(tmp_path):
    people = simulate_cohort(5, seconds=30, rate=100)
    data = BloodPressureDataModule(folder := write_cohort(tmp_path / "data", people))
    checkpoint, (held_out,) = fitted(tmp_path, data), set(data.table("test")["subject"])
    for each in people:
        each.ppg, each.abp, each.subject = each.ppg[130:], each.abp[130:], f"copy of {each.subject}"
    later = BloodPressureDataModule(folder, test_dir=write_cohort(tmp_path / "later", people))
    assert evaluated(checkpoint, later).table["subject"].tolist() == [f"copy of {held_out}"] * 4

    # A new recording of someone known repeats no moment, and gets a warning.
    write_cohort(folder, simulate_cohort(5, seconds=30, rate=100, seed=1))
    results = evaluated(checkpoint, BloodPressureDataModule(folder, test_split=1))
    assert len(results.table) == 20 and "were in the data that this model was trained on" in results.warnings[0]


def test_the_windows_between_the_fingerprints_of_large_data_are_not_tested(person, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "MOST_STORED", 13)  # every second window, with one beat
    model = provenance.Provenance().trained_on(BloodPressureDataModule(person[0], split="time", val_split=0))
    data = BloodPressureDataModule(write(tmp_path / "copy.npz", 0.3), split="time", test_split=1)
    table = data.table("test")
    repeated = model.repeated_in((table, partial(data.waves, "test")), data.preparation)
    assert repeated.tolist() == (table["start_s"] < 0.8 * FITTED).tolist()
