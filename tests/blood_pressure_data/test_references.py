"""Where a recording's reference pressures come from."""

import numpy as np
import pytest

from lightning_app.blood_pressure.readers.discovery import read_recordings
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import signals, window_arrays

TABLE = signals(seconds=28).round(3)


@pytest.mark.parametrize("values", [TABLE["ppg"], 180 - 4 * TABLE["time"], TABLE["abp"] / 4, 100])
def test_a_column_is_arterial_pressure_only_if_its_values_are(data, load, values):
    TABLE[["time", "ppg"]].assign(pressure=values).to_csv(data / "r.csv", index=False)
    with pytest.raises(UserError, match=r"channel pressure .*arterial pressure.*--data.abp_channel"):
        load(data)
    (data / "labels.csv").write_text("subject,sbp,dbp\nr,111,71")
    windows = load(data)
    assert windows.table()["sbp"].tolist() == [111] * 4 and "no channel holds arterial pressure" in windows.notes[0]


@pytest.mark.parametrize(
    ("key", "options", "cuff", "said"),
    [
        ("record", {}, True, "The cuff readings are the reference"),
        ("record", {"abp_channel": "abp"}, False, ""),
        ("subject", {}, False, "The pressure waveform is the reference"),
        ("subject", {"abp_channel": "none"}, True, ""),
        ("subject", {"labels": "labels.csv"}, True, "The cuff readings are the reference"),
    ],
)
def test_cuff_readings_or_an_option_overrule_a_waveform(data, load, key, options, cuff, said):
    TABLE.to_csv(data / "r.csv", index=False)
    (data / "labels.csv").write_text(f"{key},sbp,dbp\nr,201,71")
    windows = load(data, **options)
    assert (windows.table()["sbp"] == 201).tolist() == [cuff] * 4
    assert said in windows.notes[0] if said else not windows.notes


@pytest.mark.parametrize(
    ("name", "times"), [("time_s", ["5 s", "25 s"]), ("t", ["5000ms", "25"]), ("time (h)", ["5 s", "25s"])]
)
def test_a_readings_time_may_have_its_unit(data, name, times):
    TABLE[["time", "ppg"]].to_csv(data / "r.csv", index=False)
    (data / "labels.csv").write_text(f"record,{name},sbp,dbp\nr,{times[0]},118,76\nr,{times[1]},150,95")
    assert next(read_recordings(data)).cuff.tolist() == [[5, 118, 76], [25, 150, 95]]


def test_unreadable_text_in_a_label_table_is_never_dropped_in_silence(data, load):
    TABLE[["time", "ppg"]].to_csv(data / "r.csv", index=False)
    (data / "labels.csv").write_text("record,sbp,dbp,age,sex\nr,120,80,sixty,x\nr,Err 3,80,,\n,130,85,,")
    notes = "\n".join(load(data).notes)
    for part in ("'Err 3'", "'sixty'", "'x'", "name no record", "averaged"):
        assert part in notes
    (data / "labels.csv").write_text("record,time,sbp,dbp\nr,before,120,80\nr,after,130,80")
    with pytest.raises(UserError, match="holds 'before'"):
        load(data)
    assert load(data, label_time_column="none").table()["sbp"].tolist() == [125] * 4


def test_a_label_table_that_matches_no_record_is_named(data, load):
    TABLE.to_csv(data / "rest_1.csv", index=False)
    (data / "subjects.csv").write_text("record,subject\nrest_1,anna")
    (data / "cuff.csv").write_text("record,sbp,dbp\nrest-01,120,80")
    (note,) = load(data).notes
    assert "cuff.csv matches no record" in note and "rest-01" in note and "rest_1" in note
    with pytest.raises(UserError, match=r"(?s)no reference pressure.*cuff.csv matches no record"):
        load(data, abp_channel="none")
    (data / "cuff.csv").write_text("record,sbp,dbp\nrest_1,120,80\nrest-1,130,80")
    assert "cuff.csv: The readings for rest-1 match no record that was read." in load(data).notes


def test_options_name_the_labels(data, load):
    TABLE[["time", "ppg"]].to_csv(data / "r.csv", index=False)
    (data / "visits.csv").write_text("Datei,Proband,Sekunde,oben,unten,sbp\nr,anna,3,118,76,0\nr,anna,25,150,95,0")
    names = {"record_column": "Datei", "subject_column": "Proband", "sbp_column": "oben", "dbp_column": "unten"}
    table = BloodPressureDataModule(data, val_split=0, test_split=0, label_time_column="Sekunde", **names).table(
        "train"
    )
    assert table[["subject", "sbp"]].to_numpy().tolist() == [["anna", 118]] * 2 + [["anna", 150]] * 2
    with pytest.raises(UserError, match=r"no obn channel.*--data.sbp_column"):
        load(data, **names | {"sbp_column": "obn"})


def test_options_name_a_window_tables_arrays(data, load):
    ppg, label, subjects = window_arrays().values()
    np.savez(data / "t.npz", ppg_windows=ppg, high=label[:, 0], low=label[:, 1], case=subjects, fs=125)
    with pytest.raises(UserError, match=r"found: ppg_windows, high, low.*--data.sbp_column"):
        load(data)
    table = load(data, sbp_column="high", dbp_column="low", subject_column="case").table()
    assert table["subject"].nunique() == 6
    np.savez(data / "t.npz", ppg_windows=ppg, sbp_values=label[:, 0], dbp_values=label[:, 1], fs=125)
    np.testing.assert_equal([each[["sbp", "dbp"]].to_numpy() for each in (table, load(data).table())], [label] * 2)


@pytest.mark.parametrize(
    ("headings", "values"), [("height,weight", "1.778,68.04"), ("Height (in),weight_lb", "70,150")]
)
def test_body_size_is_brought_to_cm_and_kg(data, load, headings, values):
    signals().to_csv(data / "anna.csv", index=False)
    (data / "subjects.csv").write_text(f"subject,{headings}\nanna,{values}\n")
    assert load(data).records.loc[0, ["height", "weight"]].tolist() == pytest.approx([177.8, 68.04], abs=0.01)
