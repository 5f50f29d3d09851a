import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_app.blood_pressure import simulate_recording, write_cohort
from lightning_app.cli import main

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the command sets is undone


def job(config, **options):
    pairs = [(f"--{name.replace('__', '.')}", str(value)) for name, value in options.items()]
    return ["--config", str(CONFIGS / f"{config}.yaml"), "--trainer.accelerator", "cpu", *sum(pairs, ())]


def test_the_reference_config_keeps_three_checkpoints_and_three_curves(capsys):
    assert main(["fit", *job("blood_pressure", data__simulated=5, trainer__max_epochs=2, trainer__devices=1)]) == 0
    folder = Path("runs/blood_pressure/version_0")
    names = sorted(re.sub(r"\d+(\.\d+)?", "N", path.name) for path in (folder / "checkpoints").iterdir())
    assert names == [*(f"best_{t}-epoch=N-val_sbp=N-val_dbp=N.ckpt" for t in ("dbp", "sbp")), "last.ckpt"]
    events = EventAccumulator(str(folder)).Reload()
    assert [len(events.Scalars(f"Loss/{name}")) for name in ("train", "val_sbp", "val_dbp")] == [2, 2, 2]

    assert main(["test", "--ckpt_path", "last", "--trainer.accelerator", "cpu", "--trainer.devices", "1"]) == 0
    printed = capsys.readouterr().out
    assert "SBP: the model does not beat" in printed and "nearly constant" in printed
    assert "(simulated data)" in (folder / "report.html").read_text(encoding="utf-8")
    assert json.loads((folder / "metrics.json").read_text())["Simulated/test"] == 1


@pytest.mark.slow
def test_the_config_for_one_person_learns_from_a_few_hundred_windows():
    person = write_cohort("person", [simulate_recording(seconds=7 * 300)])
    assert main(["fit", *job("blood_pressure_person", data__data_dir=person)]) == 0
    assert main(["test", "--ckpt_path", "last", "--trainer.accelerator", "cpu", "--trainer.devices", "1"]) == 0
    metrics = json.loads(Path("runs/blood_pressure_person/version_0/metrics.json").read_text())
    assert metrics["PercentOfCalibrationBaseline/test_sbp"] < 70 and metrics["ChangeCorrelation/test_sbp"] > 0.7


@pytest.mark.slow
def test_crossval_on_two_processes_equals_one():
    small = {"data__simulated": 8, "data__batch_size": 27, "trainer__max_epochs": 1, "folds": 2}
    assert main(["crossval", *job("blood_pressure_simulated", trainer__devices=1, **small)]) == 0
    arguments = job("blood_pressure_simulated", trainer__devices=2, **small)
    done = subprocess.run(
        [sys.executable, "-m", "lightning_app", "crossval", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    one, two = sorted(Path("runs/blood_pressure_simulated").iterdir())
    assert done.stdout.splitlines()[-1] == str(two)
    assert done.stdout.count("are usable") == done.stdout.count("Layout:") == 1
    assert {path.name for path in two.iterdir()} == {
        "fold_0",
        "fold_1",
        "metrics.json",
        "predictions.csv",
        "report.html",
    }
    pd.testing.assert_frame_equal(*(pd.read_csv(run / "predictions.csv") for run in (one, two)), atol=1e-2)


def test_crossval_refuses_what_it_cannot_do(capsys):
    assert main(["crossval", *job("digits")]) == 1
    assert "needs a data module with folds" in capsys.readouterr().err
    assert main(["crossval", *job("blood_pressure_simulated", folds=1)]) == 1
    assert "at least 2 folds" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ppg_bp_config_tests_every_subject(real_data):
    assert main(["crossval", *job("ppg_bp", data__data_dir=real_data / "ppg-bp", trainer__max_epochs=1)]) == 0
    metrics = json.loads(Path("runs/ppg_bp/version_0/metrics.json").read_text())
    assert metrics["Subjects/test"] == 219
    assert 85 <= metrics["IntervalCoverage/test_sbp"] <= 95 and 85 <= metrics["IntervalCoverage/test_dbp"] <= 95
    assert metrics["TreesBaselineMAE/test_sbp"] < 0.85 * metrics["MeanBaselineMAE/test_sbp"]
    assert (
        metrics["DemographicsBaselineMAE/test_sbp"]
        < metrics["MeanBaselineMAE/test_sbp"]
        == pytest.approx(16.3, abs=0.4)
    )
