"""Text files as devices write them: with headers, odd clocks and spoilt cells."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.discovery import read_recordings
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import signals

TIME, PPG, ABP = signals(seconds=6, rate=50).round(2).to_numpy().T
ECG = np.sin(9 * TIME).round(3)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def rows(*columns, delimiter="\t"):
    return [delimiter.join(map(str, row)) for row in zip(*columns, strict=True)]


def read_all(lines, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "r.txt"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return list(read_recordings(path, ReadOptions(**options)))


def read(lines, **options):
    (recording,) = read_all(lines, **options)
    return recording


def labchart(*columns, units="*\tmmHg"):
    header = ["Interval=\t20 ms", "ExcelDateTime=\t4.4e+04\t06/18/20 12:00:00.0", "TimeFormat=\tStartOfBlock"]
    header += ["DateFormat=\t", "ChannelTitle=\tPPG\tBP", "Range=\t10.000 V\t500.0 mV", f"UnitName=\t{units}"]
    return [*header, "TopValue=\t148.52\t300", "BottomValue=\t-163.55\t0", *rows(*columns)]


def biopac(header, counts, *columns, delimiter="\t"):
    channels = ["2 channels", "PPG - PPG100C", "Volts", "Blood Pressure - NIBP100D", "mmHg"]
    above = ["a.acq", "Recording on: 2025-02-21 11:05:38.634", "20 msec/sample", *channels]
    return [*above, header, *filter(None, [counts]), *rows(*columns, delimiter=delimiter)]


def opensignals(*devices):
    described = {
        f"00:0{number}": {"sensor": sensors, "column": ["nSeq", "DI", *names], "label": names, "sampling rate": 50}
        for number, (names, sensors) in enumerate(devices)
    }
    return ["# OpenSignals Text File Format. Version 1", f"# {json.dumps(described)}", "# EndOfHeader"]


COUNTER, ZEROS = np.arange(300) % 16, [0] * 300
WITH_PRESSURE = {
    "LabChart": labchart(TIME, PPG, ABP),
    "LabChart without times": labchart(PPG, ABP),
    "LabChart with dates and a comment": labchart(TIME, ["6/18/20"] * 300, PPG, ABP, ["#* cuff on", *[""] * 299]),
    "BIOPAC in minutes": biopac("min\tCH1\tCH4", "\t300\t300", [f"{t / 60:.5E}" for t in TIME], PPG, ABP),
    "BIOPAC with commas": biopac(
        "milliSec,CH1,CH4,", ",300 samples,300 samples,", TIME * 1000, PPG, ABP, delimiter=","
    ),
    "BIOPAC without times": biopac("CH1\tCH4", "300\t300", PPG, ABP),
    "BIOPAC without counts": biopac("sec\tCH1\tCH4", "", TIME, PPG, ABP),
    "names and units in remarks": ["# fs = 50", "# Channels: PPG, ART", "# Units: V, mmHg", *rows(PPG, ABP)],
    "keys above the names": ["Sensor,PPG", "Age,50", "Sample Rate,50", "abp,ppg", *rows(ABP, PPG, delimiter=",")],
    "keys below the names": ["t\tppg\tabp", "s\tNU\tmmHg", "Gain\t2\t10", "Offset\t0\t0", *rows(TIME, PPG, ABP)],
    "a count below the names": ["50 Hz", "ppg\tabp", "300\t300", *rows(PPG, ABP)],
    "a summary below the samples": ["time\tppg\tabp", *rows(TIME, PPG, ABP), "Mean\t2100\t95", "Rows\t300"],
    "summaries before the waveform": ["t\tART (Sys)\tART\tppg", *rows(TIME, [120] * 300, ABP, PPG)],
    "a false pressure first": ["t\tART\tBP\tppg", *rows(TIME, 2800 + PPG, ABP, PPG)],
    "a number as a name": ["t\tppg\tabp\t660", *rows(TIME, PPG, ABP, ECG)],
}
WITHOUT_PRESSURE = {
    "Empatica": ["1600000000.00", "50.000000", *rows(PPG)],
    "BioSPPy": [
        "# Simple Text Format",
        "# Sampling Rate (Hz):= 50.00",
        "# Resolution:= 12",
        "# Labels:= PPG",
        *rows(PPG),
    ],
    "BioSPPy with two channels": ["# Sampling Rate (Hz):= 50.00", "# Labels:= ECG\tPPG", *rows(ECG, PPG)],
    "BioSPPy without labels": ["# Simple Text Format", "# Sampling Rate (Hz):= 50.00", *rows(PPG)],
    "OpenSignals": [*opensignals((["A1", "A2"], ["ECG", "BVP"])), *rows(COUNTER, ZEROS, ECG, PPG, [""] * 300)],
    "OpenSignals with commas": [*opensignals((["A1"], ["BVP"])), *rows(COUNTER, ZEROS, PPG, delimiter=",")],
    "OpenSignals with a remark": [*opensignals((["A1"], ["BVP"])), "At rest", *rows(COUNTER, ZEROS, PPG)],
    "Empatica with a title and a date": ["Left wrist", "2020-09-13 12:26:40", "50.000000", *rows(PPG)],
    "OpenSignals with two devices": [
        *opensignals((["CH1"], ["ECG"]), (["CH1"], ["BVP"])),
        *rows(COUNTER, ZEROS, ECG, COUNTER, ZEROS, PPG),
    ],
    "bare numbers above the samples": ["Sampling interval: 0.02 s", "17", "300", *rows(PPG)],
    "a row with details": ["fs=50", ",".join(["PPG_01", "50", "F", "y", "135", "83", "E", *rows(PPG)])],
    "a row with details that end in numbers": ["fs=50", ",".join(["PPG_01", "F", "50", "135", "83", *rows(PPG)])],
    "a row of details without a name": ["fs=50", ",".join(["1", "50", "F", "135", "83", *rows(PPG)])],
    "names in a MATLAB comment": ["% fs = 50 Hz", "% ppg ecg", *rows(PPG, ECG, delimiter=" ")],
    "the rate again below the names": ["fs=50", "ppg", "50", *rows(PPG)],
    "a timer": ["timer,ppg", *rows(TIME, PPG, delimiter=",")],
    "a long name for the time": ["RelativeTimeMilliseconds;PPG", *rows(TIME * 1000 + 6e5, PPG, delimiter=";")],
    "thousands in the times": [
        "RELATIVETIMEMILLISECONDS;PPG",
        *rows([f"{6e5 + t * 1000:,.0f}" for t in TIME], PPG, delimiter=";"),
    ],
    "times with their unit": ["time,ppg", *rows([f"{t * 1000:.0f} ms" for t in TIME], PPG, delimiter=",")],
}


@pytest.mark.parametrize("layout", [*WITH_PRESSURE, *WITHOUT_PRESSURE])
def test_a_header_gives_rate_channels_and_units_and_no_sample(layout):
    recording = read((WITH_PRESSURE | WITHOUT_PRESSURE)[layout])
    assert recording.rate == 50
    np.testing.assert_allclose(recording.ppg, PPG)
    np.testing.assert_equal(recording.abp, ABP if layout in WITH_PRESSURE else None)


def test_blocks_are_recordings_of_their_own_and_share_their_files_labels(data):
    (data / "r.txt").write_text("\n".join(labchart(TIME, PPG, ECG) + labchart(TIME[:200], PPG[:200], ECG[:200])))
    (data / "labels.csv").write_text("record,subject,sbp,dbp\nr.txt,anna,120,80")
    found = [(each.name, len(each.ppg), each.subject, each.cuff[0, 1]) for each in read_recordings(data)]
    assert found == [("r/block1", 300, "anna", 120), ("r/block2", 200, "anna", 120)]
    (data / "labels.csv").write_text("record,time,sbp,dbp\nr,3,120,80")
    with pytest.raises(UserError, match=r"several recordings.*r/block1"):
        list(read_recordings(data))


@pytest.mark.parametrize("start", ["1600000000.000000", "2020-09-13 12:26:40"])
def test_an_empaticas_other_sensors_are_not_taken_for_a_ppg(start):
    intervals = 0.85 + 0.05 * np.sin(np.arange(9000) / 150)  # With their times in ms, they would pass for a pulse.
    with pytest.raises(UserError, match="intervals between beats"):
        read([f"{start}, IBI", *rows(intervals.cumsum().round(4), intervals.round(4), delimiter=",")])
    with pytest.raises(UserError, match="no PPG channel; found: acceleration x"):
        read([", ".join([start] * 3), "32.0, 32.0, 32.0", *rows(ECG, ECG, ECG, delimiter=",")])


def test_a_channel_goes_by_any_of_its_names():
    lines = WITH_PRESSURE["BIOPAC in minutes"]
    for name in ("CH4", "blood pressure", "3"):
        np.testing.assert_equal(read(lines, ppg_channel=name).ppg, ABP)
    assert "in kPa, not in mmHg" in read(labchart(TIME, PPG, ABP, units="*\tkPa")).no_abp


REMARKS = ["Subject{}17", "Heart rate{}72", "Date{}2024-03-05", "Low-pass filter{}10 Hz", "Signal{}PPG", "Gain{}2.5"]
RATES = ["Sampling rate{}50 Hz", "fs{}50", "SampleRate (Hz){}50.0", "Rate{}0.05 kHz", "Sample interval{}20 ms"]


@seeded
@given(
    remarks=st.lists(st.sampled_from(REMARKS), unique=True),
    rate=st.sampled_from(RATES),
    place=st.integers(0, 6),
    delimiter=st.sampled_from(",;\t"),
    between=st.sampled_from([": ", " = ", None]),
    mark=st.sampled_from(["", "# ", "% "]),
    names=st.sampled_from([["ppg"], ["ecg", "ppg"], ["ppg", "abp", "ecg"], ["time", "ppg"], [""]]),
)
def test_no_header_changes_the_samples(remarks, rate, place, delimiter, between, mark, names):
    header = [mark + line.format(between or delimiter) for line in (*remarks[:place], rate, *remarks[place:])]
    columns = [{"time": TIME, "ecg": ECG, "abp": ABP}.get(name, PPG) for name in names]
    recording = read([*header, delimiter.join(names), *rows(*columns, delimiter=delimiter)])
    assert recording.rate == 50 and not recording.notes
    np.testing.assert_equal(recording.ppg, PPG)


@seeded
@given(
    spoilt=st.sets(st.integers(1, 298), min_size=1, max_size=8),
    word=st.sampled_from(["ERR", "#VALUE!", "12x4", "lead off"]),
    names=st.sampled_from([["ppg"], ["time", "ppg"], ["ppg", "abp"], ["abp", "ppg"]]),
)
def test_a_spoilt_cell_is_a_gap_in_its_place_and_is_reported(spoilt, word, names):
    cells = [word if row in spoilt else value for row, value in enumerate(PPG)]
    columns = [{"time": TIME, "abp": ABP}.get(name, cells) for name in names]
    recording = read([",".join(names), *rows(*columns, delimiter=",")], rate=50)
    np.testing.assert_equal(recording.ppg, [np.nan if row in spoilt else value for row, value in enumerate(PPG)])
    assert f"{len(spoilt)} cell" in recording.notes[0] and word in recording.notes[0]


@seeded
@given(
    st.lists(st.lists(st.sampled_from(["1", "2.5", "-3", "ppg", "time", "abp", "", "x", "1:2", "fs=50"]), max_size=4))
)
def test_any_table_is_read_or_explained(cells):
    try:
        assert len(read([",".join(row) for row in cells], rate=50).ppg) <= 100 * len(cells)
    except UserError as error:
        assert "It may be damaged" not in str(error)


@settings(seeded, max_examples=30)
@given(
    rate=st.sampled_from([64, 100.4, 128, 250]),
    clock=st.sampled_from(["1/64 s", "0.1 s", "1 s", "packets", "arrival", "stalls"]),
    pause=st.sampled_from([0, 3]),
    seed=st.integers(0, 99),
)
def test_a_coarse_clock_is_no_gap_but_a_pause_is(rate, clock, pause, seed):
    random, count = np.random.default_rng(seed), round(24 * rate)
    time = np.arange(count) / rate + random.random()
    packets = time[(np.arange(count) // 16 * 16 + 15).clip(max=count - 1)]
    if clock == "packets":
        stamps = packets
    elif clock == "arrival":
        stamps = np.maximum.accumulate(packets + np.repeat(random.uniform(0, 0.05, count), 16)[:count])
        stamps += np.arange(count) * 1e-7 + np.arange(count) % 16 * 1e-5
        stamps = np.sort(stamps)
    else:
        tick = {"0.1 s": 0.1, "1 s": 1}.get(clock, 1 / 64)
        stamps = time + (clock == "stalls") * np.maximum(0.2 - time % 2.9, 0)
        stamps = np.floor(stamps / tick + 1e-9) * tick
    lost = (np.arange(count) >= 16 * (count // 32)) & (np.arange(count) < 16 * (count // 32 + pause * rate // 16))
    recording = read(["time_s,ppg", *rows(stamps[~lost].round(6), time[~lost], delimiter=",")])
    assert recording.rate == pytest.approx(rate, rel=0.005)
    assert np.isnan(recording.ppg).sum() == pytest.approx(lost.sum(), abs=0.3 * rate * bool(pause))
    if not pause:
        np.testing.assert_allclose(recording.ppg, time)


@pytest.mark.parametrize(
    ("lines", "samples", "said"),
    [
        (["ppg", "ERR", *rows(PPG[:99]), "ERR", *rows(PPG[100:])], 300, "1 entry was left out before the samples"),
        (["time,ppg", "ERR,5", *rows(TIME, PPG, delimiter=",")], 300, "from 'ERR 5' on"),
        ([*rows(PPG[:3]), "ERR", *rows(PPG[4:])], 296, "4 entries were left out before the samples"),
        ([*WITHOUT_PRESSURE["OpenSignals"], "Stopped"], 300, "left out after the samples, from 'Stopped' on"),
    ],
)
def test_text_at_either_end_of_the_samples_is_reported(lines, samples, said):
    recording = read(lines, rate=50)
    assert len(recording.ppg) == samples and said in recording.notes[0]


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("Sample rate: 0.1 kS/s", 100),
        ("Sampling rate: 10 ms", 100),
        ("Sampling rate: 100 samples per second", 100),
        ("Sampling rate,100,Subject,7", 100),
        ("fs=100 gain=2", 100),
        ("ECG sample rate: 250; PPG sample rate: 100", 100),
        ("Sampling rate: 62,5 Hz", 62.5),
        ("Sampling rate: 1 000 Hz", 1000),
        ("Sampling rate: 1,024 Hz", 1024),
        ("Sample rate: 6000 samples/min", None),
        ("Sampling rate: 1/100 s", None),
        ("Accelerometer sample rate: 32 Hz", None),
        ("Filter,Frequency: 50 Hz", None),
        ("# FS=4096 nA", None),
        ("Sample rate: 400 Hz, sample average: 4", None),
    ],
)
def test_a_rate_counts_with_its_unit_and_only_if_it_is_the_pulses(line, rate):
    assert read([line, "ppg", *rows(PPG)], rate=None if rate else 77).rate == (rate or 77)


@pytest.mark.parametrize("stamped", [0, 4])
def test_a_time_on_one_row_of_each_packet_keeps_all_samples(stamped):
    times = [time if row % 5 == stamped else "" for row, time in enumerate(TIME)]
    recording = read(["time,ppg", *rows(times, PPG, delimiter=",")])
    assert recording.rate == 50
    np.testing.assert_equal(recording.ppg, PPG)


def test_a_sample_without_a_time_is_reported():
    assert "without a time" in read(["time\tppg", *rows([*TIME[:99], "", *TIME[100:]], PPG)]).notes[0]


@pytest.mark.parametrize("empty", ["", '""', ","])
def test_a_run_of_empty_rows_is_a_gap(empty):
    recording = read(["ppg", *rows(PPG[:100]), *[empty] * 20, *rows(PPG[120:])], rate=50)
    np.testing.assert_equal(recording.ppg, np.r_[PPG[:100], [np.nan] * 20, PPG[120:]])


def test_a_pressure_on_another_clock_is_no_reference():
    recording = read(["t\tabp\tt\tppg", *rows(TIME / 2, ABP, TIME, PPG)], time_column="3")
    assert recording.rate == 50 and recording.abp is None and "times of its own" in recording.no_abp
    np.testing.assert_equal(read(["t\tabp\tt\tppg", *rows(TIME, ABP, TIME, PPG)]).abp, ABP)


def test_a_name_that_only_mentions_a_channel_is_not_that_channel():
    names = "S_time (ms)\tPPG_Rate\tppg_ambient\tPPG_Clean\tPulmonary arterial pressure"
    recording = read([names, *rows(TIME * 1000, ECG + 70, ECG, PPG, ABP)])
    assert recording.rate == 50 and recording.abp is None
    np.testing.assert_equal(recording.ppg, PPG)


def test_a_spoilt_cell_in_ucis_export_is_reported():
    ppg, abp = (np.resize(each, 1000) for each in (ECG + 2, ABP))
    recording = read([",".join(rows(each)) for each in ([*ppg[:500], "ERR", *ppg[501:]], abp, ppg)])
    assert recording.block == 1000 and np.isnan(recording.ppg[500]) and "'ERR'" in recording.notes[0]


def test_the_time_column_can_be_named_or_ignored():
    lines = ["time,uptime,ppg", *rows([7] * 300, TIME, PPG, delimiter=",")]
    assert read(lines, time_column="uptime").rate == read(lines, time_column="2").rate == 50
    assert read(lines, time_column="none", rate=25).rate == 25
    with pytest.raises(UserError, match=r"does not advance.*--data.time_column none"):
        read(lines)
    with pytest.raises(UserError, match=r"no clock channel; found: time, uptime, ppg.*--data.time_column"):
        read(lines, time_column="clock")
    trained = ReadOptions(time_column="uptime")
    options = vars(trained.without(trained))  # For a new recording, the stored name is only a suggestion.
    assert read(lines, **options).rate == read(WITHOUT_PRESSURE["a timer"], **options).rate == 50


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (
            ["A sample rate: 250", "B sample rate: 50", *rows(PPG)],
            "states the sampling rates 50 and 250 Hz.*--data.rate",
        ),
        (["fs,50", "ppg", *rows(PPG), "fs,25", "ppg", *rows(PPG)], "rate changes from 50 to 25 Hz"),
        (["time\tecg\ttime\tppg", *rows(TIME / 4, ECG, TIME, PPG)], "time columns disagree.*--data.time_column"),
        (["fs=50", "kind\tppg", *rows(["PPG", "ECG"] * 150, PPG)], "column kind mixes the signals ECG, PPG"),
        (["Rate: 72", *rows(PPG)], "rate is unknown.*--data.time_column.*--data.rate"),
        (["fs: 50", *rows(ECG, PPG)], "found: 1, 2.*--data.ppg_channel"),
        (["Sensor,PPG", "red,ir", *rows(ECG, PPG, delimiter=",")], "found: red, ir.*--data.ppg_channel"),
        (["ppg", *(f"{value}mV" for value in PPG)], "holds text such as"),
        (["time,ppg", *rows(["soon"] * 300, PPG, delimiter=",")], "holds text such as 'soon'.*--data.time_column"),
        ([*opensignals((["A1"], ["BVP"])), *rows(ZEROS, PPG)], "names 3 columns, but it has 2"),
    ],
)
def test_what_would_need_guessing_is_refused(lines, cause):
    with pytest.raises(UserError, match=cause):
        read(lines)


def test_what_is_left_out_or_chosen_reaches_the_user(data, load):
    table = signals().rename(columns={"ppg": "ppg_red"}).assign(ppg_green=0).astype({"time": object})
    table.loc[900, "time"] = "oops"
    (data / "r.csv").write_text(pd.DataFrame(table).to_csv(index=False) + "End of file\n")
    notes = "\n".join(load(data).notes)
    for part in (
        "r: 1 entry was left out after the samples, from 'End of file'",
        "ppg_red was read as the PPG, and not ppg_green",
        "such as 'oops'",
    ):
        assert part in notes


def test_numbered_columns_may_be_packets_and_need_the_option():
    lines = ["fs=50", "ppg0\tppg1\tppg2", *rows(ECG, PPG, ABP)]
    with pytest.raises(UserError, match=r"ppg0 to ppg2 may be channels or consecutive samples.*--data.ppg_channel"):
        read(lines)
    np.testing.assert_equal(read(lines, ppg_channel="ppg1").ppg, PPG)


@settings(seeded, max_examples=30)
@given(ticks=st.sampled_from([1000, 32768, 10**6, 10**7]), rate=st.sampled_from([25, 50, 128, 200]), lost=st.booleans())
def test_ticks_have_no_unit_until_a_rate_is_stated_and_still_show_a_pause(ticks, rate, lost):
    kept = ~(lost & (np.arange(300) // 50 == 2))
    lines = ["timestamp\tppg", *rows((21_000_000 + np.arange(300) * ticks // rate)[kept], TIME[kept])]
    with pytest.raises(UserError, match=r"timestamp, names no unit.*--data.rate"):
        read(lines)
    for recording in (read(lines, rate=rate), read([f"fs={rate}", *lines])):
        assert recording.rate == rate
        np.testing.assert_allclose(recording.ppg, np.where(kept, TIME, np.nan), atol=0.005)
