"""A split by time keeps each cuff reading in one part, and each person's files in their order."""

from itertools import combinations

import edfio
import numpy as np
import pandas as pd
import pytest
import wfdb
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.blood_pressure.recordings import FROM_TABLE
from lightning_app.blood_pressure.splits import PARTS, split_by_time
from lightning_app.blood_pressure.timeline import since_calibration
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import signals


def sbp_by_part(module):
    return [module.table(part)["sbp"].unique().tolist() for part in PARTS]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.integers(1, 9), min_size=3, max_size=8), min_size=1, max_size=3), st.booleans())
def test_each_reading_is_in_one_part_with_all_of_its_windows(people, from_table):
    rows = [
        (f"s{subject}", number + 1)
        for subject, sizes in enumerate(people)
        for number, size in enumerate(sizes)
        for _ in range(size)
    ]
    table = pd.DataFrame(rows, columns=["subject", "sbp"]).assign(dbp=0, digest=range(len(rows)))
    table = table.assign(
        record=table["subject"], start_s=7 * table.index, reading=FROM_TABLE if from_table else table["sbp"]
    )
    parts = split_by_time(table, 0.2, 0.2, 7)
    assert sum(map(len, parts.values())) == len(table)
    for earlier, later in combinations(parts.values(), 2):
        assert (
            table.iloc[earlier].groupby("subject")["sbp"].max() < table.iloc[later].groupby("subject")["sbp"].min()
        ).all()


@pytest.fixture
def four_readings(data):
    signals(seconds=280)[["time", "ppg"]].to_csv(data / "r.csv", index=False)
    pd.DataFrame({"record": "r", "time_s": [35, 105, 175, 245], "sbp": [110, 120, 130, 140], "dbp": 70}).to_csv(
        data / "labels.csv", index=False
    )
    return data


def test_readings_from_a_label_table_stay_whole(four_readings):
    assert sbp_by_part(BloodPressureDataModule(four_readings, split="time")) == [[110, 120], [130], [140]]


def test_a_later_reading_with_the_same_values_is_another_reading(four_readings):
    pd.read_csv(four_readings / "labels.csv").assign(sbp=120).to_csv(four_readings / "labels.csv", index=False)
    assert len(BloodPressureDataModule(four_readings, split="time").table("test")) == 10


