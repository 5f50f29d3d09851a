import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.cells import to_numbers
from lightning_app.blood_pressure.readers.discovery import read_recordings
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import signals

SIGNALS = signals(seconds=1).round(3)


def read(path, **options):
    (recording,) = read_recordings(path, ReadOptions(**options))
    return recording


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from([[], ["Étude PPG, 2024"], ["Recording 7", ""]]),
    names=st.sampled_from([["time", "ppg", "abp"], ["Time (s)", "PLETH", "ART [mmHg]"], ["t_s", "PPG_green", "Abp1"]]),
    order=st.permutations([0, 1, 2]),
    in_rows=st.booleans(),
    trailing=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(marks, encoding, newline, title, names, order, in_rows, trailing):
    delimiter, decimal = marks
    cells = np.array([names, *([str(value).replace(".", decimal) for value in row] for row in SIGNALS.to_numpy())])
    cells = cells[:, order].T if in_rows else cells[:, order]
    lines = [*title, *(delimiter.join(row) + delimiter * trailing for row in cells)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "r.csv"
        path.write_bytes(newline.join(lines).encode(encoding))
        recording = read(path)
    assert recording.rate == 125
    np.testing.assert_allclose([recording.ppg, recording.abp], SIGNALS[["ppg", "abp"]].T)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["998", "1,002"], [998, 1002]),
        (["998", "1.002"], [998, 1002]),
        (["950,125", "951"], [950.125, 951]),
        (["1,002", "0,998"], [1.002, 0.998]),
        (["12.5", "998"], [12.5, 998]),
        (["1.234,5", "2 000,25"], [1234.5, 2000.25]),
        (["1,234.5", "−3", "n/a"], [1234.5, -3, np.nan]),
        (["1.234.567", "999.000"], [1234567, 999000]),
    ],
)
def test_numbers(cells, expected):
    np.testing.assert_equal(to_numbers(np.array(cells, dtype=object)), expected)


def test_a_workbook_with_notes_and_a_title(data):
    with pd.ExcelWriter(data / "r.xlsx") as book:
        pd.DataFrame({"notes": ["seated", "left hand"]}).to_excel(book, sheet_name="About", index=False)
        SIGNALS.to_excel(book, sheet_name="Signals", index=False, startrow=2, startcol=1)
    np.testing.assert_allclose(read(data).abp, SIGNALS["abp"])


@pytest.mark.parametrize("text", ["ppg\n-\n1,5\n2,25\n3\n4,5\nEnd", "1.5\n2.25\n3\n4.5", "1.5 2.25 3 4.5 " * 6])
def test_one_channel_needs_only_its_rate(data, text):
    (data / "r.txt").write_text(text)
    assert set(read(data, rate=50).ppg) == {1.5, 2.25, 3, 4.5}


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("time_ms", lambda t: t * 1000),
        ("timestamp", lambda t: (1.7e12 + t * 1000).astype(int)),
        ("time", lambda t: t.round(2)),
        ("time (s)", np.floor),
        ("Elapsed time", lambda t: [f"0:{each:06.3f}" for each in t]),
        ("datetime", lambda t: pd.Timestamp("2024-03-05 23:59:55") + pd.to_timedelta(t, "s")),
    ],
)
def test_the_rate_comes_from_any_kind_of_time(data, name, spell):
    table = signals(seconds=10)
    pd.DataFrame({name: spell(table["time"]), "ppg": table["ppg"]}).to_csv(data / "r.csv", index=False)
    recording = read(data)
    assert recording.rate == 125
    np.testing.assert_allclose(recording.ppg, table["ppg"])


def test_missing_rows_become_a_gap_and_do_not_shift_what_follows(data):
    table = signals(seconds=4)
    table.drop(range(200, 300)).to_csv(data / "r.csv", index=False)
    table.loc[200:299, "ppg"] = np.nan
    np.testing.assert_allclose(read(data).ppg, table["ppg"])


def test_uneven_times_are_interpolated(data):
    time = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.045, 300))
    pd.DataFrame({"time": time, "rppg": np.sin(time)}).to_csv(data / "r.csv", index=False)
    recording = read(data)
    np.testing.assert_allclose(recording.ppg, np.sin(time[0] + np.arange(300) / recording.rate), atol=5e-3)


def test_one_file_may_hold_several_people_with_their_readings(data):
    parts = [SIGNALS[["time", "ppg"]].assign(Subject=name, SBP=sbp, DBP=70) for name, sbp in (("a", 120), ("b", 140))]
    pd.concat(parts).to_csv(data / "all.csv", index=False)
    assert [(r.subject, len(r.ppg), r.cuff[0, 1]) for r in read_recordings(data)] == [("a", 125, 120), ("b", 125, 140)]


