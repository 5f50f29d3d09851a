"""Calibrating the estimates of predict by cuff readings."""

import numpy as np
import pandas as pd
import pytest

from lightning_app.blood_pressure.simulation import simulate_cohort, write_cohort
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from lightning_app.tasks import BloodPressureRegressor
from tests.blood_pressure_model.helpers import fitted, small_model, trainer

PRESSURES = ["sbp", "dbp"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    home = tmp_path_factory.mktemp("cuff")
    return fitted(home, BloodPressureDataModule(simulated=5, cuff_seconds=10, cache_dir=home / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two recordings of anna, and one of ben."""
    recordings = simulate_cohort(3, seconds=70, seed=1)
    for recording, name, subject in zip(recordings, ("rest", "walk", "other"), ("anna", "anna", "ben"), strict=True):
        recording.name, recording.subject = name, subject
    return write_cohort(tmp_path_factory.mktemp("recordings"), recordings)


@pytest.fixture
def predict(checkpoint, tmp_path):
    def predict(path, calibration=None):
        if calibration and "\n" in calibration:
            (tmp_path / "cuff.csv").write_text(calibration)
            calibration = tmp_path / "cuff.csv"
        data = BloodPressureDataModule(path, calibration=calibration)
        trainer(tmp_path).predict(small_model(), data, ckpt_path=checkpoint)
        return pd.read_csv(tmp_path / "predictions.csv")

    return predict


@pytest.mark.parametrize(
    "readings",
    [
        "150/90@10.5, 140/70@59.5",
        "Cuff\nTime (s);SBP;DBP\n10,5;150;90\n59,5;140;70\n",
        f"record,time_min,sbp,dbp\nrest,0.175,150,90\nrest,{59.5 / 60},140,70\n",
    ],
)
def test_without_a_model_of_change_the_readings_are_kept_and_nearer_ones_weigh_more(
    predict, checkpoint, folder, readings, capsys
):
    plain, found = predict(folder / "rest.csv"), predict(folder / "rest.csv", readings)
    weights = 1 / (60 + abs(np.subtract.outer(np.arange(3.5, 70, 7), [10.5, 59.5]))) ** 2
    expected = weights @ [[150, 90], [140, 70]] / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(found[PRESSURES], expected, atol=1e-3)
    np.testing.assert_allclose(found[["sbp_shift", "dbp_shift"]], expected - plain[PRESSURES], atol=1e-3)
    assert found["sbp_low"].isna().all() and "has no model of change" in capsys.readouterr().out

    model, ppg = BloodPressureRegressor.load_from_checkpoint(checkpoint), pd.read_csv(folder / "rest.csv")["ppg"]
    found = model.predict_signal(ppg, 125, calibration=[(150, 90, 10.5), (140, 70, 59.5)])
    np.testing.assert_allclose(found[PRESSURES], expected)
    np.testing.assert_allclose(model.predict_signal(ppg, 125, calibration=(131, 77))[PRESSURES], [[131, 77]] * 10)


def test_a_reading_calibrates_all_of_its_person_and_nobody_else(predict, folder, capsys):
    plain, found = predict(folder), predict(folder, "record,sbp,dbp\nrest,150,90\n")
    other = found["record"] == "other"
    assert (found["sbp"][~other] == 150).all() and found["sbp_shift"].isna().equals(other)
    pd.testing.assert_frame_equal(found[plain.columns][other], plain[other])
    assert "no cuff reading for ben" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "readings", "cause"),
    [
        ("rest.csv", "120", "cannot be read as cuff readings"),
        ("rest.csv", "80/120", "no possible pressure"),
        ("rest.csv", "120/80@500", "no usable window within 10 s of 500 s"),
        ("rest.csv", "absent.csv", "does not exist"),
        ("rest.csv", "a,b\n1,2\n", "needs the columns sbp and dbp"),
        ("rest.csv", "time_s,sbp,dbp\nsoon,120,80\n", "soon"),
        ("rest.csv", "time_s,sbp,dbp\n5,120,80\n,170,100\n", "170/100 in row 2"),
        ("rest.csv", "record,time,sbp,dbp\nrest,10:52:10,150,65\n", "clock times"),
        ("rest.csv", "record,minute,sbp,dbp\nrest,0,150,65\nrest,1,105,43\n", "minute may hold the times"),
        ("rest.csv", "record,time_s,offset,sbp,dbp\nrest,,30,150,65\n", "offset may hold the times"),
        ("rest.csv", "record,Temps (s),sbp,dbp\nrest,10,150,65\nrest,60,105,43\n", "Temps .* may hold the times"),
        ("rest.csv", "record,cuff time,sbp,dbp\nrest,10,150,65\n", "cuff time may hold the times"),
        ("rest.csv", "record,Zeitpunkt,sbp,dbp\nrest,10,150,65\nrest,60,105,43\n", "Zeitpunkt may hold the times"),
        ("rest.csv", "Uhr,sbp,dbp\n10:52,150,65\n10:53,105,43\n", "Uhr may hold the times"),
        ("", "120/80", "which of the 3 recordings"),
        ("", "record,sbp,dbp\nsleep,120,80\n", "belongs to any"),
        ("", "subject,time_s,sbp,dbp\nanna,5,120,80\n", "several recordings"),
    ],
)
def test_readings_that_cannot_be_used_are_refused(predict, folder, tmp_path, name, readings, cause):
    with pytest.raises(UserError, match=cause):
        predict(folder / name, readings)
    assert not (tmp_path / "predictions.csv").exists()


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_readings_are_neither_stored_by_a_fit_nor_ignored_by_a_test(stage):
    with pytest.raises(UserError, match="is for predict"):
        BloodPressureDataModule(simulated=5, calibration="120/80").setup(stage)


def test_readings_that_are_only_numbered_are_averaged(predict, folder):
    found = predict(folder / "rest.csv", "record,trial,sbp,dbp,Pulse (1/min)\nrest,1,150,90,61\nrest,2,140,70,66\n")
    np.testing.assert_allclose(found[PRESSURES], [[145, 80]] * 10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"rate": None}, "number of Hz"), ({"ppg": "rest.csv"}, "numbers")],
)
def test_bad_arguments_in_python_are_explained(checkpoint, folder, arguments, cause):
    usual = {"ppg": pd.read_csv(folder / "rest.csv")["ppg"], "rate": 125}
    with pytest.raises(UserError, match=cause):
        BloodPressureRegressor.load_from_checkpoint(checkpoint).predict_signal(**usual | arguments)


def test_a_reading_for_a_misspelt_record_is_named(predict, folder, capsys):
    predict(folder, "record,sbp,dbp\nrest,150,90\nwlak,140,80\nother,120,80\n")
    assert "wlak match no record" in capsys.readouterr().out


def test_cuff_seconds_overrules_the_checkpoints(checkpoint, folder, tmp_path):
    data = BloodPressureDataModule(folder / "rest.csv", calibration="150/90@90", cuff_seconds=30)
    trainer(tmp_path).predict(small_model(), data, ckpt_path=checkpoint)  # The checkpoint's 10 s reach no window.
    assert (pd.read_csv(tmp_path / "predictions.csv")["sbp"] == 150).all()
