"""No test window repeats a moment of training, however the copy was shifted or rescaled."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly

from lightning_app.blood_pressure.splits import PARTS
from lightning_app.data import BloodPressureDataModule
from tests.blood_pressure_data.files import signals, steady_pulse, window_arrays, write_hdf5

WHOLE = signals(seconds=140, rate=100)


def write(path, first=0.0, end=140.0, subject="anna", table=WHOLE, gain=1.0, faster=1):
    piece = table[round(100 * first) : round(100 * end)]
    ppg = resample_poly(piece["ppg"] - 2000, faster, 1)
    np.savez(path, ppg=(gain * ppg).round(), abp=piece["abp"].repeat(faster), fs=100 * faster, subject=subject)


def assert_no_moment_twice(module, starts):
    times = [(table["record"].map(starts) + table["start_s"]).dropna() for table in map(module.table, PARTS)]
    for later in (1, 2):
        assert (abs(np.subtract.outer(np.concatenate(times[:later]), times[later].to_numpy())) > 6.9).all()
    return times


@settings(derandomize=True, deadline=None, max_examples=8)
@given(shift=st.integers(100, 7500), gain=st.sampled_from([1, 0.7, 13]), faster=st.sampled_from([1, 2]))
def test_a_persons_overlapping_records_are_one_stretch_of_time(tmp_path_factory, shift, gain, faster):
    folder = tmp_path_factory.mktemp("copies")
    write(folder / "a", shift / 100, gain=gain, faster=faster)  # The later one has the first name.
    write(folder / "b", end=91)
    module = BloodPressureDataModule(folder, split="time", cache_dir=tmp_path_factory.mktemp("cache"))
    train, val, test = assert_no_moment_twice(module, {"a": shift / 100, "b": 0})
    assert train.max() < val.min() <= val.max() < test.min() and len(train) + len(val) + len(test) >= 18


@pytest.fixture
def two_names(data):
    """One person under two IDs, and four others."""
    write(data / "a", 20.6, subject="a")
    write(data / "b", end=70, subject="b")
    for number in range(1, 5):
        write(data / f"c{number}", subject=f"c{number}", table=signals(number, 21, 100))
    return data


@pytest.mark.parametrize("options", [{}, {"folds": 5}, {"split": "time"}], ids=str)
def test_a_copy_under_another_id_stays_out_of_the_test(two_names, options):
    for turn in range(5):
        module = BloodPressureDataModule(two_names, seed=0 if "folds" in options else turn, fold=turn, **options)
        times = assert_no_moment_twice(module, {"a": 20.6, "b": 0})
        assert "split" in options or sorted(map(len, times)) == [0, 0, 27]


@pytest.mark.parametrize("split", ["subject", "time"])
def test_a_copy_of_separate_test_data_is_not_trained_on(two_names, tmp_path, split):
    (tmp_path / "test").mkdir()
    (two_names / "b.npz").rename(tmp_path / "test" / "b.npz")
    module = BloodPressureDataModule(two_names, test_dir=tmp_path / "test", split=split)
    train, _, test = assert_no_moment_twice(module, {"a": 20.6, "b": 0})
    assert len(test) == 10 and bool(len(train)) == (split == "time")


def test_a_released_checkpoint_keeps_its_training_windows_and_loses_the_copies_from_its_test(data):
    write(data / "a", 20.6, 112)
    write(data / "b")
    module = BloodPressureDataModule(data, split="time", val_split=0, test_split=0.4)
    state = module.state_dict()
    del state["options"]["screening"]
    module.load_state_dict(state | {"version": 2})
    assert module.table("train")["record"].tolist() == ["a"] * 13 + ["b"] * 7
    assert assert_no_moment_twice(module, {"a": 20.6, "b": 0})[2].tolist() == [112, 119, 126, 133]


def test_overlapping_rows_of_a_table_do_not_straddle_a_boundary(data):
    wave = signals(seconds=150)["ppg"].to_numpy()
    rows = np.lib.stride_tricks.sliding_window_view(wave, 875)[::250][:70]
    write_hdf5(data / "t.h5", window_arrays(70) | {"ppg": rows, "subject_idx": np.zeros(70)})
    module = BloodPressureDataModule(data, split="time", val_split=0)
    train, test = (module.table(part)["start_s"] / 7 * 2 for part in ("train", "test"))  # The true starts.
    assert test.min() >= train.max() + 6 and len(test) > 8  # One second holds no whole beat to go by.


def test_the_same_steady_pulse_with_other_noise_is_no_copy(data, load):
    for seed in range(2):
        noise = 0.003 * np.random.default_rng(seed + 1).normal(size=3500)
        wave = np.interp(np.arange(3500) + 9 * np.sin(np.arange(3500) / 200), np.arange(3500), steady_pulse(60))
        np.savez(data / f"{seed}", ppg=np.convolve(wave, np.hanning(15) / 7, "same") + noise, fs=125, sbp=120, dbp=80)
    assert not len(load(data).copies)


def test_the_real_challenges_copies_are_its_known_groups(data, load):
    folder = Path(os.environ.get("LIGHTNING_APP_TEST_DATA", "nowhere"), "challenge-2015")
    if not folder.is_dir():
        pytest.skip("LIGHTNING_APP_TEST_DATA holds no challenge-2015")
    known = pd.read_csv(folder / "subjects.csv")
    chosen = known[known["subject"].duplicated(keep=False) | (known.index < 8)]
    chosen.to_csv(data / "subjects.csv", index=False)
    for file in (file for name in chosen["record"] for file in folder.glob(f"{name}.*")):
        (data / file.name).symlink_to(file.resolve())
    windows = load(data)
    table = windows.table()
    first, second = (table.iloc[windows.copies[side]].reset_index(drop=True) for side in ("first", "second"))
    assert (first["subject"] == second["subject"]).all()
    records = table.groupby("subject", observed=True)["record"].unique()
    assert {*first["record"], *second["record"]} == {name for names in records if len(names) > 1 for name in names}
