"""EDF, plain MATLAB files and PulseDB's segments."""

import edfio
import h5py
import numpy as np
import pytest
from scipy.io import savemat

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.discovery import read_recordings
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import matlab_cells, signals, window_arrays

TIME, PPG, ABP = signals(seconds=8).to_numpy().T


def write_edf(path, unit="mmHg", **more):
    file, signal = (edfio.Bdf, edfio.BdfSignal) if path.suffix == ".bdf" else (edfio.Edf, edfio.EdfSignal)
    fast = np.repeat(ABP, 2)
    channels = [signal(np.sin(TIME), 125, label="EEG C3"), signal(PPG, 125, label="SpO2 Pleth")]
    file([*channels, signal(fast, 250, label="ART", physical_dimension=unit)], **more).write(path)
    return path


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("r.hea", "", "is empty"), ("r.HEA", "r 1 125 9", "small letters")]
)
def test_a_wfdb_header_that_cannot_be_opened_is_explained(data, name, text, cause):
    (data / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        list(read_recordings(data))


def test_the_names_of_two_channels_are_no_pressures(data):
    savemat(data / "r.mat", {"data": np.c_[ABP, PPG], "labels": ["ABP", "PPG"], "fs": 125})
    (recording,) = read_recordings(data, ReadOptions(ppg_channel="2", abp_channel="1"))
    np.testing.assert_equal([recording.ppg, recording.abp], [PPG, ABP])


@pytest.mark.parametrize("name", ["r.edf", "r.EDF", "r.bdf"])
def test_edf_with_two_rates_and_annotations(data, name):
    write_edf(data / name, annotations=[edfio.EdfAnnotation(1, None, "cuff")])
    (data / "subjects.csv").write_text(f"record,subject\n{name},anna")
    (recording,) = read_recordings(data)
    assert (recording.rate, recording.subject, recording.notes) == (125, "anna", [])
    np.testing.assert_allclose([recording.ppg, recording.abp], [PPG, ABP], atol=0.1)


def test_a_faulty_edf_file_is_explained(data, load):
    path = write_edf(data / "r.edf", unit="kPa")
    with pytest.raises(UserError, match="in kPa, not in mmHg"):
        load(data)
    path.write_bytes(write_edf(path).read_bytes()[:-100])
    assert any("Incomplete data record" in note for note in load(data).notes)
    whole = write_edf(path, annotations=[edfio.EdfAnnotation(1, None, "cuff")]).read_bytes()
    path.write_bytes(whole.replace(b"EDF+C", b"EDF+D").replace(b"+7\x14\x14", b"+9\x14\x14"))
    with pytest.raises(UserError, match="with pauses"):
        load(data)


def write_mat(path, variables, version):
    if version == "5":
        return savemat(path, variables)

    def fill(group, variables):
        for key, value in variables.items():
            if isinstance(value, dict):
                fill(group.create_group(key), value)
            elif isinstance(value, str):
                group[key] = np.array([[ord(letter)] for letter in value], "u2")
                group[key].attrs["MATLAB_class"] = np.bytes_("char")
            else:
                group[key] = np.atleast_2d(value).T

    with h5py.File(path, "w", userblock_size=512) as file:
        fill(file, variables)


@pytest.mark.parametrize("version", ["5", "7.3"])
@pytest.mark.parametrize(
    ("variables", "options", "with_abp"),
    [
        ({"Data": PPG[:, None], "Fs": np.uint8(125)}, {}, False),
        ({"pleth": PPG, "abp": ABP, "t": TIME}, {}, True),
        ({"rec": {"ppg": PPG, "ART": ABP, "fs": 125.0, "subject": "anna"}}, {}, True),
        ({"ecg": {"v": ABP[:99], "fs": 500}, "ppg": {"v": PPG, "fs": 125}}, {}, False),
        ({"finger": PPG, "stamps": TIME}, {"ppg_channel": "finger", "time_column": "stamps"}, False),
        ({"data": np.c_[ABP, PPG], "fs": 125}, {"ppg_channel": "2", "abp_channel": "1"}, True),
        ({"matrix": np.stack([TIME, PPG])}, {"ppg_channel": "2"}, False),
    ],
)
def test_a_plain_mat_file(data, version, variables, options, with_abp):
    write_mat(data / "r.mat", variables, version)
    (recording,) = read_recordings(data, ReadOptions(**options))
    assert (recording.rate, recording.subject) == (125, "anna" if "rec" in variables else None)
    np.testing.assert_equal([recording.ppg, recording.abp], [PPG, ABP if with_abp else None])


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"data": np.c_[ABP, PPG], "fs": 125}, "found: 1, 2.*--data.ppg_channel"),
        ({"a": PPG, "b": ABP, "fs": 125}, "found: a, b.*--data.ppg_channel"),
        ({"ppg": PPG}, "rate is unknown"),
        ({"ppg": PPG, "abp": ABP[:500], "fs": 125}, "1000 samples, but its channel abp has 500"),
        ({"val": np.stack([PPG, ABP])}, ".hea file is missing"),
    ],
)
def test_a_mat_file_that_would_need_guessing(data, load, variables, cause):
    savemat(data / "r.mat", variables)
    with pytest.raises(UserError, match=cause):
        load(data)