@pytest.mark.parametrize(
    "labels",
    [
        "record,subject,time,sbp,dbp,age,sex\n007_rest,7,10:30,120.5,80,61,F",
        "Cuff\n\nFile name;Patient ID;Systolic (mmHg);Diastolic (mmHg);Age (years);Gender\n"
        "007_REST.csv;07;120,5;80;61;female",
        "subject,BP,age,sex\n7.0,121/82,61,f\n7,120/78,61,f",
    ],
)
def test_cuff_readings_from_a_label_table(data, load, labels):
    signals()[["time", "ppg"]].to_csv(data / "007_rest.csv", index=False)
    (data / "readings.csv").write_text(labels)
    rows = load(data).table()[["subject", "sbp", "dbp", "age", "sex"]]
    assert rows.to_numpy().tolist() == [["7", 120.5, 80, 61, 0]] * 2


def test_subjects_csv_groups_records_from_above_a_subfolder(data, load):
    (data / "rest").mkdir()
    for number, name in enumerate(["a", "b", "c"]):
        signals(number, 8).to_csv(data / "rest" / f"{name}.csv", index=False)
    (data / "subjects.csv").write_bytes("Record;Subject\r\na;Müller\r\nb;MÜLLER\r\n".encode("cp1252"))
    assert load(data / "rest", subfolder=True).table()["subject"].tolist() == ["Müller", "Müller", "c"]
    assert load(data / "rest").table()["subject"].tolist() == ["a", "b", "c"]  # What lies above data_dir is not ours.


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda t: t.rename(columns={"ppg": "ecg"}), {}, "no PPG channel; found: time, ecg, abp"),
        (lambda t: t, {"abp_channel": "line"}, "no line channel; found: time, ppg, abp"),
        (lambda t: t.drop(columns="abp"), {}, "no reference pressure.*found: time, ppg"),
        (lambda t: t.drop(columns="time"), {}, "rate is unknown.*--data.rate"),
        (lambda t: t.assign(time=range(len(t))), {}, "rate is unknown"),
        (lambda t: t, {"rate": 250}, "sampled at 125 Hz, but --data.rate is 250"),
        (lambda t: t.assign(abp=t["abp"] / 7.5), {}, "not in mmHg"),
        (lambda t: t.rename(columns={"abp": "ABP (cmH2O)"}), {}, "in cmH2O, not in mmHg"),
        (lambda t: t.assign(sbp=80, dbp=120), {}, "swapped"),
        (lambda t: t.assign(sbp=16, dbp=10.5), {}, "not in mmHg"),
        (lambda t: t[:500], {}, "lasts 4 s, shorter than a window of 7 s"),
        (lambda t: pd.concat([t, t]), {}, "time runs backwards"),
        (lambda t: t.assign(ppg=1), {}, "every window was rejected .2 flat PPG"),
        (lambda t: t[:0], {}, "no samples"),
    ],
)
def test_bad_input_is_named_with_its_cause(data, load, change, options, cause):
    change(signals()).to_csv(data / "r.csv", index=False)
    with pytest.raises(UserError, match=f"r.csv: .*{cause}"):
        load(data, **options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("record,sbp,dbp\nr,80,120", "swapped"),
        ("record,time,sbp,dbp\nr,10:30,120,80\nr,10:35,125,80", "clock times"),
        ("record,cuff_time_s,sbp,dbp\nr,10,120,80", "cuff_time_s may hold the times"),
        ("record,subject,minute,sbp,dbp\nr,a,5,120,80\nr,,1,125,80", "minute may hold the times"),
        ("record,offset,sbp,dbp\nr,10,120,80\nr,300,125,80", "offset may hold the times"),
        ("record,time_s,sbp,dbp\nr,10,118,76\nr,,170,100", "170/100 in row 2 .*has no time"),
        ("record,time_s,sbp,dbp\nr,,170,100\nother,10,118,76", "170/100 in row 1 .*has no time"),
        ("record,sbp,other\nr,120,80", "needs both sbp and dbp"),
        ("record,subject\nr,a\nr,b", "belongs to both a and b"),
        ("name,value\nr,a", "found: name, value"),
    ],
)
def test_a_bad_label_table_stops_the_run(data, load, text, cause):
    signals().to_csv(data / "r.csv", index=False)
    (data / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=f"labels.csv: .*{cause}"):
        load(data)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("No.", (1, 3)), ("temperature", (36.5, 36.6)), ("date", ("2024-03-01", "2024-04-01")), ("rest (min)", (5, 5))],
)
def test_a_column_that_holds_no_times_is_passed_over(data, heading, cells):
    signals().drop(columns="abp").to_csv(data / "r.csv", index=False)
    (data / "labels.csv").write_text("record,{},sbp,dbp\nr,{},120,80\nr,{},130,90".format(heading, *cells))
    np.testing.assert_array_equal(read(data).cuff, [[np.nan, 120, 80], [np.nan, 130, 90]])


