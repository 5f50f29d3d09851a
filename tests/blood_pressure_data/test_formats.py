import h5py
import numpy as np
import pandas as pd
import pytest
import wfdb
from scipy.io import savemat

from lightning_app.blood_pressure.readers import arrays as array_files
from lightning_app.blood_pressure.readers import window_tables
from lightning_app.blood_pressure.readers.discovery import read_recordings
from lightning_app.blood_pressure.signals import Preparation, prepare_signal
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import matlab_cells, signals, window_arrays, write_hdf5


def everything(windows):
    return windows.take(np.arange(windows.shape[0]))


@pytest.mark.parametrize("layout", ["mimic", "transposed", "npz", "large npz", "separate pressures"])
def test_window_tables_pass_through_unchanged(data, load, layout, monkeypatch):
    monkeypatch.setattr(window_tables, "ROWS_AT_ONCE", 10)
    arrays = window_arrays()
    ppg, label, subjects = arrays.values()
    if layout == "mimic":
        write_hdf5(data / "t.h5", arrays | {"subject_idx": np.pad(subjects, [(0, 9), (0, 0)])})
    elif layout == "transposed":
        write_hdf5(data / "t.h5", {"rppg": ppg.T, "label": label.T, "subject_idx": subjects.T})
    elif layout == "separate pressures":
        np.savez(data / "t.npz", PPG=ppg[:, None], SBP=label[:, 0], DBP=label[:, 1:], subject=subjects.astype(str))
    else:
        monkeypatch.setattr(array_files, "IN_MEMORY_BYTES", 1000 if layout == "large npz" else 1 << 20)
        np.savez_compressed(data / "t.npz", **arrays)
    windows = load(data)
    np.testing.assert_equal(everything(windows)[:, 0], ppg)
    np.testing.assert_equal(windows.table()[["sbp", "dbp"]].to_numpy(), label)
    assert windows.table()["subject"].astype(float).tolist() == subjects.ravel().tolist()


def test_window_tables_can_be_prepared_like_recordings(data, load):
    arrays = window_arrays(4, 2000, rate=250) | {"fs": 250}
    windows = load(write_hdf5(data / "t.h5", arrays), Preparation())
    np.testing.assert_allclose(everything(windows)[2:3], prepare_signal(arrays["ppg"][2], 250)[0], atol=1e-5)


def test_bad_rows_of_a_table_are_counted(data, load):
    arrays = window_arrays()
    arrays["ppg"][0, 5], arrays["ppg"][1], arrays["label"][2], arrays["label"][3] = np.nan, 0, (300, 80), np.nan
    counts = load(write_hdf5(data / "t.h5", arrays)).counts
    assert counts == {"": 20, "gap in the PPG": 1, "flat PPG": 1, "impossible pressure": 1, "no reference pressure": 1}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: a | {"label": a["label"][:, ::-1]}, "swapped"),
        (lambda a: a | {"label": a["label"] / 200}, "not in mmHg"),
        (lambda a: a | {"label": a["label"][:5]}, "5 pairs of pressures"),
        (lambda a: a | {"subject_idx": a["subject_idx"][:5]}, "5 entries for 24 windows"),
        (lambda a: {"ecg": a["ppg"], "label": a["label"]}, "no PPG channel; found: ecg, label"),
        (lambda a: {"ppg": a["ppg"]}, "no pressures"),
        (lambda a: a | {"subject_idx": a["subject_idx"].astype(object)}, "Pickled objects are never loaded"),
    ],
)
def test_a_bad_window_table_is_explained(data, load, change, cause):
    np.savez(data / "t.npz", **change(window_arrays()))
    with pytest.raises(UserError, match=f"t.npz: .*{cause}"):
        load(data)


def test_an_archive_may_hold_one_raw_recording(data, load):
    table = signals(rate=100)
    np.savez(data / "r.npz", ppg=table["ppg"], abp=table["abp"], fs=100)
    np.testing.assert_equal(everything(load(data)), prepare_signal(table["ppg"], 100)[0])


def test_pulsedb(data, load):
    channels = np.random.default_rng(0).random((1250, 3, 3))
    channels[:, 1] = window_arrays(3, 1250)["ppg"].T
    with h5py.File(data / "Train_Subset.mat", "w", userblock_size=512) as file:
        subset = file.create_group("Subset")
        subset.update(Signals=channels, SBP=[[120, 125, 140]], DBP=[[70, 72, 90]], Age=[[50, 50, 71]])
        for key, texts in {"Subject": ["p01_0", "p01_0", "p02_1"], "Gender": "MMF"}.items():
            subset[key] = matlab_cells(file, [np.array([[ord(c)] for c in text], "u2") for text in texts])[None]
    windows = load(data)
    np.testing.assert_allclose(everything(windows)[:, 0], channels[:, 1].T, rtol=1e-6)
    rows = windows.table()[["subject", "sbp", "dbp", "age", "sex"]].to_numpy().tolist()
    assert rows == [["p01_0", 120, 70, 50, 1], ["p01_0", 125, 72, 50, 1], ["p02_1", 140, 90, 71, 0]]
    assert windows.preparation.window_seconds == 10