def test_a_mat_file_of_windows_with_a_cell_array_of_ids(data, load):
    ppg, label, _ = window_arrays(4).values()
    savemat(data / "t.mat", {"ppg": ppg, "label": label, "subject": np.array(["a", "a", "b", "b"], dtype=object)})
    assert load(data).table()["subject"].tolist() == ["a", "a", "b", "b"]


@pytest.mark.parametrize(("version", "count"), [("7.3", 3), ("7.3", 1), ("5", 3), ("5", 1)])
def test_pulsedb_segments(data, load, version, count):
    ppg = window_arrays(count, 1250)["ppg"]
    segments = [
        {"PPG_Raw": -wave, "PPG_F": wave, "SegSBP": 120 + row, "SegDBP": 70, "T": 60 * row + np.arange(1250) / 125}
        | {"SubjectID": "p000001", "CaseID": "c7", "Gender": "F", "Age": 61}
        for row, wave in enumerate(ppg)
    ]
    if version == "5" or count == 1:
        struct = np.array([tuple(each.values()) for each in segments], [(key, object) for key in segments[0]])
        write_mat(data / "p.mat", {"Subj_Wins": struct if version == "5" else segments[0]}, version)
    else:
        with h5py.File(data / "p.mat", "w", userblock_size=512) as file:
            for key in segments[0]:
                values = [each[key] for each in segments]
                values = [
                    np.array([[ord(c)] for c in v], "u2") if isinstance(v, str) else np.atleast_2d(v) for v in values
                ]
                file[f"Subj_Wins/{key}"] = matlab_cells(file, values)[None]
    windows = load(data)
    np.testing.assert_equal(windows.take(np.arange(count))[:, 0], ppg)
    rows = windows.table()[["subject", "start_s", "sbp", "dbp", "age", "sex"]].to_numpy().tolist()
    assert rows == [["p000001", 60 * row, 120 + row, 70, 61, 0] for row in range(count)]


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_a_pressure_has_a_rate_and_a_unit_of_its_own(data, load, version):
    write_mat(data / "r.mat", {"ppg": PPG, "fs": 125, "abp": ABP.repeat(2), "fs_abp": 250, "abp_unit": "mmHg"}, version)
    np.testing.assert_allclose(next(read_recordings(data)).abp, ABP)
    for more, cause in (({"abp_unit": "cmH2O"}, "in cmH2O"), ({"unit": "hPa"}, "in hPa"), ({"fs_abp": 250}, "not fit")):
        write_mat(data / "r.mat", {"ppg": PPG, "fs": 125, "abp": ABP} | more, version)
        with pytest.raises(UserError, match=cause):
            load(data)