def test_decimal_commas_between_commas_are_refused(data):
    (data / "r.csv").write_text("ppg,abp\n" + "1,5,90,25\n" * 9)
    with pytest.raises(UserError, match="more cells than its header"):
        read(data, rate=125)


@pytest.mark.parametrize("suffix", [".csv.gz", ".csv.bz2", ".TXT.XZ", ".csv.zip"])
def test_compressed_tables_keep_their_names(data, suffix):
    SIGNALS.to_csv(data / f"r.1{suffix}", index=False)
    pd.DataFrame({"record": [f"r.1{suffix}"], "subject": "anna"}).to_csv(data / f"subjects{suffix}", index=False)
    recording = read(data)
    assert (recording.name, recording.subject) == ("r.1", "anna")
    np.testing.assert_allclose(recording.ppg, SIGNALS["ppg"])


@pytest.mark.parametrize(
    ("encoding", "title", "name"),
    [
        ("cp1252", "5 µV", "João Šimek"),
        ("utf-16", "Покой", "Иванов"),
        ("utf-16-be", "5 µV", "anna"),
        ("utf-8", "安静時", "山田"),
        ("cp932", "被験者 山田太郎\n計測、安静時のデータです\n" * 6, "anna"),
        ("cp1251", "Испытуемый Иванов покой\n" * 9, "anna"),
    ],
    ids=lambda value: ascii(value[:9]),
)
def test_encodings(data, encoding, title, name):
    (data / "r.csv").write_bytes(f"{title}\n{SIGNALS.to_csv(index=False)}".encode(encoding))
    (data / "subjects.csv").write_bytes(f"record,subject\nr,{name}\n".encode(encoding))
    assert read(data).subject == name
    np.testing.assert_allclose(read(data).ppg, SIGNALS["ppg"])


def test_a_bids_file_is_described_by_the_json_files_beside_and_above_it(data, load):
    (folder := data / "sub-01" / "func").mkdir(parents=True)
    table = signals(seconds=14, rate=50)[["abp", "ppg"]]
    table.to_csv(folder / "sub-01_task-rest_physio.tsv.gz", sep="\t", header=False, index=False)
    with pytest.raises(UserError, match=r"_physio\.json file with its SamplingFrequency and its 2 Columns"):
        load(data)
    (data / "task-rest_physio.json").write_text(json.dumps({"SamplingFrequency": 99, "Columns": ["abp", "cardiac"]}))
    (data / "task-walk_physio.json").write_text(json.dumps({"Columns": ["cardiac", "abp"]}))
    (folder / "sub-01_task-rest_physio.json").write_text(json.dumps({"SamplingFrequency": 50}))
    recording = read(data)
    assert (recording.rate, recording.subject) == (50, "sub-01") and len(load(data).table()) == 2
    np.testing.assert_allclose([recording.abp, recording.ppg], table.T)


def test_an_npy_file_holds_one_channel_or_several(data):
    np.save(data / "r.npy", SIGNALS["ppg"].astype(np.int16))
    np.testing.assert_equal(read(data, rate=75).ppg, SIGNALS["ppg"].astype(np.int16))
    np.save(data / "r.npy", SIGNALS)
    assert read(data, ppg_channel="2").rate == 125
    np.save(data / "r.npy", SIGNALS.to_records(index=False))
    np.testing.assert_equal(read(data).abp, SIGNALS["abp"].to_numpy())


def test_a_file_that_is_no_text_is_named(data):
    (data / "r.png").write_bytes(np.random.default_rng(0).bytes(3000))
    with pytest.raises(UserError, match="not text"):
        read(data / "r.png")


def test_a_counter_of_packets_is_not_the_time_and_a_named_file_may_have_any_suffix(data):
    table = signals(seconds=10, rate=100)
    stamps = 1.76e9 + table.index // 10 / 10 + table.index % 10 * 1e-6
    np.savetxt(data / "r.log", np.c_[4391 + table.index // 10 * 16, table["ppg"], stamps], "%.6f", "\t")
    assert read(data / "r.log", ppg_channel="2").rate == read(data / "r.log", ppg_channel="2", rate=100).rate == 100
    np.savetxt(data / "r.log", np.c_[table["ppg"], table.index // 700])  # A marker only rises too.
    np.testing.assert_allclose(read(data / "r.log", ppg_channel="1", rate=100).ppg, table["ppg"])