def test_a_reading_that_a_monitor_repeats_in_every_row_is_one_reading(data):
    table = signals(seconds=70, rate=50)[["time", "ppg"]]
    table.assign(sbp=110 + 10 * (table["time"] // 21), dbp=70).to_csv(data / "r.csv", index=False)
    assert sbp_by_part(BloodPressureDataModule(data, split="time")) == [[110, 120], [130], [140]]


def test_one_reading_for_several_files_cannot_be_split(data, tmp_path):
    for visit in range(3):
        signals(visit, seconds=30)[["time", "ppg"]].to_csv(data / f"anna_{visit}.csv", index=False)
    (data / "labels.csv").write_text("subject,sbp,dbp\nanna,120,80\n")
    with pytest.raises(UserError, match="Too few cuff readings"):
        BloodPressureDataModule(data, split="time").setup()
    (later := tmp_path / "later").mkdir()
    (data / "anna_2.csv").rename(later / "anna_2.csv")
    with pytest.raises(UserError, match="cuff readings or signals are also in test_dir"):
        BloodPressureDataModule(data, split="time", test_dir=later, labels=data / "labels.csv").setup()


def test_a_released_checkpoint_is_tested_only_on_windows_that_it_held_out(four_readings):
    module = BloodPressureDataModule(four_readings, split="time", val_split=0, test_split=0.4)
    state = module.state_dict()
    assert module.table("test")["start_s"].min() == 140  # The release trained on the windows up to 168 s.
    del state["by_position"]
    module.load_state_dict(state | {"version": 1})
    assert sbp_by_part(module) == [[110, 120, 130], [], [140]] and module.state_dict()["by_position"]


VISITS = {"march": "2024-03-01 08:00:00", "april": "2024-04-01 08:00:00", "february": "2024-02-01 08:00:00"}


def write_visit(path, wave, start, kind):
    seconds = pd.Timestamp(start).timestamp()
    if kind == "wfdb":
        columns = {"p_signal": wave[["ppg", "abp"]].to_numpy(), "sig_name": ["PLETH", "ABP"], "units": ["NU", "mmHg"]}
        when = {"base_datetime": pd.Timestamp(start).to_pydatetime()}
        wfdb.wrsamp(path.name, 125, fmt=["16"] * 2, write_dir=path.parent, **columns, **when)
    elif kind == "edf":
        channels = [edfio.EdfSignal(wave[name].to_numpy(), 125, label=name) for name in ("ppg", "abp")]
        recording = edfio.Recording(startdate=pd.Timestamp(start).date())
        edfio.Edf(channels, recording=recording).write(path.with_suffix(".edf"))
    else:
        time = {
            "dates": pd.to_datetime(seconds + wave["time"], unit="s").dt.strftime("%Y-%m-%dT%H:%M:%S.%f"),
            "unix": seconds + wave["time"],
            "running": seconds - 1.7e9 + wave["time"],
        }.get(kind, wave["time"])
        wave.assign(time=time).to_csv(path.with_suffix(".csv"), index=False)


@pytest.mark.parametrize("kind", ["dates", "unix", "running", "wfdb", "edf", "recorded", "unknown"])
def test_a_persons_files_are_split_in_their_order_of_time(data, kind):
    for number, (name, start) in enumerate(VISITS.items()):
        write_visit(data / name, signals(number, seconds=14), start, kind)
    people = pd.DataFrame({"record": list(VISITS), "subject": "anna"})
    (people.assign(recorded=VISITS.values()) if kind == "recorded" else people).to_csv(
        data / "subjects.csv", index=False
    )
    module = BloodPressureDataModule(data, split="time", val_split=0.3, test_split=0.3)
    order = [name for part in PARTS for name in module.table(part)["record"].unique()]
    since = since_calibration(module.table("train"), module.table("test"), 7)
    if kind == "unknown":
        assert order == sorted(VISITS) and np.isnan(since).all()
        assert any("order of their names (april, february, march)" in note for note in module.notes)
    else:
        assert order == ["february", "march", "april"]
        assert since == pytest.approx(60 * 86400 - 14 + np.array([0, 7]), abs=0.01)


@pytest.mark.parametrize(
    ("kind", "starts", "words"),
    [("unix", ("08:00:00", "08:00:05"), "overlap in time"), ("running", ("09:00:00", "08:00:00"), "clock restarts")],
)
def test_a_doubtful_order_of_files_is_announced(data, kind, starts, words):
    for number, start in enumerate(starts):
        write_visit(data / f"anna_{number}", signals(number, seconds=21), f"2024-03-01 {start}", kind)
    (data / "subjects.csv").write_text("subject,age\nanna,30\n")
    assert any(words in note for note in BloodPressureDataModule(data, split="time").notes)


def write_dated(data, dates):
    for number, name in enumerate(["rest", "exercise"]):
        signals(number, seconds=14).to_csv(data / f"{name}.csv", index=False)
    pd.DataFrame({"record": ["rest", "exercise"], "subject": "anna", "recorded": dates}).to_csv(
        data / "subjects.csv", index=False
    )
    return BloodPressureDataModule(data, split="time", val_split=0, test_split=0.5)


@pytest.mark.parametrize(
    "dates",
    [
        ("25/03/2024 09:00", "02/04/2024 21:00"),
        ("3/25/24 9:00 AM", "4/2/24 9:00 PM"),
        ("25.03.2024 09:00:00", "2024-04-02 21:00"),
        ("25-Mar-2024 09:00", "April 2, 2024 21:00"),
    ],
)
def test_dates_are_read_as_people_write_them(data, dates):
    module = write_dated(data, dates)
    assert since_calibration(module.table("train"), module.table("test"), 7)[0] == 8.5 * 86400 - 14


@pytest.mark.parametrize(
    ("dates", "cause"),
    [
        (("01/03/2024", "02/04/2024"), "'01/03/2024' may have the day or the month first"),
        (("25/03/2024", "03/28/2024"), "day or the month first"),
        (("2024-03-25", "soon"), "'soon' is no date"),
        (("09:00", "10:00"), "'09:00' is no date"),
    ],
)
def test_an_unclear_date_stops_a_split_by_time_and_nothing_else(data, load, dates, cause):
    with pytest.raises(UserError, match=f"subjects.csv: .*{cause}"):
        write_dated(data, dates).setup()
    assert len(load(data).table()) == 4