@pytest.mark.parametrize("layout", ["5", "7.3", "csv"])
def test_uci_windows_stay_between_the_splices_and_a_bad_record_costs_only_itself(data, load, layout):
    tables = [signals(subject, 24) for subject in range(3)]
    records = [np.stack([table["ppg"] / 1000, table["abp"], np.sin(table["time"])]) for table in tables]
    records[1] = records[1][:, :500]
    if layout == "5":
        cells = np.empty((1, 3), dtype=object)
        cells[0] = records
        savemat(data / "part_1.mat", {"p": cells})
    elif layout == "7.3":
        with h5py.File(data / "Part_1.mat", "w", userblock_size=512) as file:
            file["Part_1"] = matlab_cells(file, [record.T for record in records])[:, None]
    else:
        for number, record in enumerate(records):
            np.savetxt(data / f"{number}.csv", record, delimiter=",")
    windows = load(data)
    assert windows.table()["start_s"].tolist() == [0, 8, 16] * 2 and len(windows.skipped) == 1
    np.testing.assert_allclose(everything(windows)[4:5], prepare_signal(records[2][0, 1000:2000], 125)[0], atol=1e-6)


def write_wfdb(folder, name, channels, units, frames):
    values = list(channels.values())
    formats = {"fmt": ["16"] * len(values), "adc_gain": [10.0] * len(values), "baseline": [0] * len(values)}
    wfdb.wrsamp(
        name, 125, units, list(channels), e_p_signal=values, samps_per_frame=frames, write_dir=str(folder), **formats
    )


def test_wfdb_with_segments_a_pause_and_two_rates(data):
    fast, slow = signals(seconds=8, rate=250), signals(seconds=8)
    channels = {"PAP": slow["abp"].to_numpy() / 4, "Pleth": fast["ppg"].to_numpy(), "ART": slow["abp"].to_numpy()}
    for name in ("r_1", "r_2"):
        write_wfdb(data, name, channels, ["mmHg", "NU", "mmHg"], [1, 2, 1])
    lines = [f"~ 16x{n} 10/{unit} 16 0 0 0 0 {name}" for n, unit, name in ((2, "NU", "Pleth"), (1, "mmHg", "ART"))]
    (data / "r_layout.hea").write_text("\n".join(["r_layout 2 125 0", *lines, ""]))
    (data / "r.hea").write_text("r/4 2 125 2125\nr_layout 0\nr_1 1000\n~ 125\nr_2 1000\n")
    (recording,) = read_recordings(data)
    assert recording.rate == 250
    np.testing.assert_allclose(recording.ppg, np.r_[fast["ppg"], [np.nan] * 250, fast["ppg"]], atol=0.06)
    np.testing.assert_allclose(recording.abp[2250::2], slow["abp"], atol=0.06)


def test_wfdb_pressure_in_another_unit(data, load):
    table = signals()
    write_wfdb(data, "r", {"PLETH": table["ppg"].to_numpy(), "ABP": table["abp"].to_numpy()}, ["NU", "kPa"], [1, 1])
    with pytest.raises(UserError, match="in kPa, not in mmHg"):
        load(data / "r.dat")


@pytest.mark.parametrize("name", ["bad.h5", "bad.npz", "bad.mat", "bad.hea", "bad.xlsx", "bad.csv"])
def test_a_damaged_file_is_skipped_and_named(data, load, name):
    signals().to_csv(data / "good.csv", index=False)
    (data / name).write_bytes(np.random.default_rng(0).bytes(3000))
    windows = load(data)
    assert windows.counts == {"": 2} and [line.partition(":")[0] for line in windows.skipped] == [name]


def test_the_format_option_chooses_among_files(data, load):
    signals().to_csv(data / "r.csv", index=False)
    write_hdf5(data / "t.h5", window_arrays())
    assert [load(data, format=format).counts[""] for format in ("table", "windows")] == [2, 24]
    with pytest.raises(UserError, match="no recordings in the format wfdb"):
        load(data, format="wfdb")


def test_ppg_bp_without_its_title_row(data, load):
    (data / "0_subject").mkdir()
    (data / "0_subject" / "12_1.txt").write_text("".join(f"{x:.1f}\t" for x in signals(0, 2.1, 1000)["ppg"]))
    names = ["Num.", "subject_ID", "Systolic Blood Pressure(mmHg)", "Diastolic Blood Pressure(mmHg)"]
    pd.DataFrame([[12, 3, 150, 90], [2, 12, 118, 64]], columns=names).to_excel(data / "PPG-BP dataset.xlsx")
    for path in (data, data / "0_subject"):
        assert load(path).table()[["record", "subject", "sbp"]].to_numpy().tolist() == [["12_1", "12", 118]]


def test_real_ppg_bp(real_data, load):
    windows = load(real_data / "ppg-bp")
    people = windows.table().groupby("subject", observed=True)[["sbp", "dbp"]].first()
    assert sum(windows.counts.values()) == 659 and windows.counts["clipped PPG"] == 2 and len(people) == 219
    assert windows.counts[""] >= 650 and not windows.notes  # Nothing is turned over.
    np.testing.assert_allclose(people.mean(), [127.9, 71.8], atol=0.06)


def test_real_wfdb(real_data, load):
    table = load(real_data / "wfdb-samples").table()
    assert table["record"].tolist() == ["041s"] * 2
    assert table["sbp"].between(75, 95).all() and table["dbp"].between(35, 50).all()  # PAP would be near 30/10.
    assert load(real_data / "challenge-2015" / "a171l.hea").table()["subject"].unique().tolist() == ["a170s"]
    with pytest.raises(UserError, match=r"(?s)v115l.*v141l.*v148s.*gap in the pressure.*v181l.*flat PPG"):
        load(real_data / "challenge-2015-faulty")


def test_real_uci(real_data, load):
    table = load(real_data / "uci-cuffless").table()
    assert table["record"].nunique() == 30 and (table["start_s"] % 8 == 0).all()
